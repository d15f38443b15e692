"""The API key, on every route but two. vLLM's own check covers only some, and does not know `x-api-key`."""

from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from v41.plugin.common.api_key import OPEN_PATHS, REFUSAL, has_key

_REFUSAL = {
    "type": "error",  # with this, both OpenAI's clients and Anthropic's can read it
    "error": {"type": "authentication_error", "code": HTTPStatus.UNAUTHORIZED.value, "message": REFUSAL},
}


class KeyGuard:
    """ASGI middleware. vLLM gives it no arguments, so it finds the key among the app's."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_open(scope) or _has_key(scope):
            await self._app(scope, receive, send)
        else:
            refusal = JSONResponse(_REFUSAL, HTTPStatus.UNAUTHORIZED, headers={"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)


def _is_open(scope: Scope) -> bool:
    if scope["path"].removeprefix(scope.get("root_path") or "") in OPEN_PATHS:
        return True
    # A browser's preflight cannot carry a key. The CORS middleware answers it, so it reaches no route.
    names = {name for name, _ in scope["headers"]}
    return scope.get("method") == "OPTIONS" and {b"origin", b"access-control-request-method"} <= names


def _has_key(scope: Scope) -> bool:
    return has_key(scope["headers"], scope["app"].state.args.v41_api_key)
