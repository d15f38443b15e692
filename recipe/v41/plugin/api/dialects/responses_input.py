"""Reads the tools and the input items of OpenAI's Responses API."""

import base64
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any

from deepseek_recipe import ConversionOptions, Message, ResponsesRequest

from v41.plugin.api.dialects.history import ToolResults, as_list, as_object, convert, readable
from v41.plugin.api.dialects.options import read_tool, reading
from v41.plugin.api.protocol import LIBRARY_MODEL, ImageParts, Json, Tool

NAMESPACE_SEPARATOR = "::"  # the library's
TOOL_SEARCH = "tool_search"

_THINKING_V1 = "v41.1."  # begins our `encrypted_content`
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_READ_ITEMS = ("message", "reasoning", *_CALLS, *_OUTPUTS, "tool_search_output")


def pack_thinking(text: str) -> str:
    """For `encrypted_content`. The same item has the text in the clear, so no key is needed, and none can be lost."""
    return _THINKING_V1 + base64.b64encode(text.encode()).decode()


def full_name(named: Json) -> object:
    """As the model knows the tool."""
    namespace, name = named.get("namespace"), named.get("name")
    return f"{namespace}{NAMESPACE_SEPARATOR}{name}" if namespace else name


class Toolbox:
    """A request's tools, all as functions. Hosted tools, such as web search, are left out."""

    def __init__(self, declared: object, items: list[Any]) -> None:
        self.tools: list[Tool] = []
        self.calls: dict[str, Json] = {}  # by a tool's full name: the type, name and namespace of a call to it
        with reading("tools"):
            self.tools += self._read(declared)
        with reading("input"):
            for item in items:
                if isinstance(item, dict) and item.get("type") in ("additional_tools", "tool_search_output"):
                    is_found = item["type"] == "tool_search_output" and _is_read(item)
                    found = self._read(item.get("tools"))
                    self.tools += (replace(tool, defer_loading=True) if is_found else tool for tool in found)
        if self.calls.get(TOOL_SEARCH, {}).get("type") != "tool_search_call":  # nothing could load a deferred tool
            self.tools = [replace(tool, defer_loading=None) for tool in self.tools]

    def _read(self, declared: object, namespace: Json | None = None) -> Iterator[Tool]:
        for tool in (as_object(each, "a tool") for each in as_list(declared, "tools")):
            kind = tool.get("type")
            if kind is None:
                raise ValueError("a tool needs a type")
            if kind == "namespace":
                yield from self._read(tool.get("tools"), tool)
            elif kind == TOOL_SEARCH and tool.get("execution") == "client":
                self.calls[TOOL_SEARCH] = {"type": "tool_search_call", "execution": "client"}
                yield read_tool(tool, name=TOOL_SEARCH)
            elif kind in ("function", "custom"):
                function = read_tool(_as_function(tool, is_nested=namespace is not None))
                call = {"type": "function_call" if kind == "function" else "custom_tool_call", "name": function.name}
                if namespace is not None:
                    outer = read_tool(namespace)
                    call["namespace"] = outer.name
                    both = f"{outer.description}\n{function.description or ''}"
                    description = both if outer.description else function.description
                    function = replace(function, name=str(full_name(call)), description=description)
                self.calls.setdefault(function.name, call)
                yield function


def read_items(
    instructions: str | None, stored: list[Json], items: list[Any], images: ImageParts | None
) -> list[Message]:
    return convert(ResponsesRequest, partial(_library_body, instructions), "input", items, images, stored)


def _as_function(tool: Json, is_nested: bool) -> Json:
    """A custom tool takes one text. Its grammar is shown to the model, and not enforced."""
    if tool.get("type") != "custom":
        return tool
    if tool.get("name") == "apply_patch" and not is_nested:
        return _apply_patch()
    lines = [tool.get("description")]
    match tool.get("format"):
        case {"type": "grammar", "syntax": syntax, "definition": definition}:
            lines.append(f"The input must follow this {syntax} grammar:\n{definition}")
    description = "\n\n".join(str(line) for line in lines if line)
    return tool | {"type": "function", "description": description, "parameters": _CUSTOM_PARAMETERS}


@cache
def _apply_patch() -> Json:
    """Codex's tool, in the words with which the model was trained on it."""
    body = {"model": LIBRARY_MODEL, "input": "", "tools": [{"type": "custom", "name": "apply_patch"}]}
    (tool,) = ResponsesRequest(body).convert(ConversionOptions()).conversation.tools
    return {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _as_item(given: object) -> Json:
    """A part of a message that stands by itself is the user's."""
    item = as_object(given)
    return {"role": "user", "content": [item]} if str(item.get("type")).startswith("input_") else item


def _is_read(item: Json) -> bool:
    """The others are the work of another provider's own tools."""
    return (item.get("type") or "message") in _READ_ITEMS and item.get("execution") != "server"


def _library_body(instructions: str | None, items: list[Any]) -> Json:
    results, found = ToolResults("call_id", "output"), set[str]()
    adapted: list[Json] = []
    for are_calls, group in groupby(filter(_is_read, map(_as_item, items)), lambda item: item.get("type") in _CALLS):
        if are_calls:
            calls = list(map(_past_call, group))
            adapted += calls + results.expect(calls, "call_id", type="function_call_output")
            continue
        for item in group:
            if item.get("type") in _OUTPUTS:
                output = {"type": "function_call_output", "output": readable(item.get("output"), "input_text")}
                if not results.fill(output | {"call_id": item.get("call_id")}):
                    adapted.append(output)
            elif item.get("type") == "tool_search_output":
                results.fill(item | {"tools": list(_newly_found(item.get("tools"), found))})
            elif item.get("type") == "reasoning":
                adapted.append({"type": "reasoning", "content": item.get("content") or _unpacked_thinking(item)})
            else:
                content = readable(item.get("content"), "input_text", by_the_model=item.get("role") == "assistant")
                adapted.append({"type": "message", "role": item.get("role"), "content": content})
    return {"instructions": instructions, "input": adapted or None}


def _past_call(item: Json) -> Json:
    if item["type"] == "tool_search_call":
        return item | {"arguments": item.get("arguments") or {}}
    arguments = {"input": item.get("input")} if item["type"] == "custom_tool_call" else item.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return item | {"type": "function_call", "arguments": text}


def _newly_found(tools: object, found: set[str], namespace: object = None) -> Iterator[Json]:
    """The library refuses a tool that is found twice, a custom one, and strict ones among others."""
    for tool in map(as_object, as_list(tools, "tools")):
        if tool.get("type") == "namespace":
            yield tool | {"tools": list(_newly_found(tool.get("tools"), found, tool.get("name")))}
        elif (name := str(full_name(tool | {"namespace": namespace}))) not in found:
            found.add(name)
            yield _as_function(tool, namespace is not None) | ({"strict": False} if tool.get("strict") else {})


def _unpacked_thinking(item: Json) -> list[Json] | None:
    packed = item.get("encrypted_content")
    if not isinstance(packed, str) or not packed.startswith(_THINKING_V1):
        return None
    return [{"text": base64.b64decode(packed.removeprefix(_THINKING_V1), validate=True).decode()}]
