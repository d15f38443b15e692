"""Puts `Access` in front of every route. vLLM's own check covers only some, and knows neither `x-api-key` nor Host."""

from starlette.types import ASGIApp, Receive, Scope, Send


class Guard:
    """ASGI middleware that also logs each request. vLLM gives it no arguments, so it reads the app's."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        args = scope["app"].state.args
        await (args.v41_access.refusal(scope) or self._app)(scope, receive, args.v41_access_log.around(scope, send))
