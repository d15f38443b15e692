"""What a request costs outside the model, at the usual size and at ten times that, on each API.

    python -m tests.plugin.agents.request_cost [--repeats 5] [--strict]

The server is real and the model is scripted, so all of its processes' CPU time and memory are counted.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

from tests.plugin.agents.apis import TEXT, schema
from tests.plugin.agents.scripted_model import (
    ScriptedModel,
    calls,
    invoke,
    real_tokenizer,
    write_checkpoint_with_real_tokenizer,
)
from tests.plugin.agents.scripted_runner import script_environment
from tests.plugin.server.harness import MODEL, serving, wait_until
from v41.settings.machine import MIB

TOOLS, TURNS, RESULT_LINES, REPLY_LINES = 20, 50, 60, 6
SCALES = 1, 10
_DESCRIPTION = "Reads or changes one file of the project, and says what came of it. " * 5


def turns(scale, salt, lines):
    """One instruction, then only calls and their results."""
    for turn in range(round(TURNS * scale)):
        result = "".join(f"    total_{salt} = add(total, {turn * lines + line})\n" for line in range(lines))
        yield f"call{turn}", "I should read the next file.", {"path": f"{salt}/{turn}.py"}, result


def tools(scale, salt, strict, schema_key="parameters"):
    """No two schemas are alike, so that no cache of grammars helps."""
    for number in range(round(TOOLS * scale)):
        parameters = schema(path=TEXT, text=TEXT)
        parameters["properties"] |= {f"option_{salt}_{number}": TEXT}
        yield {"name": f"tool{number}", "description": _DESCRIPTION, schema_key: parameters, "strict": strict}


def chat(scale, salt=0, strict=False, lines=RESULT_LINES):
    messages = [{"role": "user", "content": "Go."}]
    for name, thought, arguments, result in turns(scale, salt, lines):
        call = {"id": name, "type": "function", "function": {"name": "tool0", "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "reasoning": thought, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": name, "content": result})
    listed = [{"type": "function", "function": tool} for tool in tools(scale, salt, strict)]
    return {"model": MODEL, "messages": messages, "tools": listed}


def messages(scale, salt=0, strict=False, lines=RESULT_LINES):
    history = [{"role": "user", "content": "Go."}]
    for name, thought, arguments, result in turns(scale, salt, lines):
        thinking = {"type": "thinking", "thinking": thought, "signature": "a"}
        call = {"type": "tool_use", "id": name, "name": "tool0", "input": arguments}
        history.append({"role": "assistant", "content": [thinking, call]})
        history.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": result}]})
    listed = list(tools(scale, salt, strict, "input_schema"))
    return {"model": MODEL, "messages": history, "tools": listed, "max_tokens": 8000}


def responses(scale, salt=0, strict=False, lines=RESULT_LINES):
    items = [{"role": "user", "content": "Go."}]
    for name, thought, arguments, result in turns(scale, salt, lines):
        items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
        items.append({"type": "function_call", "call_id": name, "name": "tool0", "arguments": json.dumps(arguments)})
        items.append({"type": "function_call_output", "call_id": name, "output": result})
    listed = [tool | {"type": "function"} for tool in tools(scale, salt, strict)]
    return {"model": MODEL, "input": items, "tools": listed}


APIS = {"/v1/chat/completions": chat, "/v1/messages": messages, "/v1/responses": responses}


def reply(scale):
    """Thinking, text, and a call of the last tool."""
    words = "<p>Some words, and then some more.</p>\n" * round(REPLY_LINES * scale)
    return f"{words}</think>{words}{calls(invoke(f'tool{round(TOOLS * scale) - 1}', path='a.py', text=words))}"


def cpu_seconds(processes):
    """From the scheduler's own count, which is finer than the clock's ticks."""
    tasks = (task for process in processes for task in Path(f"/proc/{process.pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def _status_bytes(processes, name):
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(int(re.search(rf"{name}:\s+(\d+) kB", status)[1]) for status in statuses) * 1024


def measure(server, model, path, repeats, strict):
    """By scale: the tokens of the prompt and of the reply, the least CPU seconds, and the peak bytes above idle."""
    processes, salts = server.processes(), iter(range(2 * repeats + 1))

    def ask(scale):
        model.say(reply(scale))
        content = json.dumps(APIS[path](scale, next(salts), strict) | {"stream": True})
        before = cpu_seconds(processes)
        answer = server.http.post(path, content=content, headers={"content-type": "application/json"})
        assert answer.status_code == 200, answer.text
        wait_until(lambda: server.http.get("/v41/status").json()["state"] == "idle")
        seconds = cpu_seconds(processes) - before
        record = server.http.get("/v41/status").json()["recent_requests"][0]
        assert (record["end"], record["reply_tokens"]) == ("stop", len(model.turns[0].reply)), answer.text[-1000:]
        return seconds

    ask(0.1)  # whatever is made once
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    idle, sizes, seconds = _status_bytes(processes, "VmRSS"), {}, {scale: [] for scale in SCALES}
    for _ in range(repeats):  # by turns, so that a busy spell of the machine falls on both
        for scale in SCALES:
            seconds[scale].append(ask(scale))
            (turn,) = model.turns
            # Of the first alone, as a heap does not shrink again.
            sizes.setdefault(scale, (len(turn.prompt), len(turn.reply), _status_bytes(processes, "VmHWM") - idle))
    return {scale: (*sizes[scale], min(seconds[scale])) for scale in SCALES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", default=list(APIS), help=f"of {', '.join(APIS)}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--strict", action="store_true", help="make the tools strict, so that a grammar is compiled")
    arguments = parser.parse_args()
    model = ScriptedModel(real_tokenizer())
    with tempfile.TemporaryDirectory() as name, model.listening(socket_path := Path(name, "script")):
        checkpoint = write_checkpoint_with_real_tokenizer(Path(name, "model"))
        flags = "--model", checkpoint, "--device", "cpu", "--cache-disk", 0
        env = script_environment(Path(name), socket_path)
        for path in arguments.paths:
            with serving(*flags, env=env) as server:
                usual, large = measure(server, model, path, arguments.repeats, arguments.strict).values()
            for prompt, replied, nbytes, seconds in (usual, large):
                print(f"{path}: {prompt:,} + {replied:,} tokens, {seconds:.3f} s of CPU, {nbytes / MIB:.1f} MiB")
            print(f"{path}: {large[3] / usual[3]:.1f} times the CPU, {large[2] / usual[2]:.1f} times the memory")


if __name__ == "__main__":
    main()
