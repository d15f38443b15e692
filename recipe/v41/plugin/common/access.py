"""Which requests are let in, by their Host and their API key, both while the model loads and after."""

import hashlib
import hmac
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus

from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import JSONResponse
from starlette.types import Scope

from v41.plugin.common.page import PAGE_FILES
from v41.settings.network import is_allowed_host
from v41.settings.serve import ServeSettings

_OPEN_PATHS = ("/health", "/metrics", *PAGE_FILES)
_NO_KEY = "This server needs its API key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
_WRONG_HOST = "This server does not answer to the name in the Host header. `v41 serve --allowed-hosts` adds names."

Headers = Iterable[tuple[bytes, bytes]]  # with the names in lower case


class Access(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    api_key: str | None = Field(repr=False)
    hosts: tuple[str, ...]  # patterns for the names that are allowed beside loopback's
    is_loopback: bool  # said of the address that the server listens on

    @staticmethod
    def of(settings: ServeSettings, is_loopback: bool) -> "Access":
        """A web page can point its own name at any address, but it lacks the key. So the Host matters without one."""
        key = settings.api_key.get_secret_value() if settings.api_key else None
        checks_host = settings.allowed_hosts or (key is None and is_loopback)
        hosts = (settings.host.lower(), *settings.allowed_hosts) if checks_host else ("*",)
        return Access(api_key=key, hosts=hosts, is_loopback=is_loopback)

    def refusal(self, scope: Scope) -> JSONResponse | None:
        """The answer to an ASGI request that may not come in."""
        hosts = (value.decode("latin-1") for name, value in scope["headers"] if name == b"host")
        if not all(is_allowed_host(host, self.hosts, any_address=not self.is_loopback) for host in hosts):
            return error_response(HTTPStatus.FORBIDDEN, "permission_error", _WRONG_HOST)
        if self.api_key is None or _needs_no_key(scope) or has_key(scope["headers"], self.api_key):
            return None
        return error_response(HTTPStatus.UNAUTHORIZED, "authentication_error", _NO_KEY, {"WWW-Authenticate": "Bearer"})


def error_response(
    status: HTTPStatus, kind: str, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    """An error that both OpenAI's clients and Anthropic's can read."""
    body = {"type": "error", "error": {"type": kind, "code": status.value, "message": message}}
    return JSONResponse(body, status, headers)


def has_key(headers: Headers, key: str) -> bool:
    expected = _digest(key.encode())
    return any(hmac.compare_digest(_digest(offered), expected) for offered in _offered_keys(headers))


def _needs_no_key(scope: Scope) -> bool:
    if scope["path"].removeprefix(scope.get("root_path") or "") in _OPEN_PATHS:
        return True
    # A browser's preflight cannot carry a key. The CORS middleware answers it, so it reaches no route.
    names = {name for name, _ in scope["headers"]}
    return scope.get("method") == "OPTIONS" and {b"origin", b"access-control-request-method"} <= names


def _offered_keys(headers: Headers) -> Iterator[bytes]:
    for name, value in headers:
        scheme, _, credentials = value.partition(b" ")
        if name == b"x-api-key":
            yield value
        elif name == b"authorization" and scheme.lower() == b"bearer":
            yield credentials.strip()


def _digest(key: bytes) -> bytes:
    """Keys are compared by their digests, so that the time taken does not even tell a key's length."""
    return hashlib.sha256(key).digest()
