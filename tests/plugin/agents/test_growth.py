"""Ten times the messages, tools and tokens cost about ten times as much, from a request's bytes to its prompt.

Work is counted in function calls, which a busy machine does not change.
"""

import cProfile
import json
import tracemalloc

import pytest

from tests.plugin.agents.request_cost import chat, messages, responses
from tests.plugin.agents.scripted_model import EOS, calls, invoke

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
def test_a_request(vllm_tokenizer, api):
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.utils import construct_input_messages, construct_tool_dicts

    from v41.plugin.api.body import encode_body, parse_body
    from v41.plugin.api.chat.conversation import normalize_messages
    from v41.plugin.api.chat.spellings import Spellings
    from v41.plugin.api.dialects.completions import ChatCompletions
    from v41.plugin.api.dialects.messages import Messages
    from v41.plugin.api.dialects.responses import Responses
    from v41.plugin.api.request_fields import field_check
    from v41.plugin.compat.patches import make_encoder_linear

    dialect, kind = {
        chat: (ChatCompletions, ChatCompletionRequest),
        messages: (Messages, AnthropicMessagesRequest),
        responses: (Responses, ResponsesRequest),
    }[api]

    def conversation_of(request):
        if api is responses:
            return construct_input_messages(request_input=request.input), construct_tool_dicts(request.tools, "auto")
        if api is messages:
            request = AnthropicServingMessages.to_chat_completion_request(request)
        return request.messages, [tool.model_dump() for tool in request.tools]

    def render(data):
        body, spellings = parse_body(data), Spellings()
        field_check(kind)(body)
        dialect("a", 1).adapt(body)
        history, tools = conversation_of(kind.model_validate(json.loads(encode_body(body))))
        tools = spellings.of_tools(tools)
        vllm_tokenizer.apply_chat_template(normalize_messages(history, tools, spellings), tools)

    make_encoder_linear()
    assert_linear(render, lambda scale: json.dumps(api(scale / 2, lines=2)).encode())


def test_a_streamed_reply(vllm_tokenizer, model):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    from v41.plugin.api.chat.parser import ReplyParser
    from v41.plugin.api.chat.spellings import Spellings

    request = ChatCompletionRequest(messages=[], tools=[{"type": "function", "function": {"name": "write"}}])
    parser_type = type("Parser", (ReplyParser,), {"spellings": Spellings()})

    def steps(scale):
        words = "<p>some words</p>\n" * 30 * scale
        tokens = model.tokenizer.encode(f"{words}</think>{words}{calls(invoke('write', a=words, b=[words]))}").ids
        return [(model.tokenizer.decode([token]), [token]) for token in [*tokens, EOS]]

    def stream(steps):
        parser = parser_type(vllm_tokenizer, request.tools)
        for step in steps:
            parser.parse_delta(*step, request, finished=step is steps[-1])

    assert_linear(stream, steps)
