"""Ten times the messages, tools and tokens cost about ten times as much, from a request's bytes to its prompt.

Work is counted in function calls, which a busy machine does not change.
"""

import cProfile
import json
import tracemalloc

import pytest

from tests.plugin.agents.in_process import pieces_of
from tests.plugin.agents.request_cost import chat, messages, responses
from tests.plugin.agents.scripted_model import EOS, calls, invoke
from v41.plugin.api.body import parse_body
from v41.plugin.api.chat.encoder import PromptEncoder
from v41.plugin.api.chat.parser import ReplyParser
from v41.plugin.api.chat.schemas import Validators
from v41.plugin.api.chat.stop_strings import StopStrings
from v41.plugin.api.protocol import ChatRequest, Tool

MARGIN = 12


def cost(work, *arguments):
    tracemalloc.start()
    with cProfile.Profile() as profile:
        work(*arguments)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return sum(entry.callcount for entry in profile.getstats()), peak


def assert_linear(work, given):
    work(given(1))  # whatever is made once
    small, large = cost(work, given(1)), cost(work, given(10))
    assert large[0] < MARGIN * small[0] and large[1] < MARGIN * small[1], (small, large)


@pytest.mark.parametrize("api", [chat, messages, responses])
def test_a_request(importable_vllm, model, api):
    def encode(data):
        PromptEncoder(model.tokenizer).encode(pieces_of(api.__name__, parse_body(data)), None, 1 << 20)

    assert_linear(encode, lambda scale: json.dumps(api(scale / 2, lines=2)).encode())


def test_a_streamed_reply(model):
    def tokens(scale):
        words = "<p>some words</p>\n" * 30 * scale
        return model.tokenizer.encode(f"{words}</think>{words}{calls(invoke('write', a=words, b=[words]))}").ids

    def stream(tokens):
        request, stops = ChatRequest([], [Tool("write")]), StopStrings(["</p>!"])
        parser = ReplyParser(model.tokenizer, request, Validators(), starts_thinking=True, stop_strings=stops)
        for token in tokens:
            parser.add(token)
        parser.finish(EOS)

    assert_linear(stream, tokens)
