"""OpenAI's Responses API."""

import json
import time
import uuid
from http import HTTPStatus

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.tool_parsers.utils import flat_namespace_tool_name

from v41.plugin.api.body import Json, objects
from v41.plugin.api.dialects.dialect import CONTEXT_CODE, Dialect, data_of, event_of
from v41.plugin.api.failure import Failure
from v41.plugin.api.template_kwargs import allow_only, is_allowed_tools

_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
_HIGHEST_EFFORTS = ("ultra", "persistent")  # Codex's, above those of the API


class Responses(Dialect):
    generates = True
    schema = ResponsesRequest

    def __init__(self, model: str, context: int) -> None:
        super().__init__(model, context)
        self._lifted: dict[str, Json] = {}  # by flat name: the name and namespace that the client knows
        self._echo: Json = {}  # the request's fields that vLLM would repeat as we have rewritten them
        self._events = 0
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "output": [],
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }

    def adapt(self, body: Json) -> None:
        reasoning = body.get("reasoning")
        if isinstance(reasoning, dict) and reasoning.get("effort") in _HIGHEST_EFFORTS:
            reasoning["effort"] = "max"
        self._adapt_tools(body)
        for item in objects(body.get("input")):
            if item.get("type") in _ITEMS_WITH_TOOLS:
                self._adapt_tools(item)
            else:
                _adapt_item(item)
        if isinstance(choice := body.get("tool_choice"), dict):
            _flatten_name(choice)
            if is_allowed_tools(choice):
                self._echo = {"tool_choice": choice}
                allow_only(body, choice.get("mode"), _names_in(choice))

    def reply(self, data: bytes) -> bytes:
        if not self._lifted and not self._echo:
            return data
        response = json.loads(data) | self._echo
        self._restore_names(response["output"])
        return json.dumps(response, ensure_ascii=False).encode()

    def refuses_in_a_stream(self, failure: Failure) -> bool:
        return self.wants_stream and failure.overflow is not None  # Codex compacts on the event, and not on a 400

    def pass_on(self, frame: str) -> str:
        event = data_of(frame)
        if "response" in event:
            event["response"] |= self._echo
        if event["type"] == "response.created":
            # Repeated in each heartbeat, so without the request's long parts.
            self._response = event["response"] | {"instructions": None, "tools": []}
        self._restore_names([event.get("item"), *event.get("response", {}).get("output", ())])
        return self._numbered(event)

    def heartbeat(self, request_id: str) -> str:
        return self._numbered({"type": "response.in_progress", "response": self._response})

    def stream_failure(self, failure: Failure) -> str:
        if failure.overflow:
            code = CONTEXT_CODE
        else:
            code = "invalid_prompt" if failure.status == HTTPStatus.BAD_REQUEST else "server_error"
        events = [("failed", {"status": "failed", "error": {"code": code, "message": failure.message}})]
        if not self._events:
            events.insert(0, ("created", {"status": "in_progress"}))
        return "".join(
            self._numbered({"type": f"response.{name}", "response": self._response | fields}) for name, fields in events
        )

    def _numbered(self, event: Json) -> str:
        event["sequence_number"] = self._events
        self._events += 1
        return event_of(event)

    def _adapt_tools(self, holder: Json) -> None:
        """vLLM hides a namespace's custom tools from the model, so they are lifted out of it."""
        for namespace in [tool for tool in objects(holder.get("tools")) if tool.get("type") == "namespace"]:
            custom = [tool for tool in objects(namespace.get("tools")) if tool.get("type") == "custom"]
            for tool in custom:
                known = {"name": tool.get("name"), "namespace": namespace.get("name")}
                holder["tools"].append(tool | known)
                _flatten_name(holder["tools"][-1])
                self._lifted[str(holder["tools"][-1]["name"])] = known
            if custom:
                lifted = set(map(id, custom))
                namespace["tools"] = [tool for tool in namespace["tools"] if id(tool) not in lifted]
        for tool in objects(holder.get("tools")):
            _describe_grammar(tool)

    def _restore_names(self, items: object) -> None:
        for item in objects(items):
            if item.get("type") == "custom_tool_call":
                item |= self._lifted.get(item["name"], {})


def _adapt_item(item: Json) -> None:
    if item.get("type") == "custom_tool_call":
        _flatten_name(item)
    elif item.get("type") == "reasoning":
        item.pop("encrypted_content", None)  # another server's, which vLLM would refuse
        _join_parts(item, "content")
        _join_parts(item, "summary")
    elif item.get("role") == "assistant":
        _join_parts(item, "content")


def _flatten_name(named: Json) -> None:
    if isinstance(named.get("namespace"), str) and isinstance(named.get("name"), str):
        named["name"] = flat_namespace_tool_name(named.pop("namespace"), named["name"])


def _names_in(choice: Json) -> list[object]:
    """As the model knows them. Hosted tools are left out, as they are of the prompt."""
    tools = [dict(tool) for tool in objects(choice.get("tools")) if tool.get("type") in ("function", "custom")]
    for tool in tools:
        _flatten_name(tool)
    return [tool.get("name") for tool in tools]


def _join_parts(item: Json, name: str) -> None:
    """vLLM reads only the first."""
    parts = list(objects(item.get(name)))
    if len(parts) > 1 and all(isinstance(part.get("text"), str) for part in parts):
        item[name] = [parts[0] | {"text": "\n\n".join(part["text"] for part in parts)}]


def _describe_grammar(tool: Json) -> None:
    """vLLM refuses a custom tool that has a grammar, such as Codex's apply_patch. The model is shown it instead."""
    grammar = tool.get("format")
    if tool.get("type") == "custom" and isinstance(grammar, dict) and grammar.get("type") == "grammar":
        del tool["format"]
        rule = f"The input must follow this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
        tool["description"] = f"{tool['description']}\n\n{rule}" if tool.get("description") else rule
