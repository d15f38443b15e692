"""The parser of replies, in this process."""

import json
import random
from contextlib import suppress

import pytest

from tests.plugin.agents.apis import NUMBER, TEXT, schema
from tests.plugin.agents.scripted_model import EOS, calls, invoke
from v41.plugin.api.chat.parser import ReplyParser
from v41.plugin.api.chat.schemas import Validators
from v41.plugin.api.chat.stop_strings import StopStrings
from v41.plugin.api.errors import BrokenReplyError
from v41.plugin.api.protocol import Arguments, CallEnd, CallStart, ChatRequest, Text, Thinking, Tool

ANY = {"$ref": "#/$defs/any"}
TOOLS = {
    "read": schema(path=TEXT),
    "write": schema(path=TEXT, text={"type": ["string", "null"]}, mode=NUMBER, extra=ANY),
    "wait": schema(),
    "plan": {
        "$ref": "#/$defs/plan",
        "$defs": {
            "plan": schema(urgent={"anyOf": [{"type": "boolean"}, {"type": "null"}]}, steps={"$ref": "#/$defs/steps"}),
            "steps": {"type": "array", "items": schema(n={"allOf": [NUMBER]}, next={"$ref": "#/$defs/plan"})},
        },
    },
}
READ = invoke("read", path="a.py")
READ_CALL = ("read", {"path": "a.py"})
HARD_TEXT = '\n  <b a="1">\\n\t"é中🙂"</b> < </ <｜ <think></think> &amp; x > y \n\n'
QUOTED_MARKUP = "<｜DSML｜ invoke name='a'></｜DSML｜ invoke> </|DSML| parameter> </｜DSML｜ parameter> ｜DSML｜"


class Spelled(str):
    """Text in ordinary tokens, though it has the letters of a special one."""


def without(text, tag):
    assert tag in text
    return text.replace(tag, "")


def quoting(reply):
    before, _, after = reply.partition("@")
    return [before, Spelled(QUOTED_MARKUP), after]


