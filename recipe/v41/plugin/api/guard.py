"""Puts `Access` in front of every route. vLLM's own check covers only some, and knows neither `x-api-key` nor Host."""

from starlette.types import ASGIApp, Receive, Scope, Send


class Guard:
    """ASGI middleware. vLLM gives it no arguments, so it finds the rules among the app's."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else scope["app"].state.args.v41_access.refusal(scope)
        await (refusal or self._app)(scope, receive, send)
