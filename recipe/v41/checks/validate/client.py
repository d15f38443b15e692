"""One OpenAI-compatible server, through the `openai` library. Whatever goes wrong becomes a `RequestError`."""

import asyncio
import json
import re
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import perf_counter
from typing import TypeVar
from urllib.parse import urlsplit

import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, SecretStr, ValidationError

from v41.checks.validate.reply import Json, Output, Reply
from v41.errors import FaultError, InputError
from v41.settings.environment import names_with_prefix, withhold

_CHAT = "/v1/chat/completions"
_CONNECT_SECONDS = 30
_QUOTE_CHARACTERS = 300
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

_Model = TypeVar("_Model", bound=BaseModel)
OnOutput = Callable[[Output], None]


class RequestError(FaultError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the server understood the request, and refused it as invalid."""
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
    """`text` without the control characters by which a model could drive a terminal."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


class Client:
    def __init__(self, api: openai.AsyncOpenAI, root: str, key: str | None, timeout_seconds: float) -> None:
        self.root = root
        self._api = api
        self._key = key
        self._timeout_seconds = timeout_seconds
        self._options: openai.RequestOptions = {} if key else {"headers": {"Authorization": openai.omit}}

    def quote(self, text: str) -> str:
        """The server's words as they may be shown: one short line, without the key."""
        if self._key:
            text = text.replace(self._key, "[key]").replace(json.dumps(self._key)[1:-1], "[key]")
        line = printable(" ".join(text.split()))
        return line if len(line) <= _QUOTE_CHARACTERS else f"{line[:_QUOTE_CHARACTERS]}…"

    async def text(self, path: str, body: Json | None = None) -> str:
        async with self._failures(path), self._deadline(f"{path} sent nothing"):
            if body is None:
                return await self._api.get(path, cast_to=str, options=self._options)
            return await self._api.post(path, cast_to=str, body=body, options=self._options)

    async def fetch(self, model: type[_Model], path: str, body: Json | None = None) -> _Model:
        text = await self.text(path, body)
        try:
            return model.model_validate_json(text)
        except ValidationError:
            raise self._malformed(text) from None

    async def chat(self, body: Json, on_output: OnOutput | None = None) -> Reply:
        reply, payload = Reply(), json.dumps(body).encode()  # before the clock starts, as a long prompt takes time
        start = perf_counter()

        def take(event: ChatCompletion | ChatCompletionChunk) -> bool:
            try:
                output = reply.add(event)
            except (AttributeError, LookupError, TypeError, ValidationError):  # the library checks no types
                raise self._malformed(json.dumps(event, default=lambda part: part.to_dict(warnings=False))) from None
            if output:
                reply.arrivals.append(perf_counter() - start)
                if on_output:
                    on_output(output)
            return output is not None

        async with self._failures(_CHAT, reply):
            async with self._deadline(f"{_CHAT} sent nothing"):
                answer = await self._api.post(
                    _CHAT,
                    content=payload,
                    options=self._options,
                    cast_to=ChatCompletion,
                    stream=body["stream"],
                    stream_cls=openai.AsyncStream[ChatCompletionChunk],
                )
            if isinstance(answer, openai.AsyncStream):
                # A server that hangs may still send heartbeats, so only output puts off the deadline.
                async with answer, self._deadline("the server sent no token") as put_off:
                    if not answer.response.headers.get("Content-Type", "").startswith("text/event-stream"):
                        raise RequestError("the server did not stream a reply that was asked for as a stream")
                    async for event in answer:
                        if take(event):
                            put_off()
            elif error := getattr(answer, "error", None):
                raise self._broke_off(error, reply)
            else:
                take(answer)
        if reply.finish_reason is None:
            raise RequestError("the reply ended without a finish_reason")
        if reply.finish_reason in ("abort", "error"):
            raise RequestError(f"the server gave up the reply, with the finish_reason {reply.finish_reason}")
        if (tokens := reply.usage.completion_tokens) and tokens > body.get("max_tokens", tokens):
            raise RequestError(f"the reply has {tokens} tokens, but max_tokens is {body['max_tokens']}")
        return reply

    @asynccontextmanager
    async def _deadline(self, silence: str) -> AsyncIterator[Callable[[], None]]:
        """A timeout of --timeout seconds. It yields a function that restarts it."""
        try:
            async with asyncio.timeout(self._timeout_seconds) as deadline:

                def put_off() -> None:
                    if not deadline.expired():
                        deadline.reschedule(asyncio.get_running_loop().time() + self._timeout_seconds)

                yield put_off
        except TimeoutError:
            raise RequestError(f"{silence} for {self._timeout_seconds:g} s (--timeout)") from None

    @asynccontextmanager
    async def _failures(self, path: str, reply: Reply | None = None) -> AsyncIterator[None]:
        try:
            yield
        except openai.APIStatusError as error:
            words = self.quote(_words(error.body) or error.response.text)
            raise RequestError(f"HTTP {error.status_code} from {path}: {words}", error.status_code) from None
        except (openai.APIConnectionError, UnicodeError) as error:
            raise RequestError(f"the connection failed: {self.quote(_first_cause(error))}") from None
        except openai.APIError as error:
            raise self._broke_off(error.body, reply) from None
        except json.JSONDecodeError as error:
            raise self._malformed(error.doc) from None

    def _broke_off(self, error: object, reply: Reply | None) -> RequestError:
        # vLLM checks sampling parameters only once its stream has begun, and refuses them there with an HTTP status.
        code = error.get("code") if isinstance(error, dict) and not (reply and reply.arrivals) else None
        words = self.quote(_words(error) or json.dumps(error))
        return RequestError(f"the reply broke off with an error: {words}", code if isinstance(code, int) else None)

    def _malformed(self, text: str) -> RequestError:
        return RequestError(f"the server's answer is not in OpenAI's format: {self.quote(text)}")


@asynccontextmanager
async def connect(root: str, key: SecretStr | None, timeout_seconds: float) -> AsyncIterator[Client]:
    secret = key.get_secret_value() if key else None
    for name in names_with_prefix("OPENAI_"):  # the library would send this server what is meant for OpenAI's
        withhold(name)
    async with openai.AsyncOpenAI(
        base_url=root,
        api_key=secret or "never sent",
        max_retries=0,
        timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
        # A connection for each request: a kept one can be closed by the server just as it is used again.
        default_headers={"Connection": "close"},
        http_client=openai.DefaultAsyncHttpxClient(
            trust_env=False, follow_redirects=False, verify=ssl.create_default_context()
        ),
    ) as api:
        yield Client(api, root, secret, timeout_seconds)


def _words(error: object) -> str | None:
    words = error.get("message") if isinstance(error, dict) else error
    return words if isinstance(words, str) else None


def _first_cause(error: BaseException) -> str:
    """The message of the error's root cause. The library's own is only "Connection error"."""
    while isinstance(cause := error.__cause__ or error.__context__, Exception):
        error = cause
    return str(error) or type(error).__name__
