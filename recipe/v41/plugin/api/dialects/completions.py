"""OpenAI's Completions and Chat Completions."""

import time
from typing import ClassVar

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from v41.plugin.api.body import Json, objects
from v41.plugin.api.dialects.dialect import Dialect, frame_of
from v41.plugin.api.template_kwargs import allow_only, asks_for_thinking, is_allowed_tools, set_for_encoder


class Completions(Dialect):
    generates = True
    _OBJECT: ClassVar[str] = "text_completion"
    _NOTHING: ClassVar[Json] = {"text": "", "token_ids": []}  # the ids are for clients of return_token_ids

    def heartbeat(self, request_id: str) -> str:
        chunk = {"id": request_id, "object": self._OBJECT, "created": int(time.time()), "model": self.model}
        return frame_of(chunk | {"choices": [{"index": 0, **self._NOTHING, "logprobs": None, "finish_reason": None}]})


class ChatCompletions(Completions):
    schema = ChatCompletionRequest
    _OBJECT = "chat.completion.chunk"
    # No role: OpenAI's client would join it to the next.
    _NOTHING: ClassVar[Json] = {"delta": {"content": ""}, "token_ids": []}

    def adapt(self, body: Json) -> None:
        self._adapt_thinking(body)
        if is_allowed_tools(body.get("tool_choice")):
            allowed = _member(body["tool_choice"], "allowed_tools")
            names = [_member(tool, "function").get("name") for tool in objects(allowed.get("tools"))]
            allow_only(body, allowed.get("mode"), names)

    def _adapt_thinking(self, body: Json) -> None:
        """vLLM knows OpenAI's spelling of thinking. These are DeepSeek's, OpenRouter's and Alibaba's."""
        thinking, reasoning = _member(body, "thinking"), _member(body, "reasoning")
        switches = (body.get("enable_thinking"), reasoning.get("enabled"))
        budgets = (thinking.get("budget_tokens"), reasoning.get("max_tokens"), body.get("thinking_budget"))
        _fill(body, "thinking_token_budget", next((budget for budget in budgets if budget is not None), None))
        _fill(body, "reasoning_effort", reasoning.get("effort"))
        if thinking.get("type") == "disabled" or False in switches:
            body["reasoning_effort"] = "none"
        elif asks_for_thinking(thinking) or True in switches or "max_tokens" in reasoning:
            set_for_encoder(body, "enable_thinking", True)
        if type(body.get("reasoning_effort")) is int:  # the model's own scale
            set_for_encoder(body, "reasoning_effort", body.pop("reasoning_effort"))
            set_for_encoder(body, "enable_thinking", True)


def _member(holder: Json, name: str) -> Json:
    value = holder.get(name)
    return value if isinstance(value, dict) else {}


def _fill(body: Json, name: str, value: object) -> None:
    if body.get(name) is None and value is not None:
        body[name] = value
