"""`v41 status`."""

import asyncio
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from v41.cli.options import DEFAULT_URL, ApiKeyOption, JsonOption, UrlOption, api_key
from v41.errors import FaultError, InputError

if TYPE_CHECKING:
    from v41.checks.validate.client import Client
    from v41.plugin.common.status import Status

_TIMEOUT_SECONDS = 15
_WATCH_SECONDS = 1.0


def status(
    url: UrlOption = DEFAULT_URL,
    key: ApiKeyOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Renew it every second, until Ctrl-C.")] = False,
    json_output: JsonOption = False,
) -> None:
    """Show what a running server is doing, as its page does."""
    # Imported here so that `v41 --help` does not wait for the openai library.
    from rich.live import Live
    from rich.text import Text

    from v41.checks.validate.client import connect, server_root
    from v41.cli.status_screen import render
    from v41.cli.validate_output import open_console

    root, secret, console = server_root(url), api_key(key), open_console(stderr=False)
    if watch and (json_output or not console.is_terminal):
        raise InputError("--watch needs a terminal, and cannot be combined with --json")

    async def show() -> None:
        async with connect(root, secret, _TIMEOUT_SECONDS) as client:
            found = await _fetch(client)
            if json_output:
                print(found.model_dump_json(indent=2, ensure_ascii=True))
            elif not watch:
                console.print(render(found, console))
            else:
                with Live(render(found, console), console=console, auto_refresh=False) as live:
                    while True:
                        await asyncio.sleep(_WATCH_SECONDS)
                        try:
                            live.update(render(await _fetch(client), console), refresh=True)
                        except FaultError as fault:  # it may be restarting
                            live.update(Text(f"{fault}; trying again"), refresh=True)

    with suppress(KeyboardInterrupt) if watch else nullcontext():
        asyncio.run(show())


async def _fetch(client: "Client") -> "Status":
    from v41.checks.validate.client import RequestError
    from v41.plugin.common.status import STATUS_PATH, Status

    try:
        return await client.fetch(Status, STATUS_PATH)
    except RequestError as error:
        if error.status == 401:
            raise InputError(f"{client.root} wants a valid key; give it with --api-key or VLLM_API_KEY") from None
        raise FaultError(f"no status came from {client.root}: {error}") from None
