"""Sorts a reply's tokens into thinking, text and calls, and checks that the finished reply is what was asked for."""

from collections.abc import Iterable
from functools import cache

from tokenizers import Tokenizer

from v41.plugin.api.chat.arguments import Parameters
from v41.plugin.api.chat.calls import Calls
from v41.plugin.api.chat.markup import EOS, THINK_END, Kind, Lexer, Piece
from v41.plugin.api.chat.schemas import Validators
from v41.plugin.api.chat.stop_strings import StopStrings
from v41.plugin.api.errors import BrokenReplyError
from v41.plugin.api.protocol import CallEnd, ChatRequest, Event, Text, Thinking

_BEFORE_CALLS = "\n\n"  # the renderer adds it, so text that kept it would come back with two
_INCOMPLETE = "\ufffd"  # how a character decodes while its other bytes are still to come


class ReplyParser:
    """`expects_answer` says that the end token may not come before any text or call."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: ChatRequest,
        validators: Validators,
        starts_thinking: bool,
        expects_answer: bool = False,
        stop_strings: StopStrings | None = None,
        min_tokens: int = 0,
    ) -> None:
        self.stop_strings = stop_strings or StopStrings()
        self.in_first_thinking = starts_thinking
        self.thinking_tokens = 0
        self.calls_made = 0
        self._tokenizer = tokenizer
        self._request = request
        self._validators = validators
        self._expects_answer = expects_answer
        self._tokens_until_stops_count = min_tokens
        self._lexer = Lexer(tokenizer)
        self._undecoded: list[int] = []
        self._answer: list[str] = []
        self._is_thinking = starts_thinking
        self._thinking, self._text = _Prose(), _Prose()
        self._tools = {tool.name: tool for tool in request.callable_tools}
        parameters_of = cache(lambda name: Parameters(self._tools[name].parameters if name in self._tools else None))
        self._calls = Calls(parameters_of, self._flaw_of_call)
        # A call inside thinking may be a mere draft. It counts only if the answer makes none.
        self._thought_calls = Calls(parameters_of, self._flaw_of_call)

    def add(self, token: int) -> list[Event]:
        if self.in_first_thinking:
            self.in_first_thinking = self._tokenizer.id_to_token(token) != THINK_END
            self.thinking_tokens += self.in_first_thinking
        self._tokens_until_stops_count -= 1
        self._undecoded.append(token)
        text = self._tokenizer.decode(self._undecoded, skip_special_tokens=False)
        if text.endswith(_INCOMPLETE):
            text = ""
        else:
            self._undecoded.clear()
        return self._sort(self._lexer.read(text, [token], finished=False))

    def finish(self, stop_token: int | None) -> list[Event]:
        """Gives what was held back. Without `stop_token` the reply was cut off, by a limit or by a stop string."""
        events: list[Event] = []
        if self.stop_strings.match is None:
            rest = self._tokenizer.decode(self._undecoded, skip_special_tokens=False)
            events = self._sort(self._lexer.read(rest, [], finished=True))
        turn_ended, calls = stop_token is not None and self.stop_strings.match is None, self._calls
        if not calls.attempted and (turn_ended or not self._is_thinking):
            calls = self._thought_calls
        if turn_ended:
            calls.finish()
        if self._is_thinking and self._thinking.has_words and not calls.attempted:
            events += _unless_empty(Thinking(self._thinking.flush()))
        space = self._text.flush()
        events += self._text_events(space if self._text.has_words or not calls.attempted else "", is_last=True)
        events += self._call_events(calls)
        if turn_ended and calls.attempted and (flaw := self._flaw_of_calls(calls)):
            raise BrokenReplyError("The model wrote a tool call that cannot be passed on", flaw)
        if (turn_ended or self.stop_strings.match is not None) and not self.calls_made:
            self._check_answer(by_end_token=stop_token is not None and self._tokenizer.id_to_token(stop_token) == EOS)
        return events

    def _sort(self, pieces: Iterable[Piece]) -> list[Event]:
        events: list[Event] = []
        for piece in pieces:
            if self.stop_strings.match is not None:
                break
            calls = self._thought_calls if self._is_thinking else self._calls
            if piece.kind is Kind.THINK and not calls.in_value:
                events += self._switch(piece)
            elif piece.kind is Kind.TEXT and not calls.is_open:
                events += self._add_prose(piece.text)
            else:
                calls.add(piece)
                if self._calls.attempted and self._tools:
                    space = self._text.flush().removesuffix(_BEFORE_CALLS)
                    events += self._text_events(space if self._text.has_words else "", is_last=True)
                    events += self._call_events(self._calls)
        return events

    def _switch(self, tag: Piece) -> list[Event]:
        if self._is_thinking and tag.closes:
            self._is_thinking = False
            self._thought_calls.finish()
            space = self._thinking.flush()
            return _unless_empty(Thinking(space if self._thinking.has_words else ""))
        if not (tag.closes or self._text.has_words or self._calls.attempted):
            self._is_thinking = True
        return []

    def _add_prose(self, text: str) -> list[Event]:
        if self._is_thinking:
            return _unless_empty(Thinking(self._thinking.add(text)))
        if self._calls.attempted and self._tools:  # calls end a turn
            return []
        return self._text_events(self._text.add(text))

    def _text_events(self, text: str, is_last: bool = False) -> list[Event]:
        if self._tokens_until_stops_count < 0:
            text = self.stop_strings.add(text) + (self.stop_strings.flush() if is_last else "")
        self._answer.append(text)
        return _unless_empty(Text(text))

    def _call_events(self, calls: Calls) -> list[Event]:
        events = []
        for event in calls.take() if self.stop_strings.match is None else ():
            if self._tools and (self._request.parallel_tool_calls or not self.calls_made):
                events.append(event)
                self.calls_made += isinstance(event, CallEnd)
        return events

    def _flaw_of_call(self, tool: str, arguments: str) -> str | None:
        """No grammar holds a call inside thinking, and a grammar only approximates some schemas."""
        if self._request.allowed_tools is not None and tool not in self._tools:
            return "tool_choice does not allow its tool"
        return self._validators.flaw_of_call(tool, arguments)

    def _flaw_of_calls(self, calls: Calls) -> str | None:
        if not self._tools:
            return None if self._text.has_words else "this request allows no tool"
        if calls is self._thought_calls and not calls.count and self._text.has_words:
            return None  # it only thought about the markup
        return calls.flaw or (None if calls.count else "it names no tool")

    def _check_answer(self, by_end_token: bool) -> None:
        if self._request.tool_choice == "required":
            raise BrokenReplyError("The model ended its turn without the tool call that tool_choice requires")
        if by_end_token and self._expects_answer and not self._text.has_words:
            raise BrokenReplyError("The model ended its turn without an answer")
        self._validators.check_output("".join(self._answer))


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


def _unless_empty(event: Thinking | Text) -> list[Event]:
    return [event] if event.text else []
