"""`v41 validate` and `v41 chat` against the real server, whose model has random weights."""

import json
import os
import subprocess
import sys

import pytest

from tests.plugin.server.harness import serving
from tests.plugin.server.shared_server import KEY, MAX_MODEL_LEN

CHECKS = ["needle", "ttft", "decode", "turns", "tools", "soak"]  # not concurrency, whose passes are slow on a CPU
SIZES = ["--lengths", 128, "--tokens", 4, "--depths", 0.5, "--prompts", 1, "--follow-ups", 1, "--calls", 1]


@pytest.fixture(scope="module")
def quick_server(synth_dir):
    """The checks send many prompts, which the shared server's two ranks would read in chunks of a few tokens."""
    flags = "--model", synth_dir, "--device", "cpu", "--max-model-len", MAX_MODEL_LEN, "--no-thinking"
    with serving(*flags, key=KEY) as server:
        yield server


def run(server, *arguments):
    command = [sys.executable, "-m", "v41", *map(str, arguments), "--url", server.url]
    return subprocess.run(command, env=os.environ | {"VLLM_API_KEY": KEY}, capture_output=True, text=True)


def test_only_the_checks_of_the_models_skill_fail(quick_server, tmp_path):
    page = tmp_path / "report.html"
    result = run(quick_server, "validate", *CHECKS, *SIZES, "--requests", 8, "--seed", 1, "--json", "--html", page)
    assert result.stderr.endswith("v41: error: the server failed needle, tools\n"), result.stderr
    assert result.returncode == 1
    assert KEY not in result.stdout + result.stderr + page.read_text()

    report = json.loads(result.stdout)
    checks = report["checks"]
    assert (report["server"]["context"], report["server"]["notes"]) == (MAX_MODEL_LEN, [])
    (needle,) = checks["needle"]["rows"]
    assert checks["needle"]["failures"] == [f"128 tokens, depth 50%: the reply is not {needle['expected']}"]
    assert checks["tools"]["failures"] == ["one string: no tool was called"]
    assert 96 < checks["ttft"]["rows"][0]["prompt_tokens"] <= 128
    assert None not in checks["decode"]["summary"]["fresh"]["all"].values()
    assert checks["turns"]["rows"][1]["cached_tokens"] > 64
    assert checks["soak"]["summary"]["cancelled"] == 2
    assert checks["soak"]["summary"]["largest_drift"] is not None


def test_chat(quick_server):
    result = run(quick_server, "chat", "Hello", "--max-tokens", 2, "--temperature", 0)
    assert result.returncode == 0
    assert "2 tokens" in result.stderr
