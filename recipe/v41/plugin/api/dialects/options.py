"""The options that all three APIs have, each in its own form: thinking, tools and the output's format."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from deepseek_recipe import Message

from v41.plugin.api.errors import ApiError
from v41.plugin.api.fields import log_ignored
from v41.plugin.api.protocol import ChatRequest, Json, Tool

COMMON_FIELDS = frozenset(
    {
        *("max_tokens", "stop", "system", "structured_outputs", "chat_template_kwargs"),
        *("thinking", "enable_thinking", "reasoning", "reasoning_effort", "thinking_budget", "thinking_token_budget"),
    }
)
"""Taken on all three, whichever API they come from."""

_DEFAULT_EFFORT = 75
_EFFORTS = {
    **dict.fromkeys(("minimal", "low"), 50),
    **dict.fromkeys(("medium", "high", "xhigh"), _DEFAULT_EFFORT),
    **dict.fromkeys(("max", "ultra", "persistent"), 100),  # the last two are Codex's
}
_THINKING_TYPES = {"enabled": True, "adaptive": True, "between_tools": True, "disabled": False}
_SWITCHES = ("thinking", "enable_thinking")
_TOOL_FIELDS = {"description": str, "parameters": dict, "strict": bool, "defer_loading": bool}


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns a `ValueError` into the refusal of the field `name`."""
    try:
        yield
    except ValueError as error:
        raise ApiError(f"{name} is malformed: {error}.", name.partition("[")[0]) from None


def member(holder: Json, name: str) -> Json:
    if not isinstance(value := holder.get(name) or {}, dict):
        raise ApiError(f"{name} must be an object.", name)
    return value


def new_request(body: Json, flags: Namespace, messages: list[Message], tools: Iterable[Tool]) -> ChatRequest:
    """With its thinking read. Of tools that share a name, the first counts."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        by_name.setdefault(tool.name, tool)
    if by_name and all(tool.defer_loading for tool in by_name.values()):
        raise ApiError("At least one tool must not have defer_loading, or the model can search for none.", "tools")
    request = ChatRequest(messages, list(by_name.values()), sampling=dict(body))
    request.parallel_tool_calls = body.get("parallel_tool_calls") is not False
    _read_thinking(request, body, flags)
    return request


def read_tool(declared: Json, **replaced: Any) -> Tool:
    fields: Json = {name: declared.get(name) for name in ("name", *_TOOL_FIELDS)} | replaced
    if not isinstance(fields["name"], str) or not fields["name"] or set(fields["name"]) & set('"<>\n'):
        raise ValueError("a tool needs a name, without quotes, angle brackets or line breaks")
    for name, kind in _TOOL_FIELDS.items():
        if not isinstance(fields[name], kind | None):
            raise ValueError(f"the {name} of the tool {fields['name']!r} has the wrong type")
    return Tool(**fields)


def choose_tools(request: ChatRequest, flags: Namespace, mode: object, names: list[object] | None = None) -> None:
    """The prompt lists every tool whatever the choice, so that the cache still matches; the grammar does the rest."""
    if mode not in ("auto", "none", "required") or names == []:
        raise ApiError("tool_choice must be auto, none or required, or name at least one tool.", "tool_choice")
    known = {tool.name for tool in request.tools}
    if unknown := [name for name in names or () if not isinstance(name, str) or name not in known]:
        raise ApiError(f"tool_choice names {unknown[0]!r}, which is not among the tools.", "tool_choice")
    if mode == "required" and not known:
        raise ApiError("tool_choice requires a call, but there are no tools.", "tool_choice")
    request.tool_choice, request.allowed_tools = mode, cast(list[str] | None, names)
    if mode == "none" and flags.exclude_tools_when_tool_choice_none:
        request.tools = []


def force_tool(request: ChatRequest, flags: Namespace, name: object) -> None:
    choose_tools(request, flags, "required", [name])
    request.parallel_tool_calls = False


def set_output_format(request: ChatRequest, name: str, form: Json, is_strict: bool) -> None:
    """`form` has the `type`, and the `schema` or `regex`, of the field `name`."""
    match form:
        case {"type": "text"}:
            return
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:  # the second is llama.cpp's form
            request.output_schema, constraint = schema, cast(Json, {"json": schema})
        case {"type": "json_object"}:
            request.output_schema, constraint = {"type": "json_object"}, {"json_object": True}
        case {"type": "regex", "regex": str(regex)}:
            constraint = {"regex": regex}
        case _:
            raise ApiError(f"{name} must have the type text or json_object, or json_schema with a schema.", name)
    if "structured_outputs" in request.sampling:
        raise ApiError(f"{name} cannot be combined with structured_outputs or grammar; use one of them.", name)
    request.sampling["structured_outputs"], request.strict_output = constraint, is_strict


def _read_thinking(request: ChatRequest, body: Json, flags: Namespace) -> None:
    """In the spellings of OpenAI, Anthropic, DeepSeek, OpenRouter, Alibaba and vLLM."""
    own, defaults = member(body, "chat_template_kwargs"), flags.default_chat_template_kwargs or {}
    for name in own.keys() - {*_SWITCHES, "reasoning_effort"}:
        log_ignored(f"chat_template_kwargs.{name}")
    thinking = {} if isinstance(body.get("thinking"), bool) else member(body, "thinking")
    reasoning = member(body, "reasoning")
    if "type" in thinking and str(thinking["type"]) not in _THINKING_TYPES:
        raise ApiError("thinking.type must be enabled, adaptive or disabled.", "thinking")

    budgets = body.get("thinking_token_budget"), thinking.get("budget_tokens"), reasoning.get("max_tokens")
    request.sampling["thinking_token_budget"] = _first(*budgets, body.get("thinking_budget"))
    efforts = body.get("reasoning_effort"), reasoning.get("effort"), member(body, "output_config").get("effort")
    asked = _first(*efforts, own.get("reasoning_effort"))
    effort = _effort(_first(asked, defaults.get("reasoning_effort"), _DEFAULT_EFFORT), flags)
    switches = body.get("thinking"), _THINKING_TYPES.get(thinking.get("type", "")), reasoning.get("enabled")
    is_on = _first(
        _switch(own),
        min((s for s in (*switches, body.get("enable_thinking")) if isinstance(s, bool)), default=None),
        None if asked is None and reasoning.get("max_tokens") is None else effort is not None,
        False if effort is None else _switch(defaults),
        True,
    )
    request.effort = (effort or _DEFAULT_EFFORT) if is_on else None


def _switch(options: Json) -> bool | None:
    given = [options[name] for name in _SWITCHES if options.get(name) is not None]
    return any(given) if given else None


def _effort(value: object, flags: Namespace) -> int | None:
    if isinstance(value, str):
        value = (flags.reasoning_effort_map or {}).get(value, value)
    if type(value) is int and 1 <= value <= 100:
        return value
    if value != "none" and str(value) not in _EFFORTS:
        raise ApiError(f"The effort must be none, {', '.join(_EFFORTS)}, or from 1 to 100.", "reasoning_effort")
    return _EFFORTS.get(str(value))


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
