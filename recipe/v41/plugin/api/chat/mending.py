"""Sorts a reply into thinking, text and calls, and rewrites the calls in the exact form that vLLM's parser reads.

vLLM's parser alone passes a misspelled tag on as text, misses a call that has no wrapper inside thinking, and drops a
parameter that is not closed.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from vllm.parser.deepseek_v41 import DSML_INVOKE_END, DSML_INVOKE_PREFIX, DSML_PARAM_CLOSE, DSML_PARAM_START
from vllm.tokenizers.deepseek_v41_encoding import dsml_token

from v41.plugin.api.chat.arguments import is_only_text
from v41.plugin.api.chat.markup import Kind, Piece

_BEFORE_CALLS = "\n\n"  # the encoder adds it, so text that kept it would come back with two

_ENVELOPES = ("arguments", "input")  # names under which the model sometimes gives all arguments, as one JSON object

_QUOTED_MARKER = "\ufdd0"  # a noncharacter, which hides a marker within a value from vLLM's parser

Properties = Callable[[str], dict[str, Any]]
"""The schemas of a tool's parameters, by name."""


@dataclass
class Parts:
    thinking: str = ""
    text: str = ""
    calls: str = ""


def with_quoted_markers(arguments: str) -> str:
    """For what vLLM's parser has read from `Parts.calls`."""
    return arguments.replace(_QUOTED_MARKER, dsml_token)


def finished_calls(markup: str) -> str:
    """Without one that was cut off. vLLM's parser would pass it on as a whole call that has fewer arguments."""
    finished, end, _ = markup.rpartition(DSML_INVOKE_END)
    return finished + end


class Calls:
    """Writes well-formed markup for the tags that it is given, and supplies those that are missing."""

    def __init__(self, properties_of: Properties) -> None:
        self.count = 0
        self.attempted = False
        self.flaw: str | None = None
        self.in_value = False
        self._properties_of = properties_of
        self._markup: list[str] = []
        self._tool: str | None = None
        self._parameters: set[str] = set()
        self._between = ""  # what a call has outside its parameters
        self._value: list[str] = []  # `_markup` itself, for a value that can stream
        self._held_tag: str | None = None  # of a value that goes out whole
        self._is_envelope = False
        self._needs_marker_token = False  # to end the value

    @property
    def is_open(self) -> bool:
        return self.in_value or self._tool is not None

    def take(self) -> str:
        markup = "".join(self._markup)
        self._markup.clear()
        return markup

    def add(self, piece: Piece) -> None:
        if self.in_value:
            if not self._ends_the_value(piece):
                self._value.append(piece.text.replace(dsml_token, _QUOTED_MARKER))
                return
            self._end_value()
        if piece.kind is Kind.TEXT:
            self._between += piece.text
        elif piece.kind is Kind.PARAMETER and not piece.closes:
            self.attempted = True
            self._begin_value(piece)
        elif piece.kind in (Kind.INVOKE, Kind.WRAPPER):
            self._end_call()
            self.attempted |= not piece.closes
            if piece.kind is Kind.INVOKE and not piece.closes:
                self._begin_call(piece.attribute("name"))

    def finish(self) -> None:
        """The model has ended its turn."""
        if self.in_value:
            self.flaw = "it ends inside an argument"  # half a file must not be written as if it were whole
        else:
            self._end_call()

    def _begin_call(self, tool: str | None) -> None:
        if tool is None:
            self.flaw = "it names no tool"
            return
        self.count += 1
        self._tool, self._parameters, self._between = tool.strip(), set(), ""
        self._markup.append(f'{DSML_INVOKE_PREFIX}{self._tool}">\n')

    def _end_call(self) -> None:
        if self._tool is None:
            return
        if self._between.strip() and not self._parameters:
            if not self._add_json_arguments(self._between):
                self.flaw = "its arguments are neither parameters nor a JSON object"
        elif "name=" in self._between:
            self.flaw = "the tag of an argument is broken"
        self._markup.append(DSML_INVOKE_END)
        self._tool = None

    def _add_json_arguments(self, text: str) -> bool:
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError):
            return False
        if not isinstance(arguments, dict):
            return False
        for name in [name for name in arguments if name not in self._parameters]:
            self._parameters.add(name)
            self._markup += (_parameter_tag(name, is_text=False), json.dumps(arguments[name]), DSML_PARAM_CLOSE)
        return True

    def _begin_value(self, tag: Piece) -> None:
        name, string = tag.attribute("name"), tag.attribute("string")
        self.in_value, self._value, self._held_tag, self._is_envelope = True, [], None, False
        self._needs_marker_token = tag.has_marker_token
        if self._tool is None or name is None:
            self.flaw = "an argument belongs to no tool" if self._tool is None else "an argument has no name"
        elif name not in self._parameters:  # the first may have been sent already, so it stands
            self._parameters.add(name)
            properties = self._properties_of(self._tool)
            self._is_envelope = name in _ENVELOPES and bool(properties) and name not in properties
            is_text = is_only_text(properties.get(name)) if string is None else string.lower() == "true"
            if is_text and not self._is_envelope:
                self._value = self._markup
                self._markup.append(_parameter_tag(name, is_text))
            else:
                self._held_tag = _parameter_tag(name, is_text)

    def _ends_the_value(self, piece: Piece) -> bool:
        """A prompt has a file's markup in ordinary tokens, and so has a value that copies it."""
        if piece.kind in (Kind.TEXT, Kind.THINK) or (self._needs_marker_token and not piece.has_marker_token):
            return False
        return piece.closes or (piece.kind in (Kind.INVOKE, Kind.PARAMETER) and piece.attribute("name") is not None)

    def _end_value(self) -> None:
        self.in_value = False
        if self._value is self._markup:
            self._markup.append(DSML_PARAM_CLOSE)
        elif self._held_tag and not (self._is_envelope and self._add_json_arguments("".join(self._value))):
            self._markup += (self._held_tag, *self._value, DSML_PARAM_CLOSE)


