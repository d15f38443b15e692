"""What ordinary clients send, beyond the letter of their API."""

import json

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.plugin.agents.apis import TEXT, schema
from tests.plugin.agents.raw_requests import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, post, refusal, request
from tests.plugin.agents.scripted_model import calls, invoke
from tests.plugin.agents.scripted_runner import FORBIDDEN
from tests.plugin.agents.shared_server import CONTEXT, OTHER_NAME
from tests.plugin.server.harness import MODEL, wait_until

WORDS = " one two three four"


def ask(server, model, path, /, reply=WORDS, **fields):
    model.say(reply)
    body = {name: value for name, value in request(path).items() if name != "max_tokens"}
    return post(server, path, body | ({} if path == COMPLETIONS else {"thinking": False}) | fields)


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"n_predict": 2}, "two"),
        ({"max_output_tokens": 1}, "one"),
        ({"max_tokens": 3}, "three"),
        ({"max_completion_tokens": 10**12}, "four"),
        ({"stop_sequences": [" three"]}, "two"),
        ({"stop": [*map(str, range(31)), " two"]}, "one"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_reply_ends_as_any_apis_field_says(agent_server, model, path, fields, kept):
    assert f'"{WORDS[: WORDS.index(kept)]}{kept}"' in ask(agent_server, model, path, **fields).text


@pytest.mark.parametrize("path", ROUTES)
def test_llama_cpps_negative_limit_is_no_limit(agent_server, model, path):
    assert WORDS * 5 in ask(agent_server, model, path, WORDS * 5, n_predict=-1).text


def test_llama_cpps_schema_of_a_json_object_is_enforced(agent_server, model):
    form = {"type": "json_object", "schema": schema(verdict=TEXT)}
    assert FORBIDDEN in ask(agent_server, model, CHAT, '{"other": 1}', response_format=form).text


def test_a_chat_that_a_stop_string_ends_counts_as_stopped(agent_server, model):
    def stopped():
        families = text_string_to_metric_families(agent_server.http.get("/metrics").text)
        samples = (each for family in families for each in family.samples if each.name == "vllm:request_success_total")
        return sum(each.value for each in samples if each.labels["finished_reason"] == "stop")

    before = stopped()
    assert ask(agent_server, model, CHAT, [WORDS, 0.2, WORDS], stop=" two").status_code == 200
    assert stopped() == before + 1


@pytest.mark.parametrize(
    "item", [{"type": None, "role": "user", "content": "Why?"}, {"type": "input_text", "text": "Why?"}]
)
def test_no_text_among_a_responses_input_is_lost(agent_server, model, item):
    ask(agent_server, model, RESPONSES, input=[{"role": "system", "content": "Be brief."}, item])
    assert "<｜User｜>Why?" in model.prompt


@pytest.mark.parametrize("path", ROUTES)
def test_llama_cpps_constraints_and_penalty_are_honoured(agent_server, model, path):
    for fields in ({"grammar": 'root ::= "yes"'}, {"json_schema": {"enum": ["yes"]}}):
        assert FORBIDDEN in ask(agent_server, model, path, **fields).text
    assert ask(agent_server, model, path, "yes", grammar='root ::= "yes"').status_code == 200
    response = ask(agent_server, model, path, repeat_penalty=1.5)
    if path == MESSAGES:
        assert "repetition_penalty is not supported" in refusal(response)
    else:
        assert model.turns[0].repetition_penalty == 1.5


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (RESPONSES, {"conversation": "conv_1"}, "use previous_response_id"),
        (RESPONSES, {"background": True}, "use stream"),
        (RESPONSES, {"prompt": {"id": "a"}}, "use instructions"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "use text"),
        (RESPONSES, {"messages": [{}]}, "use input"),
        (MESSAGES, {"response_format": {"type": "json_object"}}, "use output_config"),
        (MESSAGES, {"functions": [{}]}, "use tools"),
        (CHAT, {"output_format": {"schema": {}}}, "use response_format"),
        (CHAT, {"previous_response_id": "a"}, "use messages"),
        (CHAT, {"mirostat": 2}, "use top_k"),
        (COMPLETIONS, {"system": "Rule."}, "use prompt"),
        (COMPLETIONS, {"stop": list(map(str, range(33)))}, "32 items"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_with_the_one_to_use(agent_server, model, path, fields, named):
    assert named in refusal(ask(agent_server, model, path, **fields))


def test_messages_output_format_is_enforced(agent_server, model):
    form = {"type": "json_schema", "schema": schema(a=TEXT)}
    assert FORBIDDEN in ask(agent_server, model, MESSAGES, output_format=form).text


def test_an_unknown_field_is_logged_once(agent_server, model):
    for path in ROUTES:
        assert ask(agent_server, model, path, **{"made\nup": 1, "background": False}).status_code == 200
    assert agent_server.log.count(r"the field 'made\nup', which v41 ignores") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_functions_are_answered_with_a_function_call(agent_server, model, stream):
    model.say("Hm.</think>" + calls(invoke("f", a="b")))
    functions = [{"name": "f", "parameters": schema(a=TEXT)}]
    reply = agent_server.openai.chat.completions.create(
        **request(CHAT, max_tokens=99), functions=functions, function_call={"name": "f"}, stream=stream
    )
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    parts = [part for choice in choices if (part := (choice.delta if stream else choice.message).function_call)]
    assert (parts[0].name, json.loads("".join(part.arguments for part in parts))) == ("f", {"a": "b"})
    assert choices[-1].finish_reason == "function_call"


def test_a_stop_string_ends_one_of_n_replies_and_frees_the_engine(agent_server, model):
    model.say([" one two", *[" more", 0.2] * 5000], " three")
    reply = post(agent_server, CHAT, request(CHAT, n=2, stop=" two", thinking=False, max_tokens=9999)).json()
    ends = [(c["message"]["content"], c["finish_reason"], c["stop_reason"]) for c in reply["choices"]]
    assert ends == [(" one", "stop", " two"), (" three", "stop", None)]
    assert reply["usage"]["completion_tokens"] == 4
    wait_until(lambda: agent_server.metric("vllm:num_requests_running") == 0)


def test_messages_names_the_stop_sequence(agent_server, model):
    reply = ask(agent_server, model, MESSAGES, stop_sequences=["tw"]).json()
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        " one ",
        "stop_sequence",
        "tw",
    )


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize(("reply", "thinking"), [("Hm.", True), ("Hm.</think>\n", True), ("", False)])
def test_a_turn_without_an_answer_is_never_a_success(agent_server, model, path, reply, thinking):
    """The scripted model ends its turn even where the sampler would not let it."""
    response = ask(agent_server, model, path, reply, thinking=thinking)
    assert response.status_code == 500 and "without an answer" in response.text


def test_the_model_has_several_names_in_any_letter_case(agent_server, claude, model):
    for path in ROUTES:
        assert ask(agent_server, model, path, model=OTHER_NAME.upper()).status_code == 200
    for client in (agent_server.openai, claude):
        assert [each.id for each in client.models.list()] == [MODEL, OTHER_NAME]
        assert client.models.retrieve(OTHER_NAME.upper()).id == OTHER_NAME
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match=f"This server has {MODEL}"):
            client.models.retrieve("absent")
    card = anthropic.types.ModelInfo.model_validate(claude.models.retrieve(MODEL).to_dict())
    assert card.max_input_tokens == CONTEXT


@pytest.mark.parametrize(
    ("wrong", "right"), [("/chat/completions", CHAT), ("/v1/v1/messages", MESSAGES), ("/api/v1/responses", RESPONSES)]
)
def test_a_wrong_base_url_gets_a_404_that_gives_the_right_one(agent_server, wrong, right):
    message = refusal(post(agent_server, wrong, {}), 404)
    assert f"Did you mean {agent_server.url}{right}? The base URL is {agent_server.url}/v1 for OpenAI's" in message


def test_tokenize_gives_the_prompt_that_would_run(agent_server, model):
    ask(agent_server, model, CHAT)
    bodies = (request(CHAT, thinking=False, add_generation_prompt=adds) for adds in (True, False))
    whole, bare = (post(agent_server, "/tokenize", body).json()["tokens"] for body in bodies)
    assert whole == model.turns[0].prompt == [*bare, *whole[-2:]]
    assert post(agent_server, "/detokenize", {"tokens": whole}).json()["prompt"] == model.prompt


def test_the_docs_keep_the_requests_schemas(agent_server):
    paths = agent_server.http.get("/openapi.json").json()["paths"]
    assert all("requestBody" in paths[path]["post"] for path in ROUTES)
