"""`strict` means valid: a schema is enforced or refused, and a finished reply that it rejects is no success."""

import json

import pytest

from tests.plugin.agents.apis import NUMBER, TEXT, schema
from tests.plugin.agents.scripted_model import calls, invoke
from tests.plugin.agents.scripted_runner import FORBIDDEN
from v41.plugin.api.errors import ApiError
from v41.plugin.api.protocol import ChatRequest, Tool

pytestmark = pytest.mark.usefixtures("importable_vllm")

KINDS = [schema(kind={"const": kind}, n=NUMBER) for kind in "ab"]
DEFINITIONS = {"$defs": {"word": TEXT | {"pattern": "^[a-z]+$"}}}

# The schema of one argument, values that the grammar must allow, and values that it must not.
ENFORCED = {
    "enum with minimum": ({"type": "integer", "enum": [1, 5, 9], "minimum": 4}, [5, 9], [1, 6]),
    "enum with a type": ({"type": "string", "enum": ["a", 1]}, ["a"], [1]),
    "unanchored": (TEXT | {"pattern": r"\S"}, ["nightly job", 'a\n"b" <c>｜d'], ["", "  "]),
    "anchored at one end": (TEXT | {"pattern": "^a|z$", "minLength": 1}, ["abc", "xyz"], ["bab", "zb"]),
    "anchored": (TEXT | {"pattern": "^[|^$]+$"}, ["|^$"], ["a|"]),
    "unanchored inside JSON": (schema(x=TEXT | {"pattern": "b"}), [{"x": "abc"}], [{"x": "ac"}]),
    "disjoint oneOf": ({"oneOf": KINDS}, [{"kind": "b", "n": 1}], [{"kind": "c", "n": 1}]),
    "beside anyOf": ({"type": "integer", "anyOf": [{"maximum": 1}, {"minimum": 9}]}, [0, 10], [5]),
    "no type": ({"minimum": 3}, [3], [2]),
    "a reference": ({"$ref": "#/$defs/word", "type": "string", "description": "A word."}, ["ab"], ["a1"]),
    "required but not listed": ({"type": "object", "required": ["x"]}, [{"x": 1}], [{}]),
    "a format with a length": (TEXT | {"format": "email", "maxLength": 3}, ["a@b"], []),
    "a record": ({"propertyNames": TEXT, "additionalProperties": NUMBER}, [{"x": 1}], [{"x": "y"}]),
    "names by a pattern": ({"patternProperties": {"^x-": NUMBER}}, [{"x-a": 1}], [{"x-a": "y"}]),
    "multiples": (NUMBER | {"multipleOf": 5, "minimum": 0, "maximum": 99}, [95], [7]),
}
REFUSED = {
    "not": NUMBER | {"not": {"const": 1}},
    "if": {"if": NUMBER, "then": {"minimum": 1}},
    "oneOf": {"oneOf": [NUMBER, {"type": "number"}]},
    "allOf": {"allOf": [NUMBER, {"minimum": 1}]},
    "uniqueItems": {"type": "array", "items": {"type": "array", "uniqueItems": True}},
    "multipleOf": {"type": "number", "multipleOf": 0.5},
    "maxLength beside $ref": {"$ref": "#/$defs/word", "maxLength": 2},
    "pattern beside minLength": TEXT | {"pattern": "a", "minLength": 3},
    r"pattern \bx": TEXT | {"pattern": r"\bx"},
    "no value is valid": {"enum": [1], "minimum": 2},
}


def grammar_of(tools=(), output=None, **options):
    from vllm.config import StructuredOutputsConfig
    from vllm.sampling_params import StructuredOutputsParams

    from v41.plugin.api.chat.grammar import constrain

    output = None if output is None else StructuredOutputsParams(json=output)
    return constrain(ChatRequest([], list(tools), **options), output, "auto", StructuredOutputsConfig())[0]


def allows(grammar, text):
    import xgrammar

    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), cache_enabled=False)
    compiled = compiler.compile_structural_tag(grammar.structural_tag)
    matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
    return matcher.accept_string(text) and matcher.is_terminated()


