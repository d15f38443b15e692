"""The endpoint plugin: which of vLLM's routes stay, and what is checked before they run."""

from argparse import Namespace

from fastapi import Depends, FastAPI
from fastapi.dependencies.utils import get_parameterless_sub_dependant
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.datastructures import State
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from v41.plugin.names import PLUGIN_NAME
from v41.plugin.request_fields import field_check

_GENERATING_ROUTES: dict[str, type[BaseModel]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": AnthropicMessagesRequest,
}
_SERVED_PATHS = {
    *_GENERATING_ROUTES,
    *("/v1/messages/count_tokens", "/v1/models", "/tokenize", "/detokenize"),
    *("/health", "/health_generate", "/metrics", "/version", "/docs", "/openapi.json"),
}
"""The others need features that our worker lacks, or generate by a way around the checks."""


class Routes:
    name = PLUGIN_NAME
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        self._app = app
        for route in app.routes:
            if isinstance(route, APIRoute) and route.path in _GENERATING_ROUTES:
                check = Depends(field_check(_GENERATING_ROUTES[route.path]))
                route.dependant.dependencies.append(get_parameterless_sub_dependant(depends=check, path=route.path))

    async def init_state(self, engine_client: EngineClient | None, state: State, args: Namespace) -> None:
        # Here, because vLLM adds some more routes after `attach_router`.
        routes = self._app.router.routes
        routes[:] = [route for route in routes if getattr(route, "path", None) in _SERVED_PATHS]
