"""The parser, in this process: each reply gives the same result whole and however its stream is split."""

import json
import random
from collections import defaultdict

import pytest

from tests.plugin.agents.apis import NUMBER, TEXT, schema
from tests.plugin.agents.scripted_model import EOS, calls, invoke

ANY = {"$ref": "#/$defs/any"}
TOOLS = {
    "read": schema(path=TEXT),
    "write": schema(path=TEXT, text={"type": ["string", "null"]}, mode=NUMBER, extra=ANY),
    "wait": schema(),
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
def reader(vllm_tokenizer, model):
    return Reader(vllm_tokenizer, model.tokenizer)


class Reader:
    def __init__(self, vllm_tokenizer, tokenizer):
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        from v41.plugin.api.chat.parser import BrokenCallError, ReplyParser
        from v41.plugin.api.chat.spellings import Spellings

        tools = [{"type": "function", "function": {"name": name, "parameters": TOOLS[name]}} for name in TOOLS]
        self.request = ChatCompletionRequest(messages=[], tools=tools)
        self.toolless = ChatCompletionRequest(messages=[])
        self.error = BrokenCallError
        self._parser = type("Parser", (ReplyParser,), {"spellings": Spellings()})
        self._vllm_tokenizer, self._tokenizer = vllm_tokenizer, tokenizer

    def tokens(self, reply):
        parts = [reply] if isinstance(reply, str) else reply
        texts = [text for part in parts for text in (list(part) if isinstance(part, Spelled) else [part])]
        return [token for text in texts for token in self._tokenizer.encode(text).ids] + [EOS]

    def text(self, tokens):
        return self._tokenizer.decode(tokens[:-1] if tokens[-1] == EOS else tokens, skip_special_tokens=False)

    def whole(self, tokens, request=None):
        request = request or self.request
        self.parser = self._parser(self._vllm_tokenizer, request.tools)
        thinking, text, made = self.parser.parse(self.text(tokens), request, True, tokens)
        return thinking or "", text or "", [(call.name, json.loads(call.arguments)) for call in made or []]

    def splits(self, tokens):
        """Lists of (text, tokens). Text may lag its tokens by any amount, as it does with a stop string."""
        text = self.text(tokens)
        yield [(text, tokens)]
        yield [("", tokens[:-1]), *((letter, []) for letter in text), ("", tokens[-1:])]
        for seed in range(8):
            draw, stops = random.Random(seed), [0]
            while stops[-1] < len(tokens):
                stops.append(min(len(tokens), stops[-1] + draw.randint(1, 6 if seed else 1)))
            ends = [0, *(len(self.text(tokens[:stop]).rstrip("\ufffd")) for stop in stops[1:-1]), len(text)]
            yield [(text[ends[i] : ends[i + 1]], tokens[stops[i] : stops[i + 1]]) for i in range(len(stops) - 1)]

    def deltas(self, steps):
        self.parser = self._parser(self._vllm_tokenizer, self.request.tools)
        made = [self.parser.parse_delta(*step, self.request, finished=step is steps[-1]) for step in steps]
        return list(filter(None, made))

    def streamed(self, steps):
        deltas, names, arguments = self.deltas(steps), {}, defaultdict(str)
        for call in (call for delta in deltas for call in delta.tool_calls):
            names.setdefault(call.index, call.function.name)
            arguments[call.index] += call.function.arguments or ""
        made = [(names[index], json.loads(arguments[index])) for index in range(len(names))]
        return "".join(d.reasoning or "" for d in deltas), "".join(d.content or "" for d in deltas), made


@pytest.mark.parametrize("name", READABLE)
def test_a_reply_reads_the_same_however_it_is_split(reader, name):
    reply, *expected = READABLE[name]
    tokens = reader.tokens(reply)
    assert reader.whole(tokens) == tuple(expected)
    for steps in reader.splits(tokens):
        assert reader.streamed(steps) == tuple(expected), steps


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_call_that_cannot_be_read_is_reported(reader, name):
    reply, flaw = UNREADABLE[name]
    tokens = reader.tokens(reply)
    with pytest.raises(reader.error, match=flaw):
        reader.whole(tokens)
    for steps in reader.splits(tokens):
        with pytest.raises(reader.error, match=flaw):
            reader.deltas(steps)


def test_a_call_that_the_request_does_not_allow_is_no_empty_success(reader):
    with pytest.raises(reader.error, match="allows no tool"):
        reader.whole(reader.tokens("</think>" + calls(READ)), reader.toolless)
    assert reader.whole(reader.tokens("</think>So." + calls(READ)), reader.toolless)[2] == []


def test_a_reply_cut_anywhere_leaks_no_markup_and_gives_no_call_that_looks_whole(reader):
    tokens = reader.tokens("Hm.</think>So." + calls(invoke("write", path="a.py", mode=1)))
    for length in range(1, len(tokens) - 1):
        cut = tokens[:length]
        deltas = reader.deltas([(reader.text([token]), [token]) for token in cut])
        for text in ("".join(delta.content or "" for delta in deltas), reader.whole(cut)[1]):
            assert "So.\n\n<".startswith(text)
        arguments = "".join(call.function.arguments or "" for delta in deltas for call in delta.tool_calls)
        is_closed = "</｜DSML｜ invoke" in reader.text(cut)
        assert arguments.endswith("}") == bool(reader.whole(cut)[2]) == is_closed


def test_a_string_goes_out_as_it_comes(reader):
    tokens = reader.tokens("</think>" + calls(invoke("write", text="word " * 50)))
    deltas = reader.deltas([(reader.text([token]), [token]) for token in tokens])
    assert sum("word" in (call.function.arguments or "") for delta in deltas for call in delta.tool_calls) == 50


def test_thinking_tokens_are_counted(reader):
    tokens = reader.tokens("one two three</think>four")
    reader.whole(tokens)
    assert reader.parser.count_reasoning_tokens(tokens) == 3
    for steps in reader.splits(tokens):
        reader.deltas(steps)
        assert reader.parser.count_reasoning_tokens(tokens) == 3


def outcome(reader, read, given):
    try:
        return read(given)
    except reader.error as error:
        return str(error)


def test_a_damaged_reply_leaks_nothing_and_never_depends_on_the_split(reader):
    sound = reader.tokens("Hm.</think>So." + calls(READ, invoke("write", text="x > y", mode=1, extra=[1])))[:-1]
    draw = random.Random(0)
    for _ in range(80):
        tokens = list(sound)
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(tokens))
            tokens[start : start + draw.randint(0, 4)] = draw.sample(sound, draw.randint(0, 2))
        tokens.append(EOS)
        whole = outcome(reader, reader.whole, tokens)
        if not isinstance(whole, str):
            assert not any(mark in whole[0] + whole[1] for mark in ("DSML", "think>")), reader.text(tokens)
            assert whole[1] or whole[2], reader.text(tokens)
        for steps in list(reader.splits(tokens))[1:4]:
            assert outcome(reader, reader.streamed, steps) == whole, reader.text(tokens)
