"""Answers on the port while the model loads: the page, the progress at /v41/status, and 503 for all else."""

import asyncio
import socket
import threading
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.server import ServerState

from v41.plugin.common.access import Access, error_response
from v41.plugin.common.access_log import AccessLog
from v41.plugin.common.connections import UVICORN_OPTIONS, TimedProtocol
from v41.plugin.common.page import PAGE_FILES, page_response
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.status import STATUS_PATH, StatusFile

_RETRY_SECONDS = 10
_POLL_SECONDS = 0.1
_STILL_LOADING = f"The model is still loading. GET {STATUS_PATH} shows how far it has come."


class LoadingServer:
    """It runs on a thread of its own, and ends by itself once the API server is ready or the run folder is gone."""

    def __init__(self, listener: socket.socket, folder: RunFolder, access: Access) -> None:
        self._folder, self._access = folder, access
        self._status = StatusFile(folder.status)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        self._listener = listener.dup()
        threading.Thread(target=lambda: asyncio.run(self._serve()), name="loading-server", daemon=True).start()

    async def _serve(self) -> None:
        quiet = {"log_level": "error", "access_log": False}
        config = uvicorn.Config(self._answer, interface="asgi3", **quiet, **UVICORN_OPTIONS)  # type: ignore[arg-type]
        loop, state, has_caller = asyncio.get_running_loop(), ServerState(), asyncio.Event()
        with self._listener as listener:
            loop.add_reader(listener, has_caller.set)
            # Not uvicorn's own loop, which would go on accepting: the API server's clients must never get a 503.
            while self._folder.path.exists() and not self._folder.ready.exists():
                try:
                    connection, _ = listener.accept()
                except BlockingIOError:
                    has_caller.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(has_caller.wait(), _POLL_SECONDS)
                except OSError:
                    await asyncio.sleep(_POLL_SECONDS)
                else:
                    with suppress(OSError):  # the client has left already
                        await loop.connect_accepted_socket(partial(TimedProtocol, config, state, {}), connection)
            loop.remove_reader(listener)
        while state.connections:
            await asyncio.sleep(_POLL_SECONDS)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = self._access.refusal(scope) or self._response_to(scope)
        response.headers["Connection"] = "close"  # so that the client's next request can reach the API server
        with suppress(ClientDisconnect):
            async for _ in Request(scope, receive).stream():  # or the client might see a reset in place of the answer
                pass
            await response(scope, receive, AccessLog().around(scope, send))

    def _response_to(self, scope: Scope) -> Response:
        if (scope["method"], scope["path"]) == ("GET", STATUS_PATH):
            return Response(self._status.read(), media_type="application/json")
        if scope["method"] in ("GET", "HEAD") and scope["path"] in PAGE_FILES:
            return page_response(scope["path"])
        retry = {"Retry-After": str(_RETRY_SECONDS)}
        return error_response(HTTPStatus.SERVICE_UNAVAILABLE, "overloaded_error", _STILL_LOADING, retry)
