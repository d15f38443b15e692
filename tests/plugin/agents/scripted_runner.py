"""A vLLM plugin for a test's server: the test chooses the tokens that are sampled, and no model runs."""

import json
import os
import socket
import time
from itertools import chain, repeat
from pathlib import Path

_NAME = "v41_test_script"
_SOCKET = "V41_TEST_SCRIPT_SOCKET"
HOLD = "hold_on_this_pipe"
FORBIDDEN = "the grammar forbids the scripted token"


def script_environment(folder, socket_path):
    """Installs the plugin in `folder`."""
    info = folder / f"{_NAME}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{_NAME} = {_NAME}:plant\n")
    (folder / f"{_NAME}.py").write_text(Path(__file__).read_text())
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "VLLM_PLUGINS": _NAME, _SOCKET: str(socket_path)}


def ask_the_test(request):
    budget = request.sampling.thinking_budget
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[_SOCKET])
        asked = [list(request.prompt), budget and budget.tokens, request.sampling.repetition_penalty]
        asked.append([[image.start, image.stop, image.key.hex(), bool(image.packed)] for image in request.images])
        connection.sendall(json.dumps(asked).encode() + b"\n")
        return json.loads(connection.makefile().readline())


def plant():
    from v41.engine.runner import Runner, StepResult
    from v41.engine.sampling.options import BrokenLogitsError
    from v41.engine.sampling.thinking import AnswerGuard
    from v41.plugin.api import body

    def check_nesting(fields, original=body._check_nesting):
        """Holds the reading of a body up for as long as the test keeps the pipe that it names open."""
        if HOLD in fields:
            Path(fields[HOLD]).read_bytes()
        original(fields)

    body._check_nesting = check_nesting

    class ScriptedRunner:
        def __init__(self):
            self._replies = {}

        def add(self, slot, request):
            *steps, end_of_turn = ask_the_test(request)
            required = request.sampling.required_answer
            self._replies[slot] = chain(steps, repeat(end_of_turn)), required and AnswerGuard(required)

        def remove(self, slot):
            del self._replies[slot]

        def prefill(self, chunk):
            return StepResult()

        def decode(self, drafts, grammar_masks, ahead=False):
            return {slot: self._sample(*self._replies[slot], grammar_masks.get(slot)) for slot in drafts}

        def _sample(self, steps, guard, grammar_masks):
            step = next(steps)
            while isinstance(step, float):
                time.sleep(step)
                step = next(steps)
            if isinstance(step, str):
                return StepResult(failure=BrokenLogitsError(step))
            if grammar_masks is not None:
                words = grammar_masks.reshape(-1, grammar_masks.shape[-1])[0]
                if not int(words[step // 32]) >> step % 32 & 1:
                    return StepResult(failure=BrokenLogitsError(f"{FORBIDDEN} {step}"))
            tokens = [step]
            if guard:
                guard.record(tokens := guard.closing(tokens))
            return StepResult(tokens=tokens)

    Runner.__new__ = lambda *_: ScriptedRunner()
