"""A chat reply, put together from the events of its stream, with the time at which each came."""

from base64 import b64encode
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from v41.checks.validate.wire import ScoredToken, Usage

Json = dict[str, Any]
Messages = list[Json]


def user(text: str, images: Sequence[Json] = ()) -> Json:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def image_part(data: bytes, media_type: str) -> Json:
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{b64encode(data).decode()}"}}


class Output(NamedTuple):
    thought: str
    text: str


class ToolCall(BaseModel, validate_assignment=True):
    id: str = ""
    name: str = ""
    arguments: str = ""


class Reply(BaseModel, validate_assignment=True):
    text: str = ""
    reasoning: str = ""
    tool_calls: dict[int, ToolCall] = {}
    scored: list[ScoredToken] = []
    finish_reason: str | None = None
    usage: Usage = Usage()
    arrivals: list[float] = []
    """Seconds from the request to each event that brought output."""
    first_event_tokens: int = 1

    def add(self, event: ChatCompletion | ChatCompletionChunk) -> Output | None:
        """Returns the event's new output. An event that only names the role, or only closes the reply, has none."""
        if event.usage:
            self.usage = Usage.model_validate(event.usage, from_attributes=True)
        if not event.choices:
            return None
        choice = event.choices[0]
        part = getattr(choice, "delta", None) or getattr(choice, "message", None)
        # `reasoning_content` is the name in older vLLM and in llama.cpp.
        thought = getattr(part, "reasoning", None) or getattr(part, "reasoning_content", None) or ""
        text, calls = (part and part.content) or "", (part and part.tool_calls) or []
        scored = (choice.logprobs and choice.logprobs.content) or []
        token_ids = getattr(choice, "token_ids", None)
        self.text += text
        self.reasoning += thought
        self.scored.extend(ScoredToken.model_validate(token, from_attributes=True) for token in scored)
        self.finish_reason = choice.finish_reason or self.finish_reason
        for position, piece in enumerate(calls):
            index = getattr(piece, "index", None)
            call = self.tool_calls.setdefault(position if index is None else index, ToolCall())
            call.id = piece.id or call.id
            if piece.function:
                call.name += piece.function.name or ""
                call.arguments += piece.function.arguments or ""
        if token_ids and not self.arrivals:
            self.first_event_tokens = len(token_ids)
        # A reply's only token may have no text, such as the end token.
        ends_unseen = choice.finish_reason and not self.arrivals
        return Output(thought, text) if text or thought or calls or scored or token_ids or ends_unseen else None

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0]

    @property
    def decode_seconds(self) -> float:
        return self.arrivals[-1] - self.arrivals[0]

    @property
    def longest_pause_seconds(self) -> float | None:
        return max((later - earlier for earlier, later in pairwise(self.arrivals)), default=None)

    @property
    def decoded_tokens(self) -> int | None:
        """The tokens that came within `decode_seconds`, if the server counts them."""
        tokens = self.usage.completion_tokens
        return None if tokens is None else tokens - self.first_event_tokens

    @property
    def cached_tokens(self) -> int | None:
        details = self.usage.prompt_tokens_details
        return details.cached_tokens if details else None

    def as_message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls.values()
            ]
        return message