# For each reply: the thinking, text and calls in it.
READABLE = {
    "text": ("Hm.\n</think> Yes < no.\n", "Hm.\n", " Yes < no.\n", []),
    "no thinking": ("</think>Yes.", "", "Yes.", []),
    "only thinking": ("Hm, <", "Hm, <", "", []),
    "repeated tags": ("<think>Hm.</think>Yes.</think>", "Hm.", "Yes.", []),
    "quoted tags": (["a ", Spelled("</think>"), "</think>", Spelled("<think>")], "a </think>", "<think>", []),
    "parallel calls": ("Hm.</think>So. " + calls(READ, invoke("wait")), "Hm.", "So. ", [READ_CALL, ("wait", {})]),
    "hard text": ("</think>" + calls(invoke("write", text=HARD_TEXT)), "", "", [("write", {"text": HARD_TEXT})]),
    "markup quoted in a string": (
        quoting("</think>" + calls(invoke("write", text="@"))),
        *("", "", [("write", {"text": QUOTED_MARKUP})]),
    ),
    "markup quoted in a list": (
        quoting("</think>" + calls(invoke("write", extra=["@"]), READ)),
        *("", "", [("write", {"extra": [QUOTED_MARKUP]}), READ_CALL]),
    ),
    "types as written": (
        "</think>" + calls(invoke("write", text="null", extra=5, other=[{"a": ">"}], more="7")),
        *("", "", [("write", {"text": "null", "extra": 5, "other": [{"a": ">"}], "more": "7"})]),
    ),
    "wrong types": (
        "</think>" + calls(invoke("write", mode="7", path=12)),
        *("", "", [("write", {"mode": 7, "path": "12"})]),
    ),
    "a number or null where a string may be null": (
        "</think>" + calls(invoke("write", text=1.25).replace("1.25", "1.10"), invoke("write", text=None)),
        *("", "", [("write", {"text": "1.10"}), ("write", {"text": None})]),
    ),
    "no string attribute": (
        "</think>" + without(calls(invoke("read", path='{"a":1}')), ' string="true"'),
        *("", "", [("read", {"path": '{"a":1}'})]),
    ),
    "text after the calls": ("</think>" + calls(READ) + "\nI have read it.", "", "", [READ_CALL]),
    "inside thinking": ("Hm." + calls(READ), "Hm.", "", [READ_CALL]),
    "inside thinking, bare": (f"Hm.{READ}</think>", "Hm.", "", [READ_CALL]),
    "inside thinking, then text": (f"Hm.{READ} So.</think>Wait.", "Hm. So.", "Wait.", [READ_CALL]),
    "drafted, then made": (f"Hm.{invoke('wait')} No.</think>{calls(READ)}", "Hm. No.", "", [READ_CALL]),
    "thought about": ("Use <｜DSML｜ calls> later.</think>Yes.", "Use  later.", "Yes.", []),
    "no wrapper": (f"</think>So.\n\n{READ}", "", "So.", [READ_CALL]),
    "wrapper not closed": ("</think>" + without(calls(READ), "</｜DSML｜ calls>"), "", "", [READ_CALL]),
    "another wrapper": ("</think>" + calls(READ).replace(" calls", "function_calls"), "", "", [READ_CALL]),
    "wrapper without its end": ("</think>" + calls(READ).replace(" calls>", " calls"), "", "", [READ_CALL]),
    "no spaces": ("</think>" + calls(READ).replace("｜ ", "｜"), "", "", [READ_CALL]),
    "plain bars": ("</think>" + calls(READ).replace("｜", "|"), "", "", [READ_CALL]),
    "double bars": ("</think>" + calls(READ).replace("｜", "｜｜"), "", "", [READ_CALL]),
    "no bracket": ("</think>" + calls(READ).replace("<｜", "｜"), "", "", [READ_CALL]),
    "other quotes": ("</think>" + calls(READ).replace('"', "'"), "", "", [READ_CALL]),
    "invoke not closed": ("</think>" + without(calls(READ, READ), "</｜DSML｜ invoke>"), "", "", [READ_CALL] * 2),
    "parameter not closed": ("</think>" + without(calls(READ), "</｜DSML｜ parameter>\n"), "", "", [READ_CALL]),
    "parameter twice": ("</think>" + invoke("read", path="a.py", x="b").replace('"x"', '"path"'), "", "", [READ_CALL]),
    "JSON for parameters": ('</think><｜DSML｜ invoke name="read">{"path": "a.py"}', "", "", [READ_CALL]),
    "all in one parameter": ("</think>" + invoke("read", arguments='{"path": "a.py"}'), "", "", [READ_CALL]),
    "wrapped twice": ("</think>" + invoke("read", input={"arguments": '{"path": "a.py"}'}), "", "", [READ_CALL]),
    "wrapped JSON": ('</think><｜DSML｜ invoke name="read">{"arguments": {"path": "a.py"}}', "", "", [READ_CALL]),
    "a wrapped value": ("</think>" + invoke("read", arguments="a.py"), "", "", [READ_CALL]),
    "a wrapped value for several": ("</think>" + invoke("write", input="a"), "", "", [("write", {"input": "a"})]),
    "wrong types behind references": (
        "</think>" + invoke("plan", urgent="True", steps='[{"n": "1", "next": {"urgent": "null"}}]'),
        *("", "", [("plan", {"urgent": True, "steps": [{"n": 1, "next": {"urgent": None}}]})]),
    ),
    "stray markup": ("</think>a｜DSML｜b c</｜DSML｜ invoke>d<｜begin▁of▁sentence｜>", "", "ab cd", []),
}
UNREADABLE = {
    "empty wrapper": ("</think>" + calls(), "names no tool"),
    "empty wrapper inside thinking": ("Hm." + calls(), "names no tool"),
    "prose in the wrapper": ("</think>So." + calls("read a.py"), "names no tool"),
    "no name": ("</think>" + without(calls(READ), ' name="read"'), "no tool"),
    "no invoke": ("</think>" + without(calls(READ), '<｜DSML｜ invoke name="read">'), "belongs to no tool"),
    "nameless parameter": ("</think>" + without(calls(READ), ' name="path"'), "has no name"),
    "plain tag": (
        "</think>" + calls(invoke("write", mode=1, path="a")).replace('｜DSML｜ parameter name="p', 'p name="p'),
        "is broken",
    ),
    "prose for arguments": ('</think><｜DSML｜ invoke name="read">a.py</｜DSML｜ invoke>', "neither"),
    "ends in a value": ("</think>" + calls(READ).partition(".py")[0], "ends inside an argument"),
    "not a number": ("</think>" + calls(invoke("write", extra=float("nan"))), "not valid JSON"),
}


@pytest.fixture(scope="module")
def reader(model):
    return Reader(model.tokenizer)


class Reader:
    def __init__(self, tokenizer):
        self._tokenizer = tokenizer

    def tokens(self, reply):
        parts = [reply] if isinstance(reply, str) else reply
        texts = [text for part in parts for text in (list(part) if isinstance(part, Spelled) else [part])]
        return [token for text in texts for token in self._tokenizer.encode(text).ids]

    def text(self, tokens):
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def events(self, tokens, stop_token=EOS, tools=TOOLS, stop=(), **options):
        request = ChatRequest([], [Tool(name, parameters=tools[name]) for name in tools], **options)
        self.parser = ReplyParser(self._tokenizer, request, Validators(), True, stop_strings=StopStrings(stop))
        return [event for token in tokens for event in self.parser.add(token)] + self.parser.finish(stop_token)

    def read(self, tokens, **options):
        """The thinking, text and finished calls, whose streamed pieces must add up to their arguments."""
        events, made, pieces = self.events(tokens, **options), [], None
        for event in events:
            if isinstance(event, CallStart):
                name, pieces = event.name, ""
            elif isinstance(event, Arguments):
                pieces += event.json
            elif isinstance(event, CallEnd):
                assert event == CallEnd(name, pieces)
                made.append((name, json.loads(pieces)))
        return *("".join(e.text for e in events if isinstance(e, kind)) for kind in (Thinking, Text)), made


