"""The Dockerfile and compose.yaml, without a container engine: their steps run here, in a folder that stands for /."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
import yaml
from typer.testing import CliRunner

from tests.plugin.server.harness import TIMEOUT_SECONDS, free_port, wait_until
from v41.cli.main import app

ROOT = Path(__file__).resolve().parents[2]
STEPS = re.findall(r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
LAST = dict(STEPS)
VARIABLES = dict(word.split("=") for word in LAST["ENV"].split())
SERVICE = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["v41"]


def health_check(port):
    program, *arguments = json.loads(LAST["HEALTHCHECK"].partition(" CMD ")[2].replace(LAST["EXPOSE"], str(port)))
    assert program == "python"
    return subprocess.run([sys.executable, *arguments], capture_output=True).returncode


def test_all_that_is_copied_exists_and_is_not_ignored():
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    sources = [source for step, words in STEPS if step == "COPY" for source in words.split()[:-1]]
    assert all((ROOT / source).exists() for source in sources)
    assert {Path(source).parts[0] for source in sources} == allowed


def test_the_command_uses_the_port_and_the_volumes_that_compose_gives_it(synth_dir):
    model, *named = SERVICE["volumes"]
    command = [str(synth_dir) if word == model["target"] else word for word in json.loads(LAST["CMD"])]
    assert str(synth_dir) in command and command[command.index("--device") + 1] == "cuda"
    environment = {"XDG_STATE_HOME": VARIABLES["XDG_STATE_HOME"]} | dict.fromkeys(SERVICE["environment"], "a-key")
    flags = "--device=cpu", "--dry-run", "--json", "--max-model-len=1K", "--chunk=64"
    result = CliRunner().invoke(app, [*command, *flags], env=environment, catch_exceptions=False)
    settings = {name: choice["value"] for name, choice in json.loads(result.stdout)["settings"].items()}
    assert (settings["host"], str(settings["port"])) == ("0.0.0.0", LAST["EXPOSE"])
    assert SERVICE["ports"][0].endswith(f":{LAST['EXPOSE']}")
    kept = {settings["state_dir"], VARIABLES["V41_CACHE_DIR"]}
    assert kept == {volume.partition(":")[2] for volume in named} == set(json.loads(LAST["VOLUME"]))


def test_the_health_check_passes_only_a_server_that_is_ready():
    statuses = iter([503, 200])

    class Health(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(next(statuses) if self.path == "/health" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Health) as server:
        threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True).start()
        assert [health_check(server.server_port) for _ in range(2)] == [1, 0]
    assert health_check(server.server_port) == 1


@pytest.mark.install
@pytest.mark.parametrize("command", ["hadolint Dockerfile", "docker-compose config --quiet"])
def test_the_linters_pass(command, tmp_path):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not on PATH")
    environment = os.environ | {"VLLM_API_KEY": "a-key", "V41_MODEL": str(tmp_path)}
    subprocess.run(command.split(), cwd=ROOT, env=environment, check=True)


@pytest.mark.install
def test_the_steps_make_a_server_with_a_page_and_a_chat(tmp_path):
    """It leaves out the two steps that need root. pip finds the locked packages in our own environment."""
    python, folder = tmp_path / "python", None
    subprocess.run([sys.executable, "-m", "venv", python], check=True)
    subprocess.run([python / "bin/pip", "uninstall", "-y", "setuptools"], check=True)  # it would hide the locked one
    (next(python.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VLLM_"))}
    environment |= {name: f"{tmp_path}{value}" if value[0] == "/" else value for name, value in VARIABLES.items()}
    environment |= {"PATH": f"{python}/bin:{os.defpath}", "PIP_NO_INDEX": "1", "VLLM_API_KEY": "a-key"}
    for step, words in STEPS:
        if step == "WORKDIR":
            (folder := tmp_path / words.lstrip("/")).mkdir(parents=True)
        elif step == "COPY":
            *sources, target = shlex.split(words)
            for source in sources:
                (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, folder / target)
        elif step == "RUN" and not words.startswith(("apt-get", "useradd")):
            subprocess.run(words, shell=True, cwd=folder, env=environment, check=True)
    shutil.rmtree(tmp_path / "opt")  # so that the server can run only from what was installed

    port, pocket = free_port(), next(python.glob("lib/*/site-packages/v41/checkpoint/pocket"))
    here = ["--model", pocket, "--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    command = [*json.loads(LAST["ENTRYPOINT"]), *json.loads(LAST["CMD"]), *here]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_SECONDS, trust_env=False)
    with client, subprocess.Popen(command, cwd=folder, env=environment) as server:
        try:
            wait_until(lambda: time.sleep(2) or server.poll() is not None or health_check(port) == 0)
            assert "<title>v41</title>" in client.get("/").text and client.get("/v41/page/main.js").is_success
            chat = {"messages": [{"role": "user", "content": "What is 7 + 8?"}], "temperature": 0, "max_tokens": 64}
            reply = client.post("/v1/chat/completions", json=chat, headers={"x-api-key": "a-key"})
        finally:
            server.send_signal(signal.SIGTERM)
    assert (reply.json()["choices"][0]["message"]["content"], server.returncode) == ("The sum is 15.", 0)
    assert any(tmp_path.glob("var/lib/v41/snapshots/*.kv")) and any(tmp_path.glob("var/cache/v41/*"))
