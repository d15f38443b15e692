"""Anthropic's Messages API."""

import uuid
from http import HTTPStatus

from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, translate_error_type

from v41.plugin.api.body import Json, objects, without_billing_line
from v41.plugin.api.dialects.dialect import Dialect, data_of, event_of
from v41.plugin.api.failure import Failure
from v41.plugin.api.template_kwargs import CONTINUE_REPLY, asks_for_thinking, set_for_encoder

_MODEL_CONTEXT = 1 << 20  # a larger max_tokens is a mistake
_STATUS_OF_ERROR = {
    "invalid_request_error": HTTPStatus.BAD_REQUEST,
    "overloaded_error": HTTPStatus.SERVICE_UNAVAILABLE,
}
_EMPTY_DELTAS = {
    "thinking": {"type": "thinking_delta", "thinking": ""},
    "text": {"type": "text_delta", "text": ""},
    "tool_use": {"type": "input_json_delta", "partial_json": ""},
}


class CountTokens(Dialect):
    schema = AnthropicCountTokensRequest

    def adapt(self, body: Json) -> None:
        if asks_for_thinking(body.get("thinking")):
            set_for_encoder(body, "enable_thinking", True)
        _join_instructions(body, "system")
        messages = list(objects(body.get("messages")))
        for message in messages:
            if message.get("role") == "system":
                _join_instructions(message, "content")
        if len(messages) > 1 and _is_a_begun_reply(messages[-1]):
            set_for_encoder(body, CONTINUE_REPLY, True)

    def error(self, failure: Failure) -> Json:
        message = failure.message
        if failure.overflow:
            tokens, context = failure.overflow
            message = f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum"
        return {"type": "error", "error": {"type": translate_error_type(failure.status), "message": message}}


class Messages(CountTokens):
    generates = True
    _has_started = False
    _block_index: int | None = None  # of the latest
    _block_type: str | None = None  # of the open one
    _block_is_ours = False  # opened for heartbeats, before the first token
    _extra_blocks = 0

    def adapt(self, body: Json) -> None:
        super().adapt(body)
        # The field is required, so clients send a large one whatever the context. vLLM cuts it to the room that the
        # prompt leaves, but refuses one above the context.
        if type(body.get("max_tokens")) is int and self.context < body["max_tokens"] <= _MODEL_CONTEXT:
            body["max_tokens"] = self.context
            thinking = body.get("thinking")
            if isinstance(thinking, dict) and type(thinking.get("budget_tokens")) is int:
                thinking["budget_tokens"] = min(thinking["budget_tokens"], self.context - 1)

    def failure_in(self, frame: str) -> Failure | None:
        if not frame.startswith("event: error\n"):
            return None
        error = data_of(frame)["error"]
        return Failure.from_vllm(error, _STATUS_OF_ERROR.get(error["type"], HTTPStatus.INTERNAL_SERVER_ERROR))

    def pass_on(self, frame: str) -> str:
        event = data_of(frame)
        if event["type"] == "message_start":
            had_started, self._has_started = self._has_started, True
            return "" if had_started else frame
        before = ""
        if self._block_is_ours:
            self._block_is_ours = False
            if event["type"] == "content_block_start" and event["content_block"]["type"] == self._block_type:
                return ""  # ours becomes the reply's first
            before = self._close_our_block()
        if "index" not in event:
            return before + frame
        self._block_index = event["index"] = event["index"] + self._extra_blocks
        if event["type"] != "content_block_delta":
            self._block_type = event.get("content_block", {}).get("type")
        return before + event_of(event)

    def heartbeat(self, request_id: str) -> str:
        """Claude Code gives a stream up after some minutes of mere pings, so there are empty deltas too."""
        events: list[Json] = []
        if not self._has_started:  # vLLM starts with the first token. The last event brings the usage
            self._has_started = True
            message = {"id": request_id, "type": "message", "role": "assistant", "model": self.model, "content": []}
            unknown = {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}
            events.append({"type": "message_start", "message": message | unknown})
        if self._block_index is None:
            self._block_index, self._block_is_ours = 0, True
            self._block_type = kind = "thinking" if self.is_thinking else "text"
            events.append({"type": "content_block_start", "index": 0, "content_block": {"type": kind, kind: ""}})
        if self._block_type is not None:
            delta = _EMPTY_DELTAS[self._block_type]
            events.append({"type": "content_block_delta", "index": self._block_index, "delta": delta})
        return "".join(map(event_of, [*events, {"type": "ping"}]))

    def stream_failure(self, failure: Failure) -> str:
        return event_of(self.error(failure))

    def _close_our_block(self) -> str:
        signature = {"type": "signature_delta", "signature": uuid.uuid4().hex}
        signed = [{"type": "content_block_delta", "index": 0, "delta": signature}] if self.is_thinking else []
        self._block_type, self._extra_blocks = None, 1
        return "".join(map(event_of, [*signed, {"type": "content_block_stop", "index": 0}]))


def _is_a_begun_reply(message: Json) -> bool:
    """Anthropic's API continues a last message of the assistant's. vLLM would close it, and begin another."""
    blocks = objects(message.get("content"))
    return message.get("role") == "assistant" and all(block.get("type") != "tool_use" for block in blocks)


def _join_instructions(holder: Json, name: str) -> None:
    """vLLM would run the blocks together, and drop the whole of one that begins with the billing line."""
    value = holder.get(name)
    if isinstance(value, str):
        holder[name] = without_billing_line(value)
    elif isinstance(value, list):
        texts = [block.get("text") for block in objects(value) if block.get("type") == "text"]
        if len(texts) == len(value) and all(isinstance(text, str) for text in texts):
            holder[name] = "\n\n".join(filter(None, (without_billing_line(str(text)) for text in texts)))