def _parameter_tag(name: str, is_text: bool) -> str:
    return f'{DSML_PARAM_START} name="{name}" string="{json.dumps(is_text)}">'


class _Prose:
    """Holds trailing white space back until it is clear what follows it."""

    def __init__(self) -> None:
        self.has_words = False
        self._space = ""

    def add(self, text: str) -> str:
        words = text.rstrip()
        if not words:
            self._space += text
            return ""
        ready, self._space, self.has_words = self._space + words, text[len(words) :], True
        return ready

    def flush(self) -> str:
        space, self._space = self._space, ""
        return space


class Reply:
    def __init__(self, thinking: bool, has_tools: bool, properties_of: Properties) -> None:
        self._is_thinking = thinking
        self._has_tools = has_tools
        self._thinking, self._text = _Prose(), _Prose()
        self._calls = Calls(properties_of)
        # A call inside thinking may be a mere draft. It counts only if the answer makes none.
        self._thought_calls = Calls(properties_of)

    def add(self, pieces: Iterable[Piece]) -> Parts:
        parts = Parts()
        for piece in pieces:
            calls = self._thought_calls if self._is_thinking else self._calls
            if piece.kind is Kind.THINK and not calls.in_value:
                self._switch(piece, parts)
            elif piece.kind is Kind.TEXT and not calls.is_open:
                self._add_prose(piece.text, parts)
            else:
                calls.add(piece)
                if self._calls.attempted and self._has_tools:
                    space = self._text.flush().removesuffix(_BEFORE_CALLS)
                    parts.text += space if self._text.has_words else ""
        parts.calls = self._calls.take()
        return parts

    def finish(self, parts: Parts, turn_ended: bool) -> str | None:
        """Add what was held back. If the model ended its turn with a call that cannot be passed on, say why."""
        calls = self._calls
        if not calls.attempted and (turn_ended or not self._is_thinking):
            calls = self._thought_calls
        if turn_ended:
            calls.finish()
        parts.calls += calls.take()
        if self._is_thinking and self._thinking.has_words and not calls.attempted:
            parts.thinking += self._thinking.flush()
        space = self._text.flush()
        parts.text += space if self._text.has_words or not calls.attempted else ""
        return self._flaw(calls) if turn_ended and calls.attempted else None

    def _switch(self, tag: Piece, parts: Parts) -> None:
        if self._is_thinking and tag.closes:
            self._is_thinking = False
            self._thought_calls.finish()
            space = self._thinking.flush()
            parts.thinking += space if self._thinking.has_words else ""
        elif not (tag.closes or self._text.has_words or self._calls.attempted):
            self._is_thinking = True

    def _add_prose(self, text: str, parts: Parts) -> None:
        if self._is_thinking:
            parts.thinking += self._thinking.add(text)
        elif not (self._calls.attempted and self._has_tools):  # calls end a turn
            parts.text += self._text.add(text)

    def _flaw(self, calls: Calls) -> str | None:
        if not self._has_tools:
            return None if self._text.has_words else "this request allows no tool"
        if calls is self._thought_calls and not calls.count and self._text.has_words:
            return None  # it only thought about the markup
        return calls.flaw or (None if calls.count else "it names no tool")
