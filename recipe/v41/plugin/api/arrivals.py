"""Counts requests from their arrival. The scheduler hears of one only between two steps, and a step can take long."""

import time
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import WAITING_REASON_CAPACITY, WAITING_REASON_DEFERRED, PrometheusStatLogger

from v41.plugin.common.status import REFRESH_SECONDS, Status, StatusFile, WaitingRequest

_GENERATING_PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")
_LISTED_WAITING = 20


@dataclass(eq=False)
class _Arrival:
    time: float | None = None  # when the last of its body came, in seconds since 1970


_arrival: ContextVar[_Arrival] = ContextVar("arrival")


class RequestQueue:
    """The API server's view of the queue: all that has arrived, less what the scheduler is running or has ended."""

    def __init__(self, engine: AsyncLLM, file: StatusFile) -> None:
        self.preparing: set[_Arrival] = set()  # arrived, but not yet handed to the engine
        self._outputs, self._file = engine.output_processor, file
        loggers = engine.logger_manager.stat_loggers if engine.logger_manager else []  # none with --disable-log-stats
        self.prometheus = next((each for each in loggers if isinstance(each, PrometheusStatLogger)), None)

    def count(self) -> int:
        """The requests that wait or run."""
        return len(self.preparing) + len(self._outputs.request_states)

    def hand_over(self, request: EngineCoreRequest) -> None:
        """Gives the engine's request the arrival time of the HTTP request that this task serves."""
        if (arrival := _arrival.get(None)) is not None and arrival.time is not None:
            request.arrival_time = arrival.time
            self.preparing.discard(arrival)

    def status(self) -> Status:
        status = Status.model_validate_json(self._file.read())
        begun = {record.id for record in (*status.running_requests, *status.recent_requests)}
        handed_over = [state for name, state in self._outputs.request_states.items() if name not in begun]
        status.queued, now = len(handed_over) + len(self.preparing), time.time()
        listed = status.waiting_requests
        for state in handed_over[:_LISTED_WAITING]:
            seconds = now - state.stats.arrival_time if state.stats else None
            listed.append(WaitingRequest(id=state.request_id, prompt_tokens=state.prompt_len, queue_seconds=seconds))
        for arrived in sorted(each.time or now for each in self.preparing)[: _LISTED_WAITING - len(listed)]:
            listed.append(WaitingRequest(queue_seconds=now - arrived))
        if status.throughput is not None:
            status.throughput.end_before(now - REFRESH_SECONDS)  # the file may lack the tokens since then
        return status

    def update_gauges(self) -> None:
        """vLLM sets them only after a step."""
        if self.prometheus is None:
            return
        status = self.status()
        for gauges, count in (
            (self.prometheus.gauge_scheduler_running, len(status.running_requests)),
            (self.prometheus.gauge_scheduler_waiting, status.queued),
            (self.prometheus.gauge_waiting_by_reason[WAITING_REASON_CAPACITY], status.queued),
            (self.prometheus.gauge_waiting_by_reason[WAITING_REASON_DEFERRED], 0),
        ):
            for gauge in gauges.values():
                gauge.set(count)  # type: ignore[union-attr]


class Arrivals:
    """ASGI middleware that feeds a `RequestQueue`."""

    def __init__(self, app: ASGIApp, queue: RequestQueue) -> None:
        self._app, self._queue = app, queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path") or "")
        if path == "/metrics":
            self._queue.update_gauges()
        if path not in _GENERATING_PATHS:
            return await self._app(scope, receive, send)
        queue, arrival = self._queue, _Arrival()
        _arrival.set(arrival)

        async def receive_and_note() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body") and arrival.time is None:
                arrival.time = time.time()
                queue.preparing.add(arrival)
            return message

        try:
            await self._app(scope, receive_and_note, send)
        finally:
            queue.preparing.discard(arrival)