@pytest.mark.parametrize("name", READABLE)
def test_a_reply_is_read_as_it_was_meant(reader, name):
    reply, *expected = READABLE[name]
    assert reader.read(reader.tokens(reply)) == tuple(expected)


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_call_that_cannot_be_read_is_reported_and_never_finished(reader, name):
    reply, flaw = UNREADABLE[name]
    with pytest.raises(BrokenReplyError, match=flaw):
        reader.read(reader.tokens(reply))
    assert reader.read(reader.tokens(reply), stop_token=None)[2] == []


def test_any_character_arrives_in_an_argument(reader):
    text = "".join(map(chr, [*range(0x250), *range(0xFDD0, 0xFDF0), 0x2028, 0xE000, 0xFEFF, *range(0xFFFD, 0x10002)]))
    reply = "</think>" + calls(invoke("write", text=text, extra=[text], path="\ufffd"))
    assert reader.read(reader.tokens(reply))[2] == [("write", {"text": text, "extra": [text], "path": "\ufffd"})]


def test_a_call_that_the_request_does_not_allow_is_no_success(reader):
    with pytest.raises(BrokenReplyError, match="allows no tool"):
        reader.read(reader.tokens("</think>" + calls(READ)), tools={})
    assert reader.read(reader.tokens("</think>So." + calls(READ)), tools={})[2] == []
    with pytest.raises(BrokenReplyError, match="does not allow its tool"):
        reader.read(reader.tokens(f"Hm.{READ}"), allowed_tools=["wait"])
    with pytest.raises(BrokenReplyError, match="tool_choice requires"):
        reader.read(reader.tokens("Hm.</think>No."), tool_choice="required")
    assert reader.read(reader.tokens(f"Hm.{READ}{READ}"), parallel_tool_calls=False)[2] == [READ_CALL]


@pytest.mark.parametrize(
    ("answer", "stop", "text", "made"),
    [
        ("One two three", ["three", "e tw"], "On", []),
        ("One two th", ["three"], "One two th", []),
        ("One.\n", ["\n"], "One.", []),
        ("Hm." + calls(READ), ["\n\n", "a.py", "<"], "Hm.", [READ_CALL]),
        ("So. " + calls(READ), [" "], "So.", []),
    ],
)
def test_a_stop_string_ends_the_answers_text_and_nothing_else(reader, answer, stop, text, made):
    assert reader.read(reader.tokens(f"One three.\n</think>{answer}"), stop=stop) == ("One three.\n", text, made)


def test_a_reply_cut_anywhere_leaks_no_markup_and_gives_no_call_that_looks_whole(reader):
    tokens = reader.tokens("Hm.</think>So." + calls(invoke("write", path="a.py", mode=1)))
    for length in range(1, len(tokens)):
        cut = tokens[:length]
        _, text, made = reader.read(cut, stop_token=None)
        assert "So.\n\n<".startswith(text)
        arguments = "".join(event.json for event in reader.events(cut, None) if isinstance(event, Arguments))
        assert arguments.endswith("}") == bool(made) == ("</｜DSML｜ invoke" in reader.text(cut))


def test_a_string_goes_out_as_it_comes(reader):
    events = reader.events(reader.tokens("</think>" + calls(invoke("write", text="word " * 50))))
    assert sum("word" in event.json for event in events if isinstance(event, Arguments)) == 50


def test_thinking_tokens_are_counted(reader):
    reader.read(reader.tokens("one two three</think>four"))
    assert reader.parser.thinking_tokens == 3


def test_a_damaged_reply_is_reported_or_leaks_nothing(reader):
    sound = reader.tokens("Hm.</think>So." + calls(READ, invoke("write", text="x > y", mode=1, extra=[1])))
    draw = random.Random(0)
    for _ in range(300):
        tokens = list(sound)
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(tokens))
            tokens[start : start + draw.randint(0, 4)] = draw.sample(sound, draw.randint(0, 2))
        with suppress(BrokenReplyError):
            thinking, text, made = reader.read(tokens)
            assert not any(mark in thinking + text for mark in ("DSML", "think>")), reader.text(tokens)
            assert text or made, reader.text(tokens)
