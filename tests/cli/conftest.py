import logging
import os
import subprocess
import sys

import pytest

from v41.cli.main import main


@pytest.fixture
def v41(monkeypatch, capsys):
    """Runs the command in this process, on a machine without visible GPUs."""
    for name in list(os.environ):
        if name.startswith("VLLM_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
    logger = logging.getLogger("v41")
    monkeypatch.setattr(logger, "propagate", logger.propagate)

    def run(*arguments):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["v41", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(arguments, stop.value.code, *capsys.readouterr())

    yield run
    logger.setLevel(logging.NOTSET)
