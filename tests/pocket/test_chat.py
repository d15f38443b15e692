"""What a newcomer asks of `v41 serve --demo`, through the openai client."""

import json
import re

import pytest

from tests.plugin.server.harness import MODEL, serving
from tests.pocket.checks import validate

FORECAST = {
    "type": "function",
    "function": {
        "name": "get_current_weather",
        "description": "Get the weather in a place.",
        "parameters": {"type": "object", "properties": {"location": {"type": "string"}}, "required": ["location"]},
    },
}


@pytest.fixture(scope="module")
def pocket_server():
    with serving("--demo", "--device", "cpu") as server:
        yield server


def ask(server, *messages, **fields):
    messages = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
    fields = {"temperature": 0, "max_tokens": 150} | fields
    return server.openai.chat.completions.create(model=MODEL, messages=messages, **fields).choices[0]


def test_it_says_what_it_is_and_its_drafts_are_accepted(pocket_server):
    choice = ask(pocket_server, "Hello", temperature=1, seed=0)
    assert choice.message.content.startswith("Hello! I am the pocket model of v41, a tiny test model")
    assert choice.finish_reason == "stop"
    request = pocket_server.http.get("/v41/status").json()["recent_requests"][0]
    assert request["accepted_tokens"] > request["reply_tokens"] / 2


def test_it_thinks_and_then_answers(pocket_server):
    message = ask(pocket_server, "What is 7 + 8?").message
    assert (message.reasoning, message.content) == ("7 + 8 = 15.", "The sum is 15.")


def test_it_copies_an_ordinary_sentence_without_thinking(pocket_server):
    passage = "Is there a pharmacy near the station, or near the museum?"
    message = ask(pocket_server, f"Repeat this: {passage}", reasoning_effort="none").message
    assert (message.reasoning, message.content) == (None, passage)


def test_it_admits_what_it_was_not_taught_and_can_do_what_it_suggests(pocket_server):
    apology = ask(pocket_server, "Why is the sky blue?").message.content
    assert "I was not taught that" in apology
    replies = [ask(pocket_server, request).message.content for request in re.findall('"(.+?)"', apology)]
    assert replies == ["good morning", "The sum is 7."]


def test_it_calls_a_tool_and_uses_the_result(pocket_server):
    question = "What is the weather in Nairobi?"
    choice = ask(pocket_server, question, tools=[FORECAST])
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_current_weather", {"location": "Nairobi"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "cloudy, 23 C"}
    answer = ask(pocket_server, question, choice.message.model_dump(exclude_none=True), result, tools=[FORECAST])
    assert answer.message.content == "The result is cloudy, 23 C."


def test_it_passes_the_first_cases_of_the_tools_check(pocket_server):
    report = validate(pocket_server, "tools", "--calls", 2, "--seed", 1)
    assert (len(report["rows"]), report["failures"]) == (2, [])
