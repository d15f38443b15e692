"""Requests shaped like those of Claude Code 2.1, Codex 0.177 and opencode 1.19. All the wording is ours.

Each function gives the request that follows a number of `STEPS`, with what that client changes as it replays them.
"""

import json
import uuid

from tests.plugin.agents.apis import TEXT
from tests.plugin.server.harness import MODEL

TASK = "Change the greeting."
STEPS = [  # thinking, text, tool, arguments, result
    ("Read it first.\n", "Let me look. ", "read", {"path": "greeting.txt"}, "1\tHello\n"),
    ("Now the edit.", "", "edit", {"path": "greeting.txt", "old": "Hello", "new": "Hi", "fuzz": 1.0}, "Edited."),
]
_EDIT = {
    "new": TEXT,
    "old": TEXT,
    "path": TEXT,
    "fuzz": {"type": "number"},
    "all": {"type": "boolean", "default": False},
}
_SCHEMAS = {"read": {"type": "object", "properties": {"path": TEXT}}, "edit": {"type": "object", "properties": _EDIT}}
_MARK = {"cache_control": {"type": "ephemeral"}}


def through_javascript(arguments):
    return {name: int(value) if isinstance(value, float) else value for name, value in arguments.items()}


def claude_code(steps):
    def text(words):
        return {"type": "text", "text": words}

    messages = [
        {"role": "user", "content": [text("<system-reminder>\nA standing rule.\n</system-reminder>"), text(TASK)]},
        {"role": "system", "content": "The folder is /project."},
    ]
    for index, (thinking, said, tool, arguments, result) in enumerate(STEPS[:steps]):
        replayed = {**({"all": False} if tool == "edit" else {}), **dict(sorted(through_javascript(arguments).items()))}
        blocks = [
            {"type": "thinking", "thinking": thinking, "signature": "0123abcd"},
            *([text(said)] if said else []),
            {"type": "tool_use", "id": f"call-{index}", "name": tool, "input": replayed},
        ]
        messages += [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [{"tool_use_id": f"call-{index}", "type": "tool_result", "content": result}]},
            {"role": "system", "content": f"Step {index} is over."},
        ]
    messages[-1]["content"] = [text(messages[-1]["content"]) | _MARK]  # the mark moves to the newest message
    billing = f"x-anthropic-billing-header: cc_version=2.1; cch={uuid.uuid4().hex[:5]};"
    tools = [{"name": name, "description": f"To {name}.", "input_schema": _SCHEMAS[name]} for name in _SCHEMAS]
    later = {"name": "later", "description": "Loaded on demand.", "input_schema": {}, "defer_loading": True}
    return "/v1/messages?beta=true", {
        "model": MODEL,
        "messages": messages,
        "system": [text(billing), text("You are an agent.") | _MARK, text("\nWork with care.") | _MARK],
        "tools": [*tools, later],
        "metadata": {"user_id": json.dumps({"session_id": "a-session"})},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }


def codex(steps):
    def message(role, *texts):
        kind = "output_text" if role == "assistant" else "input_text"
        content = [{"type": kind, "text": words} for words in texts]
        return {"type": "message", "id": f"msg_{uuid.uuid4()}", "role": role, "content": content}

    items = [
        message("developer", "You are an agent."),
        message("developer", "These are your skills.", "These are your permissions."),
        message("user", "The folder is /project."),
        message("user", TASK),
    ]
    for index, (thinking, said, tool, arguments, result) in enumerate(STEPS[:steps]):
        thought = [{"type": "reasoning_text", "text": thinking}]
        call = {"name": tool, "arguments": json.dumps(arguments), "call_id": f"call-{index}"}
        items += [
            {"type": "reasoning", "id": f"rs_{index}", "summary": [], "content": thought, "encrypted_content": None},
            *([message("assistant", said)] if said else []),
            {"type": "function_call", "status": "completed", "id": f"fc_{index}", **call},
            {"type": "function_call_output", "id": f"fco_{index}", "call_id": f"call-{index}", "output": result},
            message("developer", f"Step {index} is over."),
        ]
    tools = [
        {"type": "function", "name": name, "description": f"To {name}.", "strict": False, "parameters": _SCHEMAS[name]}
        for name in _SCHEMAS
    ]
    return "/v1/responses", {
        "model": MODEL,
        "stream": True,
        "input": items,
        "tools": [*tools, {"type": "namespace", "name": "others", "description": "More.", "tools": tools[:1]}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-session",
        "client_metadata": {"turn_id": str(uuid.uuid4())},
    }


def opencode(steps):
    messages = [{"role": "system", "content": "You are an agent."}, {"role": "user", "content": TASK}]
    for index, (thinking, said, tool, arguments, result) in enumerate(STEPS[:steps]):
        function = {"name": tool, "arguments": json.dumps(through_javascript(arguments), separators=(",", ":"))}
        call = {"id": f"call-{index}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": said, "tool_calls": [call], "reasoning_content": thinking},
            {"role": "tool", "tool_call_id": f"call-{index}", "content": result},
        ]
    functions = [{"name": name, "description": f"To {name}.", "parameters": _SCHEMAS[name]} for name in _SCHEMAS]
    return "/v1/chat/completions", {
        "model": MODEL,
        "max_tokens": 32000,
        "messages": messages,
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": "auto",
        "stream": True,
        "stream_options": {"include_usage": True},
    }
