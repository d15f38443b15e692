"""Claude Code, Codex, opencode and two JavaScript SDKs themselves. docs/clients.md says how to run these."""

import os
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

from tests.data_files import VISION_DIR
from tests.plugin.agents.isolation import run_isolated
from tests.plugin.agents.real_clients import AFTER, BEFORE, ClaudeCode, Codex, Opencode
from tests.plugin.agents.scripted_model import calls, invoke
from tests.plugin.agents.shared_server import CONTEXT, KEY
from tests.plugin.server.harness import MODEL

PACKAGES = os.environ.get("V41_TEST_CLIENTS")
pytestmark = pytest.mark.skipif(not PACKAGES, reason="set V41_TEST_CLIENTS to the folder of the agents' npm packages")

ONE_PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000d4944415478da6364f8cf500f00038601805a347d6b0000000049454e44ae426082"
)


@pytest.fixture(params=[ClaudeCode, Codex, Opencode])
def agent(request, agent_server, tmp_path):
    return request.param(Path(PACKAGES).absolute(), agent_server, tmp_path)


def is_the_task(prompt):
    """As against a request on the side, such as for a title."""
    return "## Tools" in prompt


def script(model, *replies):
    remaining = iter(replies)
    model.answer_with(
        lambda prompt: next(remaining, "</think>Off script.") if is_the_task(prompt) else "</think>Aside."
    )


def assert_answers(run, text):
    assert run.returncode == 0, run.stderr
    assert text in run.stdout


def test_it_reads_edits_and_answers_and_each_turn_continues_the_last(agent, model):
    script(
        model,
        f"I should read it.\n</think>Let me look. {agent.read()}",
        f"Now the edit.</think>{agent.edit()}",
        "That is all.</think>The greeting is changed.",
        "Be polite.</think>You are welcome.",
    )
    assert_answers(agent.run("Change the greeting."), "The greeting is changed.")
    assert agent.file.read_text() == f"{AFTER}\n"
    assert_answers(agent.run("Thanks.", resume=True), "You are welcome.")

    turns = [turn for turn in model.turns if is_the_task(turn.text)]
    assert len(turns) == 4
    assert BEFORE in turns[1].text.rpartition("<tool_result>")[2]
    assert_cache_is_kept(agent.server, model, turns)


def assert_cache_is_kept(server, model, turns):
    model.assert_each_continues_the_last(turns)
    recent = {request["prompt_tokens"]: request for request in server.http.get("/v41/status").json()["recent_requests"]}
    for earlier, later in pairwise(turns):
        assert recent[len(later.prompt)]["cached_tokens"] >= len(earlier.prompt)


def test_it_asks_again_after_a_broken_call(agent, model):
    script(model, "Hm.</think>" + calls("read the file"), "Hm.</think>A second try.")
    assert_answers(agent.run("Hello."), "A second try.")


def test_it_gets_an_answer_from_a_turn_that_ends_inside_thinking(agent, model):
    script(model, "Only a thought.<｜end▁of▁sentence｜>And the answer.")
    assert_answers(agent.run("Hello."), "And the answer.")


def test_it_knows_a_prompt_that_is_too_long(agent, model):
    model.answer_with(lambda prompt: "Hm.</think><summary>Noted.</summary>")
    # A token a byte, so the agent's own estimate is far too low, and it does not compact beforehand.
    # Claude Code would, at two thirds of the context, so its earlier message is shorter.
    shares = (0.4, 0.56) if isinstance(agent, ClaudeCode) else (0.6, 0.37)
    large, too_much = (rune * int(CONTEXT * share / 3) for rune, share in zip("ᚠᚢ", shares, strict=True))
    for task, resume in (("Hello.", False), (large, True)):
        assert_answers(agent.run(task, resume), "Noted.")
    logged = len(agent.server.log)
    run = agent.run(too_much, resume=True)
    if isinstance(agent, Codex):  # it ends the turn, and leaves the rest to its user
        assert "ran out of room" in run.stderr
    else:
        assert "Noted." in run.stdout
        assert run.returncode == 0 or isinstance(agent, Opencode)  # its `run` goes on too, but exits 1 for the error
        assert "400 Bad Request" in agent.server.log[logged:]
        assert large not in model.prompt


