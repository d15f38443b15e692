import io
import os
import re
import subprocess
import sys

import pytest
from typer.main import get_command

from v41 import __version__
from v41.cli.main import app


def test_version(v41):
    result = v41("--version")
    assert (result.returncode, result.stdout) == (0, f"v41 {__version__}\n")


@pytest.mark.parametrize("arguments", [["--help"], ["switches"], ["serve", "--dry-run"]], ids=" ".join)
def test_light_commands_import_neither_torch_nor_vllm(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "v41", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "vllm"}


@pytest.mark.parametrize(("given", "used"), [("", "PCI_BUS_ID"), ("FASTEST_FIRST", "FASTEST_FIRST")])
def test_cuda_numbers_the_cards_as_nvml_does_unless_told_otherwise(v41, monkeypatch, given, used):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", given)
    v41("--version")
    assert os.environ["CUDA_DEVICE_ORDER"] == used


def test_help_names_no_python_type_and_cuts_nothing(v41, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    commands = [((), get_command(app))]
    for words, command in commands:
        children = getattr(command, "commands", {})
        commands += [((*words, name), child) for name, child in children.items()]
        shown = v41(*words, "--help").stdout
        assert not re.search(r"<(bool|str|int|float|list|path|choice)|…", shown, re.IGNORECASE), shown
        texts = [each.help.partition("\n\n")[0] for each in (*command.params, *children.values()) if each.help]
        assert [text for text in texts if "".join(text.split()) not in "".join(shown.split())] == []
    assert len(commands) > 20


def test_wrong_input_exits_2_with_one_line(v41):
    result = v41("switches", "--phase", "9")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "v41: error: --phase is '9'; it must be one of 2, 3\n"


@pytest.mark.parametrize("arguments", [["serve", "--dry-run"], ["cache", "list"]], ids=" ".join)
def test_tables_print_in_any_locale(v41, monkeypatch, tmp_path, arguments):
    (tmp_path / "config.yaml").write_text("served_model_name: café\nstate_dir: café", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True))
    assert v41(*arguments, "--config", tmp_path / "config.yaml").returncode == 0
    assert rb"caf\xe9" in sys.stdout.buffer.getvalue()


def test_a_fault_exits_1(v41, monkeypatch, tmp_path):
    monkeypatch.setattr("v41.settings.paths._CHECKOUT", tmp_path)
    result = v41("switches")
    assert result.returncode == 1
    assert result.stderr.startswith("v41: error: this copy of v41 is incomplete")
