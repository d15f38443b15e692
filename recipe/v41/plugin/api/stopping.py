"""The API server's answer to SIGTERM. vLLM's would kill a busy engine, and cut its streams off in mid-body."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI

from v41.plugin.api.errors import ApiError
from v41.plugin.api.handler import InFlightRequests
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.vllm_flags import DRAIN_SECONDS

_STOPPING = ApiError("The server is stopping.", status=HTTPStatus.SERVICE_UNAVAILABLE)
_FAILED = ApiError(
    "The server has failed and is stopping; its log has the cause.", status=HTTPStatus.INTERNAL_SERVER_ERROR
)


def attach_stop(app: FastAPI, in_flight: InFlightRequests, folder: RunFolder) -> None:
    inner_lifespan = app.router.lifespan_context

    async def stop_when(signalled: asyncio.Event) -> None:
        await signalled.wait()
        if folder.reported_failure() is None:
            await in_flight.end(_STOPPING, DRAIN_SECONDS)
        else:
            await in_flight.end(_FAILED, 0)
        signal.raise_signal(signal.SIGINT)  # vLLM's own stop, which now finds the engine free to save its state

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Any]:
        signalled = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signalled.set)  # vLLM has just set its own
        stop = asyncio.create_task(stop_when(signalled))
        async with inner_lifespan(app) as state:
            yield state
        stop.cancel()

    app.router.lifespan_context = lifespan
