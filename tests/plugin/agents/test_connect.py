"""`v41 connect`. The real clients' tests show that the settings work."""

import json
import os
import subprocess
import tomllib

import openai
import pytest
from typer.testing import CliRunner

from tests.plugin.agents.shared_server import CONTEXT, KEY
from tests.plugin.server.harness import MODEL, free_port
from v41.cli.main import app
from v41.errors import InputError


def connect(*arguments, key=None):
    result = CliRunner().invoke(
        app, ["connect", *map(str, arguments)], env={"VLLM_API_KEY": key}, catch_exceptions=False
    )
    assert result.exit_code == 0
    assert KEY not in result.output
    return result.stdout


def after_running(lines, key):
    shell = subprocess.run(
        ["sh", "-c", f"{lines}\n/usr/bin/env"], env={"VLLM_API_KEY": key}, capture_output=True, text=True
    )
    return dict(line.split("=", 1) for line in shell.stdout.splitlines())


def test_each_client_gets_what_the_server_says_of_itself(agent_server):
    claude, codex, opencode = (
        connect(name, "--url", f"{agent_server.url}/v1/", key=KEY) for name in ("claude", "codex", "opencode")
    )

    variables = after_running(claude, KEY)
    assert (variables["ANTHROPIC_BASE_URL"], variables["ANTHROPIC_AUTH_TOKEN"]) == (agent_server.url, KEY)
    assert (variables["ANTHROPIC_MODEL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (MODEL, str(CONTEXT))

    codex = tomllib.loads(codex)
    provider = codex["model_providers"][codex["model_provider"]]
    assert (provider["base_url"], provider["env_key"]) == (f"{agent_server.url}/v1", "VLLM_API_KEY")
    assert (codex["model"], codex["model_context_window"]) == (MODEL, CONTEXT)

    provider = json.loads(opencode)["provider"]["v41"]
    assert (provider["options"]["baseURL"], provider["options"]["apiKey"]) == (
        f"{agent_server.url}/v1",
        "{env:VLLM_API_KEY}",
    )
    assert provider["models"][MODEL]["limit"]["context"] == CONTEXT
    assert codex["features"]["view_image"] and "image" in provider["models"][MODEL]["modalities"]["input"]


def test_the_generic_settings_are_all_that_openais_library_needs(agent_server, monkeypatch):
    printed = connect("openai", "--url", agent_server.url, key=KEY)
    for name, value in after_running(printed, KEY).items():
        monkeypatch.setenv(name, value)
    with openai.OpenAI(http_client=openai.DefaultHttpxClient(trust_env=False)) as client:
        assert str(client.base_url) == f"{agent_server.url}/v1/" == f"{os.environ['OPENAI_API_BASE']}/"
        assert client.models.retrieve(os.environ["OPENAI_MODEL"]).id == MODEL
    assert f"Context: {CONTEXT} tokens" in printed


@pytest.mark.parametrize(("key", "word"), [(None, "its key"), ("wrong", "another key")])
def test_a_missing_key_is_named(agent_server, key, word):
    with pytest.raises(InputError, match=word):
        connect("codex", "--url", agent_server.url, key=key)


def test_without_a_server_the_config_stands_in(tmp_path):
    port, config = free_port(), tmp_path / "v41.yaml"
    config.write_text(f"phase: 2\nhost: 0.0.0.0\nport: {port}\nserved_model_name: it's $HOME\n")
    variables = after_running(connect("claude", "--config", config), "")
    assert variables["ANTHROPIC_BASE_URL"] == f"http://127.0.0.1:{port}"
    assert (variables["ANTHROPIC_MODEL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("it's $HOME", "16384")
    assert variables["ANTHROPIC_AUTH_TOKEN"]
    codex = connect("codex", "--config", config)
    assert "env_key" not in codex and "view_image = false" in codex


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "127.0.0.1:port", "http://[", "a b"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(InputError, match="must be an HTTP address"):
        connect("claude", "--url", url)
