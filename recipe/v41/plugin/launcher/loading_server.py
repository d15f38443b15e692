"""Answers on the port while the model loads: the progress at /v41/status, and 503 for all else."""

import json
import select
import socket
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from pydantic import SecretStr

from v41.plugin.common.api_key import OPEN_PATHS, REFUSAL, has_key
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.status import STATUS_PATH, StatusFile

_TIMEOUT_SECONDS = 5
_RETRY_SECONDS = 10
_READ_BYTES = 1 << 16


class LoadingServer:
    def __init__(self, listener: socket.socket, folder: RunFolder, api_key: SecretStr | None) -> None:
        self._listener, self._folder = listener, folder
        self.status = StatusFile(folder.status)
        self.api_key = api_key
        listener.listen()
        listener.setblocking(False)

    def answer_for(self, seconds: float) -> None:
        """Waits up to `seconds` for one connection. It takes none once the API server is ready, to spare it a 503."""
        if select.select([self._listener], [], [], seconds)[0] and not self._folder.ready.exists():
            with suppress(OSError):
                threading.Thread(target=self._answer, args=self._listener.accept(), daemon=True).start()

    def _answer(self, connection: socket.socket, address: Any) -> None:
        with connection, suppress(OSError, ValueError):
            _Handler(connection, address, self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    server: LoadingServer  # type: ignore[assignment]
    timeout = _TIMEOUT_SECONDS

    def do_GET(self) -> None:
        unread = int(self.headers.get("Content-Length", 0))  # or the client might see a reset in place of the answer
        while unread > 0 and (part := self.rfile.read(min(unread, _READ_BYTES))):
            unread -= len(part)
        path = self.path.partition("?")[0]
        if path not in OPEN_PATHS and not self._has_key():
            self._refuse(HTTPStatus.UNAUTHORIZED, "authentication_error", REFUSAL)
        elif (self.command, path) == ("GET", STATUS_PATH):
            self._send(HTTPStatus.OK, self.server.status.read())
        else:
            message = f"The model is still loading. GET {STATUS_PATH} shows how far it has come."
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, "overloaded_error", message)

    do_POST = do_HEAD = do_OPTIONS = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing: a health check every second would bury the progress lines."""

    def _has_key(self) -> bool:
        headers = ((name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in self.headers.items())
        return self.server.api_key is None or has_key(headers, self.server.api_key)

    def _refuse(self, status: HTTPStatus, kind: str, message: str) -> None:
        error = {"type": "error", "error": {"type": kind, "code": status.value, "message": message}}
        self._send(status, json.dumps(error).encode())

    def _send(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status is HTTPStatus.SERVICE_UNAVAILABLE:
            self.send_header("Retry-After", str(_RETRY_SECONDS))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
