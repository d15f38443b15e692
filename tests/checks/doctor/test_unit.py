"""The systemd unit, and the greeting with which start-up ends."""

import configparser
import json
import shlex
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from v41.cli.main import EXIT_WRONG_INPUT
from v41.plugin.launcher.launch import greeting
from v41.settings.serve import ServeSettings


@pytest.fixture
def unit(pytestconfig):
    return (pytestconfig.rootpath / "scripts/v41.service").read_text()


def test_the_units_command_is_one_that_v41_takes(v41, box, unit, synth_dir):
    parser = configparser.ConfigParser()
    parser.read_string(unit.replace("/models/v4.1", str(synth_dir)))
    service = parser["Service"]
    result = v41(*shlex.split(service["ExecStart"])[1:], "--dry-run", "--json", "--phase=2", "--chunk=64", "--tp=1")
    assert json.loads(result.stdout)["settings"]["state_dir"]["value"] == f"/var/lib/{service['StateDirectory']}"
    assert (service["Restart"], int(service["RestartPreventExitStatus"])) == ("on-failure", EXIT_WRONG_INPUT)


def test_the_unit_waits_for_the_machines_address(unit):
    """A --host that the machine does not have yet is wrong input, after which the unit stays down."""
    parser = configparser.ConfigParser()
    parser.read_string(unit)
    assert all("network-online.target" in parser["Unit"].get(key, "").split() for key in ("Wants", "After"))


@pytest.mark.install
def test_systemd_accepts_the_unit(unit, tmp_path):
    program = shutil.which("true")
    (path := tmp_path / "v41.service").write_text(
        unit.replace("/opt/v41/bin/v41", program).replace("nvidia-smi", program)
    )
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert "v41.service" not in result.stderr


@pytest.mark.parametrize(
    ("options", "url", "reachable"),
    [
        ({}, "http://127.0.0.1:8000/v1", "http://127.0.0.1:8000/v1"),
        ({"host": "0.0.0.0", "api_key": "hunter2"}, "http://0.0.0.0:8000/v1", "http://127.0.0.1:8000/v1"),
        ({"host": "::", "vllm_args": ("--ssl-certfile", "c")}, "https://[::]:8000/v1", "https://[::1]:8000/v1"),
    ],
)
def test_the_greeting_has_a_request_that_a_shell_can_run(options, url, reachable):
    fixed = {"model": "m", "device": "cpu", "tp": 1, "max_model_len": 9, "state_dir": "s", "served_model_name": "it's"}
    text = greeting(ServeSettings(**fixed, **options), SimpleNamespace(summary=lambda: "all resident"))
    where, plan, page, request = text.splitlines()
    assert page.endswith(f" {reachable.removesuffix('v1')}")
    assert (where, plan) == (f"v41 is serving it's at {url}", "Plan: all resident.")
    words = shlex.split(request.removeprefix("Try: "))
    assert words[:2] == ["curl", f"{reachable}/chat/completions"] and json.loads(words[-1])["model"] == "it's"
    assert ("Authorization: Bearer $VLLM_API_KEY" in words) == ("api_key" in options)
    assert "hunter2" not in text
