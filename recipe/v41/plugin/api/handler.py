"""Carries one request to vLLM's route, and the route's answer back in the client's dialect.

A stream's headers wait until the engine has admitted the request, a matter of milliseconds, so that a bad one still
gets its status code. From then on the stream is never silent for long.
"""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMError

from v41.plugin.api.body import Json, encode_body, read_body
from v41.plugin.api.dialects.dialect import Dialect
from v41.plugin.api.failure import Failure
from v41.plugin.api.sample import check_sample

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 4.0

_PARTING_SECONDS = 1.0
_POLL_SECONDS = 0.05
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx, which would otherwise hold the heartbeats back
]

_handler: ContextVar["RequestHandler"] = ContextVar("handler")


def report_admission(is_thinking: bool) -> None:
    """The engine has taken the request that this task serves."""
    if (handler := _handler.get(None)) is not None:
        handler.admit(is_thinking)


class InFlightRequests:
    """So that a server that stops can give each request a proper end."""

    def __init__(self) -> None:
        self._open: set[RequestHandler] = set()
        self._refusal: Failure | None = None

    async def run(self, handler: "RequestHandler", check: Callable[[Json], None], route: ASGIApp) -> None:
        if self._refusal is not None:
            return await handler.fail(self._refusal)
        self._open.add(handler)
        try:
            await handler.run(check, route)
        finally:
            self._open.remove(handler)

    async def end(self, failure: Failure, seconds: float) -> None:
        """New requests get `failure` at once, and those still open after `seconds` get it then."""
        self._refusal = failure
        await self._wait(seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PARTING_SECONDS):  # a client may have stopped reading
                await asyncio.gather(*(handler.fail(failure) for handler in self._open), return_exceptions=True)
        await self._wait(_PARTING_SECONDS)  # vLLM takes an answer that has ended for a disconnect, and aborts

    async def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._open and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)


def with_dialect(
    dialect_type: type[Dialect], check: Callable[[Json], None], route: ASGIApp, in_flight: InFlightRequests
) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        config = scope["app"].state.vllm_config.model_config
        dialect = dialect_type(config.served_model_name, config.max_model_len)
        await in_flight.run(RequestHandler(dialect, scope, receive, send), check, route)

    return app


class RequestHandler:
    def __init__(self, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        self._dialect = dialect
        self._scope = scope
        self._receive = receive
        self._send = send
        self._body: bytes | None = None  # until the route has read it
        self._start: Message = {}  # of the route's answer
        self._waiting: list[str] = []  # frames that came before the admission
        self._admitted = asyncio.Event()
        self._sending = asyncio.Lock()  # a frame is numbered and sent in one piece
        self._last_sent = 0.0
        self._is_streaming = False
        self._has_ended = False

    async def run(self, check: Callable[[Json], None], route: ASGIApp) -> None:
        _handler.set(self)
        heart = asyncio.create_task(self._beat())
        try:
            await self._prepare(check)
            await route(self._scope, self._receive_for_route, self._send_for_route)
        except ClientDisconnect:
            pass
        except Exception as error:
            await self.fail(_failure_of(error))
        finally:
            heart.cancel()

    def admit(self, is_thinking: bool) -> None:
        self._dialect.is_thinking = is_thinking
        self._admitted.set()

    async def _prepare(self, check: Callable[[Json], None]) -> None:
        body = await read_body(Request(self._scope, self._receive))
        check(body)
        self._dialect.wants_stream = self._dialect.generates and body.get("stream") is True
        self._dialect.adapt(body)
        if self._dialect.schema is not None:
            check_sample(body, self._dialect.schema)
        self._body = encode_body(body)

    async def _receive_for_route(self) -> Message:
        if self._body is None:
            return await self._receive()
        body, self._body = self._body, None
        return {"type": "http.request", "body": body}

    async def _send_for_route(self, message: Message) -> None:
        if self._has_ended:
            return
        if message["type"] == "http.response.start":
            self._start = message
        elif self._start["status"] != HTTPStatus.OK:
            await self.fail(Failure.from_vllm(json.loads(message["body"])["error"], self._start["status"]))
        elif not self._route_streams():
            await self._send_whole(message["body"])
        elif failure := self._dialect.failure_in(frame := message["body"].decode()):
            await self.fail(failure)
        elif frame and not self._admitted.is_set():
            self._waiting.append(frame)
        else:
            await self._emit(lambda: frame and self._dialect.pass_on(frame), last=not message.get("more_body"))

    def _route_streams(self) -> bool:
        return Headers(raw=self._start.get("headers", [])).get("content-type", "").startswith("text/event-stream")

    async def _send_whole(self, data: bytes) -> None:
        self._has_ended = True
        data = data and self._dialect.reply(data)  # empty if the client has left
        MutableHeaders(scope=self._start)["content-length"] = str(len(data))
        await self._send(self._start)
        await self._send({"type": "http.response.body", "body": data})

    async def _beat(self) -> None:
        await self._admitted.wait()
        if not self._route_streams():
            return
        await self._emit(lambda: "")
        request_id = self._scope["state"]["request_metadata"].request_id
        while True:
            await asyncio.sleep(self._last_sent + HEARTBEAT_SECONDS - time.monotonic())
            if self._has_ended:
                return
            if time.monotonic() >= self._last_sent + HEARTBEAT_SECONDS:
                await self._emit(lambda: self._dialect.heartbeat(request_id))

    async def _emit(self, frames: Callable[[], str], last: bool = False) -> None:
        async with self._sending:
            if self._has_ended:
                return
            self._has_ended = last
            text = "".join(map(self._dialect.pass_on, self._waiting)) + frames()
            self._waiting.clear()
            if not self._is_streaming:
                self._is_streaming = True
                headers = list(_STREAM_HEADERS)  # middleware adds to them
                await self._send({"type": "http.response.start", "status": HTTPStatus.OK.value, "headers": headers})
            if not text.startswith(":"):  # a comment, from --sse-keep-alive-interval
                self._last_sent = time.monotonic()
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

    async def fail(self, failure: Failure) -> None:
        if (self._admitted.is_set() and self._route_streams()) or self._dialect.refuses_in_a_stream(failure):
            await self._emit(lambda: self._dialect.stream_failure(failure), last=True)
        elif not self._has_ended:
            self._has_ended = True
            await JSONResponse(self._dialect.error(failure), failure.status)(self._scope, self._receive, self._send)


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    # Once a stream has begun, Starlette raises an error of its own from the cause.
    known = next((cause for cause in (error, error.__cause__) if isinstance(cause, VLLMError)), None)
    if known is None:
        logger.error("A request failed.", exc_info=error)
        return Failure("The server failed; its log has the cause.", HTTPStatus.INTERNAL_SERVER_ERROR)
    info = create_error_response(known).error
    return Failure.from_vllm(info.model_dump(), info.code)
