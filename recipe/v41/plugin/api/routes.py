"""The endpoint plugin: which of vLLM's routes stay, and what is checked before they run."""

from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, cast

from fastapi import FastAPI, Response
from fastapi.routing import APIRoute
from starlette.datastructures import State
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.v1.engine.async_llm import AsyncLLM

from v41.plugin.api.arrivals import Arrivals, RequestQueue
from v41.plugin.api.dialects.completions import ChatCompletions, Completions
from v41.plugin.api.dialects.dialect import Dialect
from v41.plugin.api.dialects.messages import CountTokens, Messages
from v41.plugin.api.dialects.responses import Responses
from v41.plugin.api.handler import InFlightRequests, with_dialect
from v41.plugin.api.request_fields import check_conversation, field_check
from v41.plugin.api.stopping import attach_stop
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.status import STATUS_PATH, Status, StatusFile
from v41.plugin.common.vllm_flags import PLUGIN_NAME
from v41.plugin.common.worker_config import WorkerConfig
from v41.plugin.compat.patches import patch_figures, patch_route, patch_server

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
        self._in_flight = InFlightRequests()
        for route in app.routes:
            if isinstance(route, APIRoute) and route.path in _ROUTES_WITH_A_BODY:
                patch_route(route)
                route.app = with_dialect(*_ROUTES_WITH_A_BODY[route.path], route.app, self._in_flight)

    async def init_state(self, engine_client: EngineClient | None, state: State, args: Namespace) -> None:
        patch_server(state)
        # Here, because vLLM adds some more routes after `attach_router`.
        routes = self._app.router.routes
        routes[:] = [route for route in routes if getattr(route, "path", None) in _SERVED_PATHS]
        attach_status(self._app, engine_client)
        config = WorkerConfig.model_validate(state.vllm_config.additional_config)
        attach_stop(self._app, self._in_flight, RunFolder(config.run_folder))


def attach_status(app: FastAPI, engine_client: EngineClient | None) -> None:
    """Also tells the launcher, which answers while the model loads, when to leave the port to this app."""
    config = engine_client and engine_client.vllm_config.additional_config
    assert isinstance(config, dict)
    folder = RunFolder(Path(config["run_folder"]))
    queue = RequestQueue(cast(AsyncLLM, engine_client), StatusFile(folder.status))
    patch_figures(cast(AsyncLLM, engine_client), queue)
    app.router.middleware_stack = Arrivals(app.router.middleware_stack, queue)
    inner_lifespan = app.router.lifespan_context

    @app.get(STATUS_PATH, response_model=Status)
    async def status() -> Response:
        return Response(queue.status().model_dump_json(), media_type="application/json")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Any]:
        async with inner_lifespan(app) as state:
            folder.ready.touch()
            yield state

    app.router.lifespan_context = lifespan
