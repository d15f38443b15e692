"""Whole conversations through the `openai` and `anthropic` clients, on each API, streamed and not."""

import json
from itertools import pairwise

import anthropic
import openai
import pytest

from tests.plugin.agents.apis import TEXT, Answer, Chat, FailedResponse, Messages, Responses, schema
from tests.plugin.agents.scripted_model import Fault, calls, invoke
from tests.plugin.agents.scripted_runner import FORBIDDEN
from tests.plugin.agents.shared_server import CONTEXT
from tests.plugin.server.harness import MODEL

REFUSALS = (openai.APIError, anthropic.APIError, FailedResponse)
READ = calls(invoke("read", path="a.py"))
VERDICT = schema(verdict=TEXT)
FILE = 'def f(x):\n    return "<b>é中\\n</b>" if x > 1 else None\n'


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(params=[Chat, Messages, Responses])
def api(request, agent_server, claude, stream):
    return request.param(agent_server, claude, stream).user("Mend a.py.")


@pytest.fixture
def responses(agent_server, stream):
    return Responses(agent_server, None, stream).user("Mend a.py.")


def test_a_tool_conversation_of_several_turns(api, model):
    model.say(
        "First look.\n</think>I will read both." + calls(invoke("read", path="a.py"), invoke("read", path="b.py")),
        "Now write.</think>" + calls(invoke("write", text=FILE, mode=420, path="a.py")),
        "Done.</think>It is mended.",
        "Easy.</think>You are welcome.",
    )
    answers = [api.ask()]
    api.results("the first file", "the second file")
    answers.append(api.ask())
    api.results("written")
    api.note("The user has little time.")
    answers.append(api.ask())
    answers.append(api.user("Thanks.").ask())

    assert answers == [
        Answer("First look.\n", "I will read both.", [("read", {"path": "a.py"}), ("read", {"path": "b.py"})]),
        Answer("Now write.", "", [("write", {"path": "a.py", "text": FILE, "mode": 420})]),
        Answer("Done.", "It is mended.", []),
        Answer("Easy.", "You are welcome.", []),
    ]
    assert "<tool_result>written</tool_result><｜System｜>The user has little time.<｜Assistant｜>" in model.prompt
    model.assert_each_continues_the_last()
    assert [answer.prompt_tokens for answer in answers] == [len(turn.prompt) for turn in model.turns]
    for earlier, later in pairwise(answers):
        assert later.cached_tokens >= earlier.prompt_tokens - 1


def test_without_tools_a_note_stays_in_its_place_for_good(api, model):
    model.say(*["Hm.</think>Yes."] * 3)
    api.ask(tools=False)
    api.user("And now?").note("Be brief.")
    api.ask(tools=False)
    api.user("And then?").ask(tools=False)
    assert "And now?<｜System｜>Be brief.<｜Assistant｜>" in model.prompt
    model.assert_each_continues_the_last(replies_too=False)


@pytest.mark.parametrize("choice", ["required", "read"])
def test_a_forced_call_follows_free_thinking(api, model, choice):
    model.say(f"Any words at all.</think>{READ}", "Hm.</think>No call.")
    assert api.ask(choice=choice) == Answer("Any words at all.", "", [("read", {"path": "a.py"})])
    api.results("the file")
    with pytest.raises(REFUSALS, match=FORBIDDEN):
        api.ask(choice=choice)


def test_a_named_tool_rules_out_the_others(api, model):
    model.say(f"Hm.</think>{READ}")
    with pytest.raises(REFUSALS, match=FORBIDDEN):
        api.ask(choice="write")


@pytest.mark.parametrize("kind", [Chat, Responses])
def test_allowed_tools_rule_out_the_others_and_leave_the_prompt_alone(agent_server, model, stream, kind):
    def ask(reply, mode, name):
        if kind is Chat:
            choice = {"allowed_tools": {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}}
        else:
            choice = {"mode": mode, "tools": [{"type": "function", "name": name}, {"type": "web_search"}]}
        model.say(f"Hm.</think>{reply}")
        return kind(agent_server, None, stream).user("Go.").ask(tool_choice={"type": "allowed_tools", **choice})

    assert ask("No call.", "auto", "write").text == "No call."
    prompt = model.prompt
    for mode in ("auto", "required"):
        assert ask(READ, mode, "read").calls == [("read", {"path": "a.py"})]
        assert model.prompt == prompt
    for reply, mode in ((READ, "auto"), (READ, "required"), ("No call.", "required")):
        with pytest.raises(REFUSALS, match=FORBIDDEN):
            ask(reply, mode, "write")
    with pytest.raises(openai.BadRequestError, match="'absent', which is not among the tools"):
        ask("", "auto", "absent")


