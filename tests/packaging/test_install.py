"""pip, a new environment outside the checkout, then the page and a chat. These need `--install`."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest

pytestmark = pytest.mark.install

START_SECONDS = 900  # Only a bound on a hang: the first start installs vLLM.
REPLY_SECONDS = 300
REPLY_TOKENS = 8


def wheel(root, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=root, check=True)
    return next(folder.glob("*.whl"))


def git_url(root, folder):
    """The checkout's git URL, which installs the last commit and not the working tree."""
    return f"git+{root.as_uri()}"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep these 8 GB


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until_healthy(server, client):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            client.get("/health").raise_for_status()
            return
        except httpx.HTTPError:
            time.sleep(1)
    pytest.fail(f"the server did not come up; its exit status is {server.poll()}")


@pytest.mark.parametrize("source", [wheel, git_url])
def test_pip_install_is_enough_to_chat(source, folder, pytestconfig):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VLLM_"))}
    own_folders = {"V41_CACHE_DIR": str(folder / "cache"), "XDG_STATE_HOME": str(folder / "state")}
    outside = {"cwd": folder, "env": environment | own_folders}
    subprocess.run([sys.executable, "-m", "venv", "environment"], check=True, **outside)
    programs = folder / "environment/bin"
    subprocess.run([programs / "pip", "install", source(pytestconfig.rootpath, folder)], check=True, **outside)

    port = free_port()
    serve = [programs / "v41", "serve", "--demo", "--device", "cpu", "--port", str(port)]
    offline = subprocess.run([*serve, "--offline"], capture_output=True, text=True, timeout=START_SECONDS, **outside)
    assert offline.returncode == 1
    assert "pip install --no-deps --require-hashes" in offline.stderr

    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=REPLY_SECONDS, trust_env=False)
    with client, subprocess.Popen(serve, **outside) as server:
        try:
            wait_until_healthy(server, client)
            page = [client.get(path) for path in ("/", "/v41/page/main.js", "/v41/page/style.css")]
            chat = {"model": "deepseek-v4.1-flash", "messages": [{"role": "user", "content": "Hello"}]}
            reply = client.post("/v1/chat/completions", json=chat | {"max_tokens": REPLY_TOKENS, "ignore_eos": True})
        finally:
            server.send_signal(signal.SIGTERM)
    assert all(file.is_success for file in page) and "<title>v41</title>" in page[0].text
    assert reply.status_code == 200, reply.text
    assert reply.json()["usage"]["completion_tokens"] == REPLY_TOKENS
    assert server.returncode == 0
