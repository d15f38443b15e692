"""OpenAI's Responses API, as the Open Responses specification has it."""

import time
import uuid
from argparse import Namespace
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import orjson
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from v41.plugin.api.dialects.dialect import END_OF_STREAM, ChatDialect, event_of, new_call_id, to_json
from v41.plugin.api.dialects.history import as_list, as_object, joined
from v41.plugin.api.dialects.options import (
    COMMON_FIELDS,
    choose_tools,
    force_tool,
    member,
    new_request,
    reading,
    set_output_format,
)
from v41.plugin.api.dialects.response_store import ResponseStore
from v41.plugin.api.dialects.responses_input import Toolbox, full_name, pack_thinking, read_items
from v41.plugin.api.errors import ApiError, PromptTooLongError
from v41.plugin.api.protocol import (
    Arguments,
    CallEnd,
    CallStart,
    ChatRequest,
    Delta,
    Event,
    Json,
    Progress,
    Text,
    Thinking,
)

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
_STREAMED = {  # by the type of an item: the stem of its text's events, and the name of that text
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_SPECIFIED_EFFORTS = ("none", "low", "medium", "high", "xhigh")
_REPEATED_AS_GIVEN = ("previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key", "user")
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Responses(ChatDialect):
    fields = COMMON_FIELDS | {*ResponsesRequest.model_fields}
    id_prefix = "resp_"
    stores_replies = True

    def __init__(self, store: ResponseStore, flags: Namespace, headers: Mapping[str, str]) -> None:
        super().__init__(flags, headers)
        self._store = store
        # The specification and OpenAI name the events of thinking differently, and only the former ends with [DONE].
        self._is_open_responses = "openresponses-version" in headers
        self._events = 0
        self._response: Json = {}
        self._output: list[Json] = []  # the finished items
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open item's text
        self._logprobs: list[Json] = []  # of the open message
        self._sent_logprobs = 0

    def take_fields(self, given: Json) -> Json:
        body = super().take_fields(given)
        self._response = self._new_response(body)  # now, as even a refusal may need it
        return body

    def read(self, body: Json) -> ChatRequest:
        if "prompt" in body:
            raise ApiError("prompt is not supported: v41 keeps no templates; use instructions and input.", "prompt")
        given = body.get("input", [])
        if not isinstance(given, str | list):
            raise ApiError("input must be a string or a list.", "input")
        items: list[Any] = [{"role": "user", "content": given}] if isinstance(given, str) else given
        items = list(map(self._store.resolve, items))
        stored = self._store.history(body["previous_response_id"]) if "previous_response_id" in body else []
        self._input = stored + items
        toolbox = Toolbox(body.get("tools"), self._input)
        self._calls = toolbox.calls
        request = new_request(
            body, self.flags, read_items(self._response["instructions"], stored, items, self.images), toolbox.tools
        )
        self._read_tool_choice(request, body.get("tool_choice", "auto"))
        if form := member(member(body, "text"), "format"):
            set_output_format(request, "text.format", form, is_strict=bool(form.get("strict")))
        if body.get("truncation") == "auto":
            request.sampling["truncate_prompt_tokens"] = -1
        with reading("include"):
            includes = as_list(body.get("include"), "it")
        request.sampling["logprobs"] = bool(body.get("top_logprobs")) or "message.output_text.logprobs" in includes
        return request

    def refuses_in_a_stream(self, error: ApiError) -> bool:
        return self.streams and isinstance(error, PromptTooLongError)  # Codex compacts on the event, and not on a 400

    def stream_error(self, error: ApiError) -> bytes:
        code = error.code or ("invalid_prompt" if error.status == HTTPStatus.BAD_REQUEST else "server_error")
        frames = b"" if self._events else self._event("created", response=self._response)
        failed = {"status": "failed", "error": {"code": code, "message": error.message}, "output": self._output}
        return frames + self._last_event("failed", self._response | failed)

    def begin(self, progress: Progress) -> bytes:
        super().begin(progress)
        self._response |= {name: progress.sampling[name] for name in _SAMPLING_DEFAULTS}
        self._response |= {"id": progress.request_id}
        return self._event("created", response=self._response) + self._event("in_progress", response=self._response)

    def add(self, delta: Delta) -> bytes:
        self._logprobs += (delta.logprobs or [])[delta.thinking_tokens :]
        frames = b"".join(map(self._add_event, delta.events))
        if delta.finish_reason in ("stop", "tool_calls"):
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        elif delta.finish_reason is not None:
            reason = "max_output_tokens" if delta.finish_reason == "length" else delta.finish_reason
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        if delta.finish_reason is not None and self._open is not None and (self.streams or "call_id" not in self._open):
            frames += self._close(self._response["status"])  # a whole reply leaves out a call that is cut off
        return frames

    def end(self) -> bytes:
        progress, prompt_tokens = self.progress, len(self.progress.prompt_ids)
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": progress.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": progress.thinking_tokens},
            "total_tokens": prompt_tokens + progress.reply_tokens,
        }
        response: Json = self._response | {"output": self._output, "usage": usage}
        response |= {"metrics": progress.metrics} if progress.metrics else {}
        if response["store"]:
            self._store.add(response, self._input)
        return self._last_event(response["status"], response) if self.streams else to_json(response)

    def heartbeat(self) -> bytes:
        brief: Json = {"instructions": None, "tools": [], "status": "in_progress"}  # without the request's long parts
        return self._event("in_progress", response=self._response | brief)

    def _read_tool_choice(self, request: ChatRequest, choice: Any) -> None:
        match choice:
            case {"type": "allowed_tools"}:
                with reading("tool_choice"):
                    tools = list(map(as_object, as_list(choice.get("tools"), "tools")))
                names = [full_name(tool) for tool in tools if tool.get("type") in ("function", "custom")]
                choose_tools(request, self.flags, choice.get("mode", "auto"), names)
                self._response["tool_choice"] = {"mode": "auto"} | choice
            case {"type": "function" | "custom"}:
                force_tool(request, self.flags, full_name(choice))
            case {"type": str()}:  # a hosted tool, which is left out
                self._response["tool_choice"] = "auto"
            case _:
                choose_tools(request, self.flags, choice)

    def _new_response(self, body: Json) -> Json:
        """It repeats the request's settings, with all the members that the specification requires."""
        text, reasoning = member(body, "text"), member(body, "reasoning")
        form = member(text, "format") or {"type": "text"}
        if form.get("type") == "json_schema":  # the specification allows only null for the schema
            form = {"name": "", "description": None} | form | {"schema": None, "strict": bool(form.get("strict"))}
        effort = reasoning.get("effort") if reasoning.get("effort") in _SPECIFIED_EFFORTS else None
        unset = dict.fromkeys(("description", "parameters", "strict"))
        with reading("tools"):
            tools = [as_object(tool, "a tool") for tool in as_list(body.get("tools"), "it")]
        with reading("instructions"):
            instructions = joined(body["system"]) if "system" in body else None
        return {
            "id": f"{self.id_prefix}{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
            "output": [],
            "instructions": instructions,
            "tools": [unset | tool if tool.get("type") == "function" else tool for tool in tools],
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "text": {"format": form} | ({"verbosity": text["verbosity"]} if text.get("verbosity") else {}),
            "reasoning": {"effort": effort, "summary": reasoning.get("summary")},
            "truncation": "auto" if body.get("truncation") == "auto" else "disabled",
            "max_output_tokens": body.get("max_tokens"),
            "top_logprobs": body.get("top_logprobs", 0),
            "store": body.get("store") is not False,
            "background": False,
            "service_tier": "default",
            "metadata": body.get("metadata", {}),
            **_SAMPLING_DEFAULTS,
            **{name: body.get(name) for name in _REPEATED_AS_GIVEN},
        }

    def _add_event(self, event: Event) -> bytes:
        kind = self._open and self._open["type"]
        match event:
            case Thinking(text):
                frames = (
                    b"" if kind == "reasoning" else self._begin({"type": "reasoning", "summary": [], "content": []})
                )
                return frames + self._add_text(text)
            case Text(text):
                frames = (
                    b"" if kind == "message" else self._begin({"type": "message", "role": "assistant", "content": []})
                )
                return frames + self._add_text(text)
            case CallStart(name):
                call = self._calls.get(name, {"type": "function_call", "name": name})
                empty: Json = {_STREAMED[call["type"]][1]: ""} if call["type"] in _STREAMED else {"arguments": {}}
                return self._close() + self._begin(call | empty | {"call_id": new_call_id(len(self._output))})
            case Arguments(piece, text):
                return self._add_text(text if kind == "custom_tool_call" else piece)
            case CallEnd(_, arguments):
                return self._end_call(arguments) + self._close()

    def _end_call(self, arguments: str) -> bytes:
        assert self._open is not None
        if self._open["type"] == "tool_search_call":
            self._open["arguments"] = orjson.Fragment(arguments)
        elif self._open["type"] == "custom_tool_call" and not any(self._pieces):  # its input was not written as text
            value = orjson.loads(arguments).get("input", arguments)
            return self._add_text(value if isinstance(value, str) else to_json(value).decode())
        return b""

    def _begin(self, item: Json) -> bytes:
        frames = self._close()
        item_id = f"{_ID_PREFIXES[item['type']]}_{uuid.uuid4().hex}"
        self._open, self._pieces = item | {"id": item_id, "status": "in_progress"}, []
        frames += self._event("output_item.added", output_index=len(self._output), item=self._open)
        return frames + (self._item_event("content_part.added", part=self._part("", [])) if "content" in item else b"")

    def _add_text(self, text: str) -> bytes:
        assert self._open is not None
        self._pieces.append(text)
        if not text or self._open["type"] not in _STREAMED:
            return b""
        if self._open["type"] != "message":
            return self._item_event(f"{self._stem()}.delta", delta=text)
        logprobs, self._sent_logprobs = self._logprobs[self._sent_logprobs :], len(self._logprobs)
        return self._item_event(f"{self._stem()}.delta", delta=text, logprobs=logprobs)

    def _close(self, status: str = "completed") -> bytes:
        item, frames, text = self._open, b"", "".join(self._pieces)
        if item is None:
            return frames
        logprobs = self._logprobs[: self._sent_logprobs]
        if item["type"] in _STREAMED:
            done: Json = {_STREAMED[item["type"]][1]: text}
            extra = {"logprobs": logprobs} if item["type"] == "message" else {}
            frames = self._item_event(f"{self._stem()}.done", **done, **extra)
            item |= {"content": [self._part(text, logprobs)]} if "content" in item else done
        if "content" in item:
            frames += self._item_event("content_part.done", part=item["content"][0])
        item |= {"status": status} | ({"encrypted_content": pack_thinking(text)} if item["type"] == "reasoning" else {})
        frames += self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._open = None
        return frames

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        assert self._open is not None
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _stem(self) -> str:
        assert self._open is not None
        kind = self._open["type"]
        return "reasoning" if kind == "reasoning" and self._is_open_responses else _STREAMED[kind][0]

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        assert self._open is not None
        place = {"item_id": self._open["id"], "output_index": len(self._output)}
        return self._event(kind, **place, **({"content_index": 0} if "content" in self._open else {}), **fields)

    def _last_event(self, kind: str, response: Json) -> bytes:
        return self._event(kind, response=response) + (END_OF_STREAM if self._is_open_responses else b"")

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._events += 1
        return event_of({"type": f"response.{kind}", "sequence_number": self._events - 1, **fields})