def test_a_completions_suffix_is_filled_in_the_middle(agent_server, model):
    model.say("b")
    assert agent_server.complete("a", suffix="c", ignore_eos=False)["text"] == "b"
    assert model.prompt.endswith("<｜fim▁begin｜>a<｜fim▁hole｜>c<｜fim▁end｜>")


def test_json_output_follows_free_thinking_and_leaves_room_for_calls(api, model):
    model.say(f"Look first.</think>{READ}", 'Any words.</think>{"verdict": "sound"}', 'Hm.</think>{"other": 1}')
    assert api.ask(output=VERDICT).calls == [("read", {"path": "a.py"})]
    api.results("the file")
    assert api.ask(output=VERDICT) == Answer("Any words.", '{"verdict": "sound"}', [])
    with pytest.raises(REFUSALS, match=FORBIDDEN):
        api.user("Again.").ask(tools=False, output=VERDICT)


def test_hidden_thinking_is_free_of_the_grammar(agent_server, model, stream):
    model.say('Any words.</think>{"verdict": "sound"}')
    chat = Chat(agent_server, None, stream).user("Judge.")
    answer = chat.ask(tools=False, output=VERDICT, extra_body={"include_reasoning": False})
    assert answer == Answer("", '{"verdict": "sound"}', [])


@pytest.mark.parametrize("stream", [True])
def test_a_long_argument_streams_in_pieces(api, model):
    start, end = calls(invoke("write", path="a.py", text=FILE + "@" + FILE, mode=0)).split("@")
    model.say([f"Hm.</think>{start}", 0.5, end])
    assert api.ask().calls == [("write", {"path": "a.py", "text": FILE * 2, "mode": 0})]
    so_far = ["".join(api.pieces[:count]) for count in range(len(api.pieces))]
    assert any(text.count("return") == 1 for text in so_far)


def test_a_call_inside_thinking_is_recovered(api, model):
    model.say("I need the file.\n" + invoke("read", path="a.py"))
    assert api.ask().calls == [("read", {"path": "a.py"})]


def test_a_call_beyond_mending_is_reported(api, model):
    model.say("Hm.</think>" + READ[: READ.index(".py")])
    with pytest.raises(REFUSALS, match="it ends inside an argument"):
        api.ask()


def test_a_call_cut_by_the_limit_says_so(api, model):
    model.say("Hm.</think>" + calls(invoke("write", path="a.py", text=FILE * 9, mode=0)))
    assert api.ask(limit=70) == Answer("Hm.", "", [], is_cut=True)


@pytest.mark.parametrize(("kind", "field"), [(Chat, "stop"), (Messages, "stop_sequences"), (Responses, "stop")])
def test_a_stop_string_ends_text_but_no_call(agent_server, claude, model, stream, kind, field):
    model.say("Hm.</think>So." + calls(invoke("write", path="a.py", text=FILE, mode=0)), "Hm.</think>I return it.")
    api, stop = kind(agent_server, claude, stream).user("Mend a.py."), {field: ["return"]}
    assert api.ask(extra_body=stop) == Answer("Hm.", "So.", [("write", {"path": "a.py", "text": FILE, "mode": 0})])
    api.results("written")
    assert api.ask(extra_body=stop) == Answer("Hm.", "I ", [])


@pytest.mark.parametrize("begun", ["It is", [{"type": "text", "text": "It is"}]])
def test_messages_continues_a_reply_that_the_client_has_begun(agent_server, claude, model, stream, begun):
    model.say(" sound.")
    api = Messages(agent_server, claude, stream).user("Judge.")
    api.history.append({"role": "assistant", "content": begun})
    counted = claude.messages.count_tokens(model=MODEL, messages=api.history).input_tokens
    assert api.ask(tools=False) == Answer("", " sound.", [])
    assert model.prompt.endswith("Judge.<｜Assistant｜><think></think>It is")
    assert counted == len(model.turns[0].prompt)


