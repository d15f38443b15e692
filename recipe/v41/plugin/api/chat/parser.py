"""The parser that vLLM's routes call for each reply: ours mends the markup, and vLLM's reads the calls from it."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

from vllm.entrypoints.generate.base.protocol import DeltaMessage, DeltaToolCall, FunctionCall
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMServerError
from vllm.parser.abstract_parser import DelegatingParser
from vllm.parser.deepseek_v4 import DSML_THINK_END
from vllm.parser.engine.registered_adapters import DeepSeekV41ParserReasoningAdapter
from vllm.tokenizers import TokenizerLike
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.tool_parsers.utils import find_tool_properties

from v41.plugin.api.chat.allowed_tools import only_allowed_tools
from v41.plugin.api.chat.arguments import ArgumentParser
from v41.plugin.api.chat.markup import Lexer
from v41.plugin.api.chat.mending import Parts, Reply, finished_calls, with_quoted_markers
from v41.plugin.api.chat.spellings import Spellings

logger = logging.getLogger(__name__)

_Request = ChatCompletionRequest | ResponsesRequest


class BrokenCallError(VLLMServerError):
    """A server error, because agents answer one by asking again, and the next sample is likely to be sound."""


class ReplyParser(DelegatingParser):
    reasoning_parser_cls = DeepSeekV41ParserReasoningAdapter
    tool_parser_cls = ArgumentParser
    spellings: ClassVar[Spellings]

    def __init__(self, tokenizer: TokenizerLike, *arguments: Any, **options: Any) -> None:
        super().__init__(tokenizer, *arguments, **options)
        self._lexer = Lexer(tokenizer)
        self._reply: Reply | None = None
        self._starts_thinking = not self.is_reasoning_end([])
        self._thinking_tokens = 0
        self._has_thought = False
        self._last_token: int | None = None
        self._names: dict[int, str] = {}  # of the calls streamed so far, by index
        self._arguments: dict[int, list[str]] = defaultdict(list)

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._starts_thinking = not self.is_reasoning_end(prompt_token_ids)  # type: ignore[arg-type]

    def adjust_request(self, request: _Request) -> _Request:
        with only_allowed_tools(request) as names_its_tools:
            if names_its_tools or (request.tools and request.extract_structured_outputs() is not None):
                # Or the grammar would leave calls free, or allow the output format alone and no call.
                least = ToolStrictLevel.FUNCTION
                self.tool_strict_level = max(self.tool_strict_level or least, least)
            return super().adjust_request(request)

    def parse(
        self,
        model_output: str,
        request: _Request,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall] | None]:
        parts = self._read(model_output, model_output_token_ids, request, finished=True)
        markup = finished_calls(parts.calls)
        calls = [
            FunctionCall(id=call.id, name=call.function.name, arguments=with_quoted_markers(call.function.arguments))
            for call in (self.extract_tool_calls(markup, request).tool_calls if markup else ())
        ]
        for call in calls:
            self._record_spelling(call.name, call.arguments, request)
        return parts.thinking or None, parts.text or None, calls or None

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: _Request,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if self._reply is None and prompt_token_ids is not None:
            self.set_prompt_token_ids(prompt_token_ids)
        parts = self._read(delta_text, delta_token_ids, request, finished)
        fields = {
            "reasoning": parts.thinking if request.include_reasoning else "",
            "content": parts.text,
            "tool_calls": self._stream_calls(parts.calls, request),
        }
        if finished and self._turn_ended:
            for index, name in self._names.items():
                self._record_spelling(name, "".join(self._arguments[index]), request)
        given: dict[str, Any] = {name: value for name, value in fields.items() if value}
        return DeltaMessage(**given) if given else None

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return self._thinking_tokens

    @property
    def _turn_ended(self) -> bool:
        """As against being cut off, which the finish reason reports."""
        return self._last_token == self.model_tokenizer.eos_token_id

    def _read(self, text: str, tokens: Sequence[int], request: _Request, finished: bool) -> Parts:
        has_tools = bool(request.tools) and request.tool_choice not in ("none", None)
        if self._reply is None:
            self._reply = Reply(self._starts_thinking, has_tools, partial(_properties, request))
        self._count(tokens)
        parts = self._reply.add(self._lexer.read(text, tokens, finished))
        if finished and (flaw := self._reply.finish(parts, self._turn_ended)):
            _report(flaw)
        if not has_tools:
            parts.calls = ""
        return parts

    def _count(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._last_token = tokens[-1]
        if self._starts_thinking and not self._has_thought:
            end = self.model_tokenizer.convert_tokens_to_ids(DSML_THINK_END)
            self._has_thought = end in tokens
            self._thinking_tokens += tokens.index(end) if self._has_thought else len(tokens)

    def _stream_calls(self, markup: str, request: _Request) -> list[DeltaToolCall]:
        delta = self.extract_tool_calls_streaming("", markup, markup, [], [], [], request) if markup else None
        calls = [] if delta is None else delta.tool_calls
        for call in calls:
            assert call.function is not None
            self._names.setdefault(call.index, call.function.name or "")
            if call.function.arguments:
                call.function.arguments = with_quoted_markers(call.function.arguments)
                self._arguments[call.index].append(call.function.arguments)
        return calls

    def _record_spelling(self, tool: str, arguments: str, request: _Request) -> None:
        try:
            parsed = json.loads(arguments)
            json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            _report("its arguments are not valid JSON")
        self.spellings.of_arguments(tool, parsed, _properties(request, tool))


def _properties(request: _Request, tool: str) -> dict[str, Any]:
    properties = find_tool_properties(request.tools, tool)  # type: ignore[arg-type]
    return properties if isinstance(properties, dict) else {}


def _report(flaw: str) -> NoReturn:
    message = f"The model wrote a tool call that cannot be passed on: {flaw}. Asking again may help."
    logger.warning("%s", message)
    raise BrokenCallError(message)
