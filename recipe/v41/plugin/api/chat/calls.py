"""Reads tool calls from their markup, and mends what the model has left out, misspelled or wrapped."""

import json
from collections.abc import Callable
from typing import Any

from v41.plugin.api.chat.arguments import Parameters, parse_or_keep
from v41.plugin.api.chat.markup import Kind, Piece
from v41.plugin.api.protocol import Arguments, CallEnd, CallStart, Event

_ENVELOPES = ("arguments", "input", "parameters")  # names under which the model sometimes gives all arguments

ParametersOf = Callable[[str], Parameters]
FlawOf = Callable[[str, str], str | None]
"""What is wrong with a finished call, given its tool and its JSON."""


class Calls:
    """Turns the tags that it is given into events, and supplies the tags that are missing."""

    def __init__(self, parameters_of: ParametersOf, flaw_of: FlawOf) -> None:
        self.count = 0
        self.attempted = False
        self.flaw: str | None = None  # from the first one on, no event goes out, so no client runs a broken call
        self.in_value = False
        self._parameters_of = parameters_of
        self._flaw_of = flaw_of
        self._events: list[Event] = []
        self._tool: str | None = None
        self._parameters = Parameters(None)
        self._json: list[str] = []  # of the open call
        self._names: set[str] = set()  # of its arguments so far
        self._between = ""  # what a call has outside its parameters
        self._held: tuple[str, bool] | None = None  # a value that goes out whole: its name, and whether it is text
        self._value: list[str] = []  # of that one
        self._streams_value = False
        self._needs_marker_token = False  # to end the value

    @property
    def is_open(self) -> bool:
        return self.in_value or self._tool is not None

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def add(self, piece: Piece) -> None:
        if self.in_value:
            if not self._ends_the_value(piece):
                return self._add_to_value(piece.text)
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
            self._fail("it ends inside an argument")  # half a file must not be written as if it were whole
        else:
            self._end_call()

    def _begin_call(self, tool: str | None) -> None:
        if tool is None:
            return self._fail("it names no tool")
        self.count += 1
        self._tool, self._json, self._names, self._between = tool.strip(), [], set(), ""
        self._parameters = self._parameters_of(self._tool)
        self._emit(CallStart(self._tool))

    def _end_call(self) -> None:
        if self._tool is None:
            return
        if self._between.strip() and not self._names:
            if isinstance(arguments := parse_or_keep(self._between), dict):
                for name, value in arguments.items():
                    self._add_argument(name, value)
            else:
                self._fail("its arguments are neither parameters nor a JSON object")
        elif "name=" in self._between:
            self._fail("the tag of an argument is broken")
        end = "}" if self._names else "{}"
        whole = "".join(self._json) + end
        if self.flaw is None:
            self.flaw = self._flaw_of(self._tool, whole)
        self._emit(Arguments(end))
        self._emit(CallEnd(self._tool, whole))
        self._tool = None

    def _begin_value(self, tag: Piece) -> None:
        name, string = tag.attribute("name"), tag.attribute("string")
        self.in_value, self._value, self._held, self._streams_value = True, [], None, False
        self._needs_marker_token = tag.has_marker_token
        if self._tool is None or name is None:
            self._fail("an argument belongs to no tool" if self._tool is None else "an argument has no name")
        elif name not in self._names:  # the first may have been sent already, so it stands
            is_text = self._parameters.is_only_text(name) if string is None else string.lower() == "true"
            if is_text and self._parameters.may_be_text(name) and not self._is_envelope(name):
                self._streams_value = True
                self._write_member(name, '"')
            else:
                self._held = name, is_text

    def _ends_the_value(self, piece: Piece) -> bool:
        """A prompt has a file's markup in ordinary tokens, and so has a value that copies it."""
        if piece.kind in (Kind.TEXT, Kind.THINK) or (self._needs_marker_token and not piece.has_marker_token):
            return False
        return piece.closes or (piece.kind in (Kind.INVOKE, Kind.PARAMETER) and piece.attribute("name") is not None)

    def _add_to_value(self, text: str) -> None:
        if self._streams_value:
            self._write(json.dumps(text, ensure_ascii=False)[1:-1], text)
        else:
            self._value.append(text)

    def _end_value(self) -> None:
        self.in_value = False
        if self._streams_value:
            self._write('"')
        elif self._held is not None:
            (name, is_text), text = self._held, "".join(self._value)
            value = text if is_text else parse_or_keep(text)
            is_mistyped = self._parameters.is_text_or_null(name) and not isinstance(value, str | None)
            self._add_argument(name, text if is_mistyped else value)

    def _is_envelope(self, name: str) -> bool:
        properties = self._parameters.properties
        return name in _ENVELOPES and bool(properties) and name not in properties

    def _add_argument(self, name: str, value: Any) -> None:
        try:
            for member in self._unwrapped(name, value):
                if member[0] not in self._names:
                    text = json.dumps(self._parameters.convert(*member), ensure_ascii=False, allow_nan=False)
                    (member[0] + text).encode()  # JSON's escapes can spell half of a surrogate pair
                    self._write_member(member[0], text)
        except (ValueError, RecursionError):
            self._fail("its arguments are not valid JSON")

    def _unwrapped(self, name: str, value: Any) -> list[tuple[str, Any]]:
        if not self._is_envelope(name):
            return [(name, value)]
        inner = parse_or_keep(value) if isinstance(value, str) else value
        if isinstance(inner, dict):
            return [member for each in inner.items() for member in self._unwrapped(*each)]
        sole = self._parameters.sole_parameter
        return [(name if sole is None or sole in self._names else sole, value)]

    def _write_member(self, name: str, value_start: str) -> None:
        self._write(f"{', ' if self._names else '{'}{json.dumps(name, ensure_ascii=False)}: {value_start}")
        self._names.add(name)

    def _write(self, piece: str, text: str = "") -> None:
        self._json.append(piece)
        self._emit(Arguments(piece, text))

    def _emit(self, event: Event) -> None:
        if self.flaw is None:
            self._events.append(event)

    def _fail(self, flaw: str) -> None:
        self.flaw = self.flaw or flaw