def test_a_fault_in_the_engine_reaches_the_client(api, model):
    model.say(["Hm.</think>So", Fault("the planted fault")])
    with pytest.raises(REFUSALS, match="the planted fault"):
        api.ask()


@pytest.mark.parametrize("stream", [False])
def test_tool_choice_none_keeps_the_prompt(api, model):
    model.say("Hm.</think>One.", "Hm.</think>Two.")
    api.ask()
    api.user("Sum up.").ask(choice="none")
    model.assert_each_continues_the_last()


def test_custom_and_namespaced_tools(responses, model):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /.+/'}
    members = [{"type": "function", "name": "find", "parameters": schema(word=TEXT)}, {"type": "custom", "name": "run"}]
    tools = [
        {"type": "custom", "name": "patch", "description": "Edits files.", "format": grammar},
        {"type": "namespace", "name": "box", "description": "A sandbox.", "tools": members},
    ]
    made = invoke("patch", input=f"BEGIN {FILE}"), invoke("box::find", word="x"), invoke("box::run", input="ls")
    model.say("Hm.</think>" + calls(*made), "Hm.</think>Done.")
    responses.ask(tools=tools)
    patch, find, run = responses.output[1:]
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", f"BEGIN {FILE}")
    assert (find.type, find.namespace, find.name, find.arguments) == ("function_call", "box", "find", '{"word": "x"}')
    assert (run.type, run.namespace, run.name, run.input) == ("custom_tool_call", "box", "run", "ls")
    assert json.dumps(grammar["definition"])[1:-1] in model.prompt
    assert '"name": "box::run"' in model.prompt

    responses.history += [
        {"type": f"{c.type}_output", "call_id": c.call_id, "output": "ok"} for c in (patch, find, run)
    ]
    assert responses.ask(tools=tools).text == "Done."
    model.assert_each_continues_the_last()


def test_count_tokens_counts_the_prompt_that_would_run(claude, model):
    model.say("Hm.</think>Yes.")
    request = {"model": MODEL, "system": "Be kind.", "messages": [{"role": "user", "content": "Hi"}]}
    request |= {"tools": Messages.TOOLS, "thinking": {"type": "adaptive"}}
    claude.messages.create(**request, max_tokens=CONTEXT + 1)  # above the context, as agents send it
    assert claude.messages.count_tokens(**request).input_tokens == len(model.turns[0].prompt)


@pytest.mark.parametrize(
    ("kind", "fields", "effort", "budget"),
    [
        (Chat, {}, 75, None),
        (Chat, {"reasoning_effort": "none"}, None, None),
        (Chat, {"reasoning_effort": "minimal"}, 50, None),
        (Chat, {"reasoning_effort": 33}, 33, None),
        (Chat, {"thinking": {"type": "disabled"}}, None, None),
        (Chat, {"thinking": {"type": "enabled", "budget_tokens": 7}}, 75, 7),
        (Chat, {"reasoning": {"effort": "max", "max_tokens": 9}}, 100, 9),
        (Chat, {"reasoning": {"enabled": False}}, None, None),
        (Chat, {"thinking": False}, None, None),
        (Chat, {"enable_thinking": False}, None, None),
        (Chat, {"enable_thinking": True, "thinking_budget": 5}, 75, 5),
        (Messages, {}, 75, None),
        (Messages, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, None, None),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 2000}}, 75, 2000),
        (Messages, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, 50, None),
        (Messages, {"output_config": {"effort": "medium"}}, 75, None),
        (Responses, {"reasoning": {"summary": "auto"}}, 75, None),
        (Responses, {"reasoning": {"effort": "none"}}, None, None),
        (Responses, {"reasoning": {"effort": "low"}}, 50, None),
        (Responses, {"reasoning": {"effort": "ultra"}}, 100, None),
    ],
)
def test_thinking_as_each_client_spells_it(agent_server, claude, model, kind, fields, effort, budget):
    model.say("Hm.</think>Yes." if effort else "Yes.")
    answer = kind(agent_server, claude, stream=False).user("Well?").ask(tools=False, extra_body=fields)
    assert answer == Answer("Hm." if effort else "", "Yes.", [])
    assert (f"Reasoning Effort: {effort} " in model.prompt) if effort else ("Effort" not in model.prompt)
    assert model.turns[0].thinking_budget == budget
