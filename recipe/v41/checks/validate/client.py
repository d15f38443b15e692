"""HTTP to one OpenAI-compatible server. Whatever goes wrong with a request becomes a `RequestError`."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import perf_counter
from typing import TypeVar
from urllib.parse import urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, SecretStr, ValidationError

from v41.checks.validate.reply import Json, Reply
from v41.checks.validate.wire import Completion, ErrorDetails, Message
from v41.errors import FaultError, InputError

_CONNECT_SECONDS = 30
_EVENT_BYTES = 2**25  # an event may list all the token ids of a prompt
_QUOTE_CHARACTERS = 300
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

_Model = TypeVar("_Model", bound=BaseModel)
OnOutput = Callable[[Message], None]


class RequestError(FaultError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """The server understood, and blames the request."""
        return self.status in (400, 422)


def server_root(url: str) -> str:
    return http_address(url, "--url", "; give a key with --api-key or VLLM_API_KEY").removesuffix("/v1")


def http_address(url: str, flag: str, key_advice: str = "") -> str:
    """`url` with a scheme and without a final slash. No message repeats it, as it may hold a secret."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and len(url.split()) == 1
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"{flag} must be an HTTP address, such as http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(f"{flag} must have no user, password or query{key_advice}")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"


def printable(text: str) -> str:
    """Without the control characters by which a model could drive a terminal."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


class Client:
    def __init__(self, session: aiohttp.ClientSession, root: str, key: str | None, timeout_seconds: float) -> None:
        self.root = root
        self._session = session
        self._key = key
        self._patience = timeout_seconds

    def quote(self, text: str) -> str:
        """The server's words as they may be shown: one short line, without the key."""
        if self._key:
            text = text.replace(self._key, "[key]").replace(json.dumps(self._key)[1:-1], "[key]")
        line = printable(" ".join(text.split()))
        return line if len(line) <= _QUOTE_CHARACTERS else f"{line[:_QUOTE_CHARACTERS]}…"

    async def text(self, path: str, body: Json | None = None) -> str:
        async with self._response(path, None if body is None else json.dumps(body)) as response:
            return await response.text(errors="replace")

    async def fetch(self, model: type[_Model], path: str, body: Json | None = None) -> _Model:
        return self._parse(model, await self.text(path, body))

    async def chat(self, body: Json, on_output: OnOutput | None = None) -> Reply:
        reply, payload = Reply(), json.dumps(body)
        start = perf_counter()
        async with self._response("/v1/chat/completions", payload) as response, self._token_deadline() as put_off:
            async for data in _events(response, streamed=body["stream"]):
                event = self._parse(Completion, data)
                if event.error:
                    # vLLM checks sampling parameters only once its stream has begun, and refuses them here.
                    status = None if reply.arrivals else _status(event.error)
                    raise RequestError(f"the reply broke off with an error: {self.quote(_words(event.error))}", status)
                if part := reply.add(event):
                    reply.arrivals.append(perf_counter() - start)
                    put_off()
                    if on_output:
                        on_output(part)
        if reply.finish_reason is None:
            raise RequestError("the reply ended without a finish_reason")
        if reply.finish_reason in ("abort", "error"):
            raise RequestError(f"the server gave up the reply, with the finish_reason {reply.finish_reason}")
        if (tokens := reply.usage.completion_tokens) and tokens > body.get("max_tokens", tokens):
            raise RequestError(f"the reply has {tokens} tokens, but max_tokens is {body['max_tokens']}")
        return reply

    @asynccontextmanager
    async def _token_deadline(self) -> AsyncIterator[Callable[[], None]]:
        """A server that hangs may still send heartbeats, which satisfy the socket's own time limit."""
        try:
            async with asyncio.timeout(self._patience) as deadline:

                def put_off() -> None:
                    if not deadline.expired():
                        deadline.reschedule(asyncio.get_running_loop().time() + self._patience)

                yield put_off
        except TimeoutError:
            raise RequestError(f"the server sent no token for {self._patience:g} s (--timeout)") from None

    @asynccontextmanager
    async def _response(self, path: str, payload: str | None) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "POST" if payload else "GET"
        try:
            async with self._session.request(method, self.root + path, data=payload, allow_redirects=False) as response:
                if response.status != 200:
                    words = await response.text(errors="replace")
                    with suppress(ValidationError):
                        words = _words(Completion.model_validate_json(words).error or words)
                    raise RequestError(f"HTTP {response.status} from {path}: {self.quote(words)}", response.status)
                yield response
        except aiohttp.SocketTimeoutError:
            raise RequestError(f"{path} sent nothing for {self._patience:g} s (--timeout)") from None
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError, UnicodeError) as error:
            raise RequestError(f"the connection failed: {self.quote(str(error) or type(error).__name__)}") from None

    def _parse(self, model: type[_Model], data: str) -> _Model:
        try:
            return model.model_validate_json(data)
        except ValidationError:
            raise RequestError(f"the server's answer is not in OpenAI's format: {self.quote(data)}") from None


@asynccontextmanager
async def connect(root: str, key: SecretStr | None, timeout_seconds: float) -> AsyncIterator[Client]:
    secret = key.get_secret_value() if key else None
    async with aiohttp.ClientSession(
        # A connection for each request: a kept one can be closed by the server just as it is used again.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {secret}"} if secret else {}),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=timeout_seconds),
        read_bufsize=_EVENT_BYTES,
    ) as session:
        yield Client(session, root, secret, timeout_seconds)


async def _events(response: aiohttp.ClientResponse, streamed: bool) -> AsyncIterator[str]:
    if not streamed:
        yield await response.text(errors="replace")
        return
    if response.content_type != "text/event-stream":
        raise RequestError("the server did not stream a reply that was asked for as a stream")
    async for line in response.content:
        name, _, data = line.decode(errors="replace").partition(":")
        if name == "data" and data.strip() not in ("", "[DONE]"):
            yield data


def _words(error: ErrorDetails | str) -> str:
    return error if isinstance(error, str) else error.message


def _status(error: ErrorDetails | str) -> int | None:
    return error.code if isinstance(error, ErrorDetails) and isinstance(error.code, int) else None