@pytest.mark.parametrize("agent", [ClaudeCode], indirect=True)
def test_claude_code_keeps_its_prompt_as_it_loads_a_tool_and_reads_an_image(agent, model):
    image = agent.project / "dot.png"
    image.write_bytes(ONE_PIXEL)
    steps = invoke("ToolSearch", query="select:NotebookEdit", max_results=1), invoke("Read", file_path=str(image))
    script(model, *(f"Hm.</think>{calls(step)}" for step in steps), "Hm.</think>A dot.")
    assert_answers(agent.run("Look at dot.png."), "A dot.")
    assert '"name": "NotebookEdit"' in model.prompt and len(model.turns[-1].images) == 1
    model.assert_each_continues_the_last()


def test_an_image_reaches_the_model_and_the_cache_is_kept(agent, model):
    image = Path(shutil.copy(VISION_DIR / "tall.png", agent.project))
    script(model, f"Hm.</think>{agent.view(image)}", "Hm.</think>Stripes.", "Hm.</think>You are welcome.")
    assert_answers(agent.run("Look at tall.png."), "Stripes.")
    assert_answers(agent.run("Thanks.", resume=True), "You are welcome.")
    turns = [turn for turn in model.turns if is_the_task(turn.text)]
    (*seen, with_patches), (*seen_again, again_with_patches) = (*turns[1].images, *turns[2].images)
    assert (seen, with_patches, again_with_patches) == (seen_again, True, False)
    assert_cache_is_kept(agent.server, model, turns)


@pytest.mark.parametrize("agent", [ClaudeCode], indirect=True)
def test_claude_code_reads_a_pdf_and_goes_on(agent, model):
    from matplotlib.figure import Figure

    Figure().savefig(pdf := agent.project / "report.pdf")
    reading = calls(invoke("Read", file_path=str(pdf)))
    script(model, f"Hm.</think>{reading}", "Hm.</think>I cannot read it.", "Hm.</think>You are welcome.")
    assert_answers(agent.run("Read report.pdf."), "I cannot read it.")
    assert_answers(agent.run("Thanks.", resume=True), "You are welcome.")
    assert "[Unsupported document type: application/pdf]" in model.prompt
    assert_cache_is_kept(agent.server, model, [turn for turn in model.turns if is_the_task(turn.text)])


SDKS = (
    *("openai-agents", "vercel-openai", "vercel-openai-streamed", "vercel-openai-stateless"),
    *("vercel-deepseek", "vercel-deepseek-streamed"),
)


@pytest.mark.parametrize("sdk", SDKS)
def test_an_sdks_tool_loop_keeps_the_cache(agent_server, model, tmp_path, sdk):
    (tmp_path / "node_modules").symlink_to(Path(PACKAGES, "node_modules").absolute())
    program = shutil.copy(Path(__file__).with_name("sdk_agents.mjs"), tmp_path)
    oslo, rome = (calls(invoke("weather", city=city, days=1)) for city in ("Oslo", "Old Rome"))
    model.say(f"First Oslo.</think>Let me look.{oslo}", f"Now Rome.</think>{rome}", "Both.</think>It is sunny.")
    command = [shutil.which("node"), program, sdk, f"{agent_server.url}/v1", MODEL, KEY]
    assert_answers(run_isolated(command, agent_server.port, tmp_path, {"PATH": "/usr/bin:/bin"}), "It is sunny.")
    assert "<tool_result>Sunny in Old Rome.</tool_result>" in model.prompt
    assert_cache_is_kept(agent_server, model, model.turns)