def strict_tool(argument):
    return Tool("f", parameters=schema(a=argument) | DEFINITIONS, strict=True)


@pytest.mark.parametrize("name", ENFORCED)
def test_a_strict_tools_grammar_allows_the_valid_and_no_other(name):
    argument, valid, invalid = ENFORCED[name]
    grammar = grammar_of([strict_tool(argument)], tool_choice="required")
    for value in [*valid, *invalid]:
        assert allows(grammar, calls(invoke("f", a=value))) == (value in valid), value


@pytest.mark.parametrize("words", REFUSED)
def test_what_no_grammar_enforces_is_refused_with_its_tool_and_keyword(words):
    with pytest.raises(ApiError) as refusal:
        grammar_of([strict_tool(REFUSED[words])])
    assert "tool 'f'" in refusal.value.message and words in refusal.value.message


def test_a_name_that_is_no_identifier_passes_a_forced_call():
    grammar = grammar_of([Tool("f", parameters=schema(**{"-i": {}, "a": TEXT}))], tool_choice="required")
    assert allows(grammar, calls(invoke("f", **{"-i": True, "a": "x"})))


def test_no_grammar_allows_endless_whitespace():
    tool, output = strict_tool(schema(x=NUMBER)), schema(x=NUMBER)
    call = calls(invoke("f", a={"x": 1})).replace('{"x"', '{@"x"')
    for grammar, text in [
        (grammar_of(output=output), '{@"x": 1}'),
        (grammar_of([tool], output), '{"x":@1}'),
        (grammar_of([tool]), call),
        (grammar_of([Tool("f")], tool_choice="required"), call),
    ]:
        assert allows(grammar, text.replace("@", "\n    ")) and not allows(grammar, text.replace("@", " " * 100))


def ask(server, model, reply, path="/v1/chat/completions", **fields):
    model.say(reply)
    body = {"prompt": "Go."} if path == "/v1/completions" else {"messages": [{"role": "user", "content": "Go."}]}
    return server.http.post(path, json=body | {"max_tokens": 200} | fields)


def output(value, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "o", "schema": schema(a=value), "strict": strict}}


@pytest.mark.parametrize(
    ("value", "valid", "invalid"),
    [
        (TEXT | {"pattern": "b"}, 'a\n"b"', '"ac"}'),
        (REFUSED["allOf"], 2, "0}"),
        (REFUSED["allOf"], 2, " " * 100 + "2}"),
    ],
)
def test_json_alone_may_have_what_only_llguidance_enforces(agent_server, model, value, valid, invalid):
    answer = json.dumps({"a": valid})
    response = ask(agent_server, model, f"Hm.</think>{answer}", response_format=output(value))
    assert response.status_code == 200, response.text
    assert response.json()["choices"][0]["message"]["content"] == answer
    assert FORBIDDEN in ask(agent_server, model, f'Hm.</think>{{"a": {invalid}', response_format=output(value)).text


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
@pytest.mark.parametrize("stream", [False, True])
def test_an_output_that_is_not_strict_is_checked_when_it_is_finished(agent_server, model, path, stream):
    thinking, value = "Hm.</think>" * ("chat" in path), REFUSED["not"]
    for number, is_valid in ((2, True), (1, False)):
        reply = f'{thinking}{{"a": {number}}}'
        response = ask(agent_server, model, reply, path, response_format=output(value, strict=False), stream=stream)
        assert ("schema rejects" not in response.text) == is_valid
        assert ('"finish_reason":"stop"' in response.text) == is_valid
    response = ask(agent_server, model, "", path, response_format=output(value), stream=stream)
    assert response.status_code == 400 and "keyword not" in response.text


def test_a_call_that_escapes_the_grammar_inside_thinking_is_checked(agent_server, model):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema(a=NUMBER), "strict": True}}]
    for stream in (False, True):
        text = ask(agent_server, model, "Hm." + invoke("f", a="words"), tools=tools, stream=stream).text
        assert "the schema of 'f' rejects its arguments" in text and '"finish_reason":"tool_calls"' not in text
