"""Rewrites a conversation so that each turn's prompt begins with the one before. All three APIs pass through here."""

from collections.abc import Iterable, Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.tokenizers.deepseek_v41_encoding import VALID_TASKS, parse_tool_call_arguments

from v41.plugin.api.body import check_nesting, check_unicode, without_billing_line
from v41.plugin.api.chat.spellings import Spellings

Json = dict[str, Any]


def normalize_messages(messages: Iterable[Json], tools: list[Json], spellings: Spellings) -> list[Json]:
    properties = {tool["function"]["name"]: _properties(tool["function"].get("parameters")) for tool in tools}
    normalized: list[Json] = []
    for original in messages:
        # Pydantic hands some lists over as iterators, which can be read once.
        message = {name: list(value) if isinstance(value, Iterator) else value for name, value in original.items()}
        if message.get("task") not in (None, *VALID_TASKS):
            raise VLLMValidationError(f"A message's task must be one of {sorted(VALID_TASKS)}.", parameter="messages")
        if isinstance(message.get("content"), list):  # vLLM accepts a bare string as a part, but its encoder does not
            message["content"] = [{"type": "text", "text": p} if isinstance(p, str) else p for p in message["content"]]
        if message["role"] in ("system", "developer"):
            # The encoder would make a developer's message the user's, and leave it out once the user has spoken again.
            message |= {"role": "system", "content": _instructions(message.get("content"))}
            if normalized and not message["content"] and not message.get("tools"):
                continue
        if message.get("tool_calls"):
            message["tool_calls"] = [_normalize_call(call, properties, spellings) for call in message["tool_calls"]]
        normalized.append(message)
    if not normalized:
        raise VLLMValidationError("The conversation has no messages.", parameter="messages")
    if tools and normalized[0]["role"] != "system":
        # The encoder lists the tools in the first system message, so a late one would draw them away from the start.
        normalized.insert(0, {"role": "system", "content": ""})
    return normalized


def _properties(schema: Json | None) -> Json:
    properties = (schema or {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def _instructions(content: str | list[Json] | None) -> str | list[Json]:
    if not isinstance(content, list):
        return without_billing_line(content or "")
    parts = [part | {"text": without_billing_line(part["text"])} if "text" in part else part for part in content]
    return [part for part in parts if part.get("text") != ""]


def _normalize_call(call: Json, properties: dict[str, Json], spellings: Spellings) -> Json:
    if "function" not in call:
        return call  # for vLLM to refuse
    tool = call["function"]["name"]
    arguments = parse_tool_call_arguments(call["function"].get("arguments") or {})
    check_nesting(arguments, "A tool call's arguments")
    check_unicode(arguments, "A tool call's arguments")
    spelling = spellings.of_arguments(tool, arguments, properties.get(tool, {}))
    return call | {"function": {"name": tool, "arguments": spelling}}
