"""What only the Responses API has: its specification, and stored responses."""

import json

import openai
import pytest

from tests.plugin.agents.apis import TEXT, Responses, schema
from tests.plugin.agents.open_responses import HEADERS, assert_valid_event, assert_valid_response, events_of
from tests.plugin.agents.scripted_model import Fault, calls, invoke
from tests.plugin.agents.shared_server import CONTEXT
from tests.plugin.server.harness import MODEL

PATH = "/v1/responses"
READ = calls(invoke("read", path="a.py"))
TOOLS = [{"type": "function", "name": "read", "parameters": schema(path=TEXT)}]
FORMAT = {"format": {"type": "json_schema", "name": "verdict", "schema": schema(verdict=TEXT)}}
ONLY_READ = {"type": "allowed_tools", "tools": [{"type": "function", "name": "read"}]}

# The reply, the request's fields, and how the response ends.
OUTCOMES = {
    "text": ("Hm.</think>Yes.", {"instructions": "Be brief.", "reasoning": {"effort": "max"}}, "completed"),
    "calls": (f"Hm.</think>So.{READ}", {"tools": TOOLS, "tool_choice": ONLY_READ, "store": False}, "completed"),
    "JSON": ('{"verdict": "so"}', {"text": FORMAT, "reasoning": {"effort": "none"}}, "completed"),
    "cut in a call": (f"Hm.</think>{READ}", {"tools": TOOLS, "max_output_tokens": 25}, "incomplete"),
    "a fault": (["Hm.</think>So", Fault("planted")], {}, "failed"),
    "too long": ("", {"input": " the" * CONTEXT}, "failed"),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_every_response_and_event_is_valid_by_the_specification(agent_server, model, name):
    reply, fields, status = OUTCOMES[name]
    model.answer_with(lambda prompt: reply)
    body = {"model": MODEL, "input": "Go."} | fields
    stream = agent_server.http.post(PATH, json=body | {"stream": True}, headers=HEADERS)
    events = events_of(stream)
    for event in events:
        assert_valid_event(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == f"response.{status}" and stream.text.endswith("data: [DONE]\n\n")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert events[-1]["response"]["output"] == done
    if status != "failed":
        assert_valid_response(whole := agent_server.http.post(PATH, json=body).json())
        assert whole["status"] == status


def test_only_the_names_of_thinkings_events_are_openais_without_the_specifications_header(agent_server, model):
    model.answer_with(lambda prompt: "Hm.</think>Yes.")
    body = {"input": "Go.", "stream": True}
    plain, specified = (
        {event["type"] for event in events_of(agent_server.http.post(PATH, json=body, headers=headers))}
        for headers in ({}, HEADERS)
    )
    assert plain - specified == {"response.reasoning_text.delta", "response.reasoning_text.done"}


@pytest.fixture
def client(agent_server, model):
    model.say(f"Look.</think>So.{READ}", "Seen.</think>Done.", "Easy.</think>Welcome.")
    return agent_server.openai.responses


def create(client, items, **fields):
    return client.create(model=MODEL, input=items, tools=Responses.TOOLS, **fields)


def result_of(response):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "the file"}


def test_a_conversation_goes_on_from_a_stored_response_even_once_its_first_is_deleted(client, model):
    first = create(client, "Go.")
    assert client.retrieve(first.id) == first
    second = create(client, [result_of(first)], previous_response_id=first.id)
    client.delete(first.id)
    assert create(client, "Thanks.", previous_response_id=second.id).output_text == "Welcome."
    model.assert_each_continues_the_last()
    for gone in (client.retrieve, client.delete):
        with pytest.raises(openai.NotFoundError, match=first.id):
            gone(first.id)
    with pytest.raises(openai.NotFoundError, match=first.output[0].id):
        create(client, [{"type": "item_reference", "id": first.output[0].id}])


def test_items_may_be_sent_by_reference(client, model):
    first = create(client, "Go.")
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    create(client, [{"role": "user", "content": "Go."}, *references, result_of(first)])
    model.assert_each_continues_the_last()


def test_a_stateless_client_needs_only_the_encrypted_content(client, model):
    first = create(client, "Go.", store=False, include=["reasoning.encrypted_content"])
    thinking, *rest = (item.model_dump(exclude_none=True) for item in first.output)
    del thinking["content"]
    create(client, [{"role": "user", "content": "Go."}, thinking, *rest, result_of(first)], store=False)
    model.assert_each_continues_the_last()
    with pytest.raises(openai.BadRequestError, match="Send the whole history") as refusal:
        create(client, "And?", previous_response_id=first.id)
    assert refusal.value.code == "previous_response_not_found"


def test_a_client_cannot_choose_a_responses_id(client):
    assert (
        "mine"
        not in create(client, "Go.", extra_body={"request_id": "mine"}, extra_headers={"X-Request-Id": "mine"}).id
    )


def test_a_tool_that_a_search_finds_is_shown_there_and_can_be_called(agent_server, model):
    search = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": schema(query=TEXT)}
    found = {"type": "namespace", "name": "files", "tools": TOOLS}
    searching = "Hm.</think>" + calls(invoke("tool_search", query="read"))
    model.say(searching, searching, "Hm.</think>" + calls(invoke("files::read", path="a.py")))
    items = [{"role": "user", "content": "Go."}]
    for _ in range(3):  # the second search finds the same tool again
        output = agent_server.http.post(PATH, json={"input": items, "tools": [search]}).json()["output"]
        items += [*output, {"type": "tool_search_output", "call_id": output[-1]["call_id"], "tools": [found]}]
    assert (items[2]["type"], items[2]["arguments"]) == ("tool_search_call", {"query": "read"})
    assert (output[-1]["namespace"], output[-1]["name"]) == ("files", "read")
    assert model.prompt.count('### Updated Tool Schemas\n\n{"name": "files::read"') == 1
    model.assert_each_continues_the_last()


def test_the_store_keeps_a_long_conversation_whole_within_its_bound():
    from v41.plugin.api.dialects.response_store import ResponseStore
    from v41.plugin.api.errors import ApiError

    store, history = ResponseStore(capacity_bytes=220_000), []
    store.add({"id": "other", "output": [], "instructions": "Rule. " * 5000}, [])
    for turn in range(50):  # were each history kept apart, they would take 1.3 MB
        history.append({"role": "user", "content": f"{turn:1000}"})
        store.add({"id": str(turn), "output": [{"id": f"item {turn}"}]}, history)
        history.append({"id": f"item {turn}"})
        assert store.history(str(turn)) == history
    assert json.loads(store.response("49"))["output"] == [store.resolve({"id": "item 49"})]
    with pytest.raises(ApiError, match="make room"):
        store.response("other")
