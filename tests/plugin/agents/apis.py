"""The three APIs through their official clients, each keeping its conversation the way that client's users do."""

import json
from dataclasses import dataclass, field

from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.plugin.server.harness import MODEL


def schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = {"read": schema(path=TEXT), "write": schema(path=TEXT, text=TEXT, mode=NUMBER)}


@dataclass
class Answer:
    thinking: str
    text: str
    calls: list  # of (name, arguments)
    is_cut: bool = False
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)


class Api:
    def __init__(self, server, claude, stream):
        self.openai, self.claude, self.stream = server.openai, claude, stream
        self.history = []
        self.pieces = []  # of the last streamed reply's arguments
        self.call_ids = []

    def user(self, text):
        self.history.append({"role": "user", "content": text})
        return self

    def note(self, text):
        self.history.append({"role": "system", "content": text})


class Chat(Api):
    TOOLS = tuple({"type": "function", "function": {"name": name, "parameters": TOOLS[name]}} for name in TOOLS)

    def ask(self, tools=True, choice=None, output=None, limit=None, **options):
        request = {"model": MODEL, "messages": self.history, "max_completion_tokens": limit, **options}
        request |= {"tools": self.TOOLS} if tools else {}
        if choice:
            request["tool_choice"] = {"type": "function", "function": {"name": choice}} if choice in TOOLS else choice
        if output:
            request["response_format"] = {"type": "json_schema", "json_schema": {"name": "output", "schema": output}}
        if self.stream:
            state, self.pieces = ChatCompletionStreamState(), []
            for chunk in self.openai.chat.completions.create(**request, stream=True, stream_options=_WITH_USAGE):
                self.pieces += [e.arguments_delta for e in state.handle_chunk(chunk) if hasattr(e, "arguments_delta")]
            completion = state.current_completion_snapshot
        else:
            completion = self.openai.chat.completions.create(**request)
        message, is_cut = completion.choices[0].message, completion.choices[0].finish_reason == "length"
        made = [] if is_cut else message.tool_calls or []
        self.call_ids = [call.id for call in made]
        self.history.append(message.model_dump(exclude_none=True, warnings=False))
        usage = completion.usage
        return Answer(
            getattr(message, "reasoning", None) or "",
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in made],
            *(is_cut, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens),
        )

    def results(self, *texts):
        for call_id, text in zip(self.call_ids, texts, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})


class Messages(Api):
    TOOLS = tuple({"name": name, "input_schema": TOOLS[name]} for name in TOOLS)

    def ask(self, tools=True, choice=None, output=None, limit=None, **options):
        request = {"model": MODEL, "messages": self.history, "max_tokens": limit or 8000, **options}
        request |= {"tools": self.TOOLS} if tools else {}
        if choice:
            kind = {"required": "any"}.get(choice, choice)
            request["tool_choice"] = {"type": "tool", "name": choice} if choice in TOOLS else {"type": kind}
        if output:
            request["output_config"] = {"format": {"type": "json_schema", "schema": output}}
        if self.stream:
            with self.claude.messages.stream(**request) as stream:
                self.pieces = [event.partial_json for event in stream if event.type == "input_json"]
                message = stream.get_final_message()
        else:
            message = self.claude.messages.create(**request)
        blocks = {kind: [b for b in message.content if b.type == kind] for kind in ("thinking", "text", "tool_use")}
        assert all(block.signature for block in blocks["thinking"])
        is_cut = message.stop_reason == "max_tokens"
        made = [] if is_cut else blocks["tool_use"]
        assert (message.stop_reason == "tool_use") == bool(made)
        self.call_ids = [call.id for call in made]
        self.history.append({"role": "assistant", "content": message.content})
        usage, cached = message.usage, message.usage.cache_read_input_tokens or 0
        return Answer(
            "".join(block.thinking for block in blocks["thinking"]),
            "".join(block.text for block in blocks["text"]),
            [(call.name, call.input) for call in made],
            *(is_cut, usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0), cached),
        )

    def results(self, *texts):
        pairs = zip(self.call_ids, texts, strict=True)
        self.user([{"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id, text in pairs])


class Responses(Api):
    TOOLS = tuple({"type": "function", "name": name, "parameters": TOOLS[name], "strict": False} for name in TOOLS)

    def ask(self, tools=True, choice=None, output=None, limit=None, **options):
        request = {"model": MODEL, "input": self.history, "max_output_tokens": limit, **options}
        request |= {"tools": self.TOOLS if tools is True else tools} if tools else {}
        if choice:
            request["tool_choice"] = {"type": "function", "name": choice} if choice in TOOLS else choice
        if output:
            request["text"] = {"format": {"type": "json_schema", "name": "output", "schema": output}}
        if self.stream:
            with self.openai.responses.stream(**request) as stream:
                self.events = list(stream)
            assert [event.sequence_number for event in self.events] == list(range(len(self.events)))
            self.pieces = [
                event.delta for event in self.events if event.type.endswith(("arguments.delta", "input.delta"))
            ]
            response = self.events[-1].response
            if response.status == "failed":
                raise FailedResponse(response.error.code, response.error.message)
        else:
            response = self.openai.responses.create(**request)
        self.output, is_cut = response.output, response.status == "incomplete"
        made = [] if is_cut else [item for item in response.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in made]
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in response.output]
        return Answer(
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in made],
            *(is_cut, response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens),
        )

    def results(self, *texts):
        for call_id, text in zip(self.call_ids, texts, strict=True):
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})

    def note(self, text):
        self.history.append({"role": "developer", "content": text})


class FailedResponse(Exception):
    """A `response.failed` event, which the client leaves to its user."""


_WITH_USAGE = {"include_usage": True}
