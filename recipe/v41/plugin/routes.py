"""The endpoint plugin: which of vLLM's routes stay, and what is checked before they run."""

from argparse import Namespace

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.datastructures import State
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from v41.plugin.dialects.completions import ChatCompletions, Completions
from v41.plugin.dialects.dialect import Dialect
from v41.plugin.dialects.exchange import OpenExchanges, speaking
from v41.plugin.dialects.messages import CountTokens, Messages
from v41.plugin.dialects.responses import Responses
from v41.plugin.names import PLUGIN_NAME
from v41.plugin.patches import patch_route, patch_server
from v41.plugin.request_fields import check_conversation, field_check
from v41.plugin.run_folder import RunFolder
from v41.plugin.status_route import attach_status
from v41.plugin.stopping import attach_stop
from v41.plugin.worker_config import WorkerConfig

_ROUTES_WITH_A_BODY = {
    "/v1/completions": (Completions, field_check(CompletionRequest)),
    "/v1/chat/completions": (ChatCompletions, field_check(ChatCompletionRequest)),
    "/v1/responses": (Responses, field_check(ResponsesRequest)),
    "/v1/messages": (Messages, field_check(AnthropicMessagesRequest)),
    "/v1/messages/count_tokens": (CountTokens, check_conversation),
    "/tokenize": (Dialect, check_conversation),
    "/detokenize": (Dialect, check_conversation),
}
_SERVED_PATHS = {
    *_ROUTES_WITH_A_BODY,
    *("/v1/models", "/health", "/health_generate", "/metrics", "/version", "/docs", "/openapi.json"),
}
"""The others need features that our worker lacks, or generate by a way around the checks."""


class Routes:
    name = PLUGIN_NAME
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        self._app = app
        self._exchanges = OpenExchanges()
        for route in app.routes:
            if isinstance(route, APIRoute) and route.path in _ROUTES_WITH_A_BODY:
                patch_route(route)
                route.app = speaking(*_ROUTES_WITH_A_BODY[route.path], route.app, self._exchanges)

    async def init_state(self, engine_client: EngineClient | None, state: State, args: Namespace) -> None:
        patch_server(state)
        # Here, because vLLM adds some more routes after `attach_router`.
        routes = self._app.router.routes
        routes[:] = [route for route in routes if getattr(route, "path", None) in _SERVED_PATHS]
        attach_status(self._app, engine_client)
        config = WorkerConfig.model_validate(state.vllm_config.additional_config)
        attach_stop(self._app, self._exchanges, RunFolder(config.run_folder))
