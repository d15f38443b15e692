"""A run of several checks against one server."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from v41 import __version__
from v41.checks.validate import published
from v41.checks.validate.check import Check
from v41.checks.validate.client import RequestError
from v41.checks.validate.concurrency import Concurrency
from v41.checks.validate.decode import Decode
from v41.checks.validate.images import Images
from v41.checks.validate.needle import Needle
from v41.checks.validate.options import Options
from v41.checks.validate.quality import Quality
from v41.checks.validate.reply import Json
from v41.checks.validate.server import GREETING, Server
from v41.checks.validate.sizing import ASSUMED_CONTEXT, Sizer
from v41.checks.validate.soak import Soak
from v41.checks.validate.tools import Tools
from v41.checks.validate.ttft import Ttft
from v41.checks.validate.turns import Turns

FORMAT_VERSION = 1
_BY_NAME: dict[str, type[Check[Any]]] = {
    check.name: check for check in (Needle, Ttft, Decode, Turns, Tools, Images, Concurrency, Soak, Quality)
}


class Run:
    def __init__(self, server: Server, names: Sequence[str], options: Options, progress: Callable[[str], None]) -> None:
        self.server = server
        self.options = options
        self.model = server.client.quote(server.model)
        self.started = datetime.now().astimezone()
        if server.context is None:
            server.notes.append(
                f"The server does not give its context, so default lengths stop at {ASSUMED_CONTEXT:,} tokens; "
                "--max-model-len says otherwise."
            )
        sizer = Sizer(server)
        self.checks = [_BY_NAME[name](server, sizer, options, progress) for name in names]

    async def run(self, on_result: Callable[[Check[Any]], None]) -> None:
        for check in self.checks:
            try:
                await self.server.ask(GREETING, 1)  # so that no figure includes a server's first request
                await check.run()
            except RequestError as error:
                check.failures.append(f"it could not run: {error}")
            check.finished = True
            on_result(check)

    @property
    def status(self) -> str:
        return min((check.status for check in self.checks), key=("failed", "unfinished", "passed").index)

    def as_json(self) -> Json:
        server = self.server
        return {
            "version": FORMAT_VERSION,
            "v41": __version__,
            "ok": self.status == "passed",
            "started": self.started.isoformat(timespec="seconds"),
            "server": {
                "url": server.client.root,
                "model": self.model,
                "context": server.context,
                "notes": server.notes,
                "description": server.description and server.description.model_dump(),
            },
            "options": asdict(self.options),
            "checks": {check.name: check.as_json() for check in self.checks},
            "published_by_1277": published.as_json(),
        }
