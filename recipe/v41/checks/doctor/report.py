"""Gathers what a bug report needs. It reads no log, snapshot or trace, so no prompt can get into it."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import psutil

from v41 import __version__
from v41.settings.environment import names_with_prefix

FORMAT, VERSION = "v41-report", 1

_PACKAGES = (
    "torch",
    "vllm",
    "cuda-bindings",
    "nvidia-cuda-nvrtc-cu12",
    "nvidia-nccl-cu12",
    "nvidia-ml-py",
    "gguf",
    "huggingface-hub",
    "numpy",
    "transformers",
    "xgrammar",
)
_VARIABLE_PREFIXES = ("VLLM_", "V41_", "CUDA_", "NCCL_", "PYTORCH_", "OMP_")
_SECRET_NAME = re.compile(r"KEY|SECRET|PASS|AUTH|CRED|URL|ENDPOINT|(?:^|_)TOKEN(?:$|_)")
_HIDDEN = "[hidden]"
_LOG_LINES = 40


def run_command(arguments: Sequence[str], seconds: float) -> dict[str, Any]:
    """`v41 ARGUMENTS --json` in a process of its own, so that a crash or a hang is recorded and ends nothing else."""
    command = [sys.executable, "-P", "-m", "v41", *arguments, "--json"]
    started = time.monotonic()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        status: int | str
        try:
            output, log = process.communicate(timeout=seconds)
            status = process.returncode
        except subprocess.TimeoutExpired as timeout:
            output, log, status = timeout.stdout or b"", timeout.stderr or b"", f"stopped after {seconds:g} s"
        finally:
            _kill_tree(process)
    try:
        result = json.loads(output)
    except ValueError:
        result = output.decode(errors="replace") or None
    return {
        "command": " ".join(["v41", *arguments]),
        "exit": status,
        "seconds": round(time.monotonic() - started, 1),
        "result": result,
        "log": log.decode(errors="replace").splitlines()[-_LOG_LINES:],
    }


def versions() -> dict[str, str | None]:
    system = {"v41": __version__, "python": platform.python_version(), "system": platform.platform()}
    return system | {name: _version_of(name) for name in _PACKAGES}


def variables() -> dict[str, str]:
    """The environment variables that steer v41 or its libraries, with secret values hidden."""
    names = [name for prefix in _VARIABLE_PREFIXES for name in names_with_prefix(prefix)]
    return {name: _HIDDEN if _SECRET_NAME.search(name) else os.environ[name] for name in names}


def scrubbed(value: Any, secrets: Collection[str]) -> Any:
    """`value` with the secrets taken out of every string, and ~ for the user's home."""
    if isinstance(value, dict):
        return {key: scrubbed(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in sorted(secrets, key=len, reverse=True):
        value = value.replace(secret, _HIDDEN)
    home = os.path.expanduser("~").rstrip("/")
    return value.replace(f"{home}/", "~/") if home else value


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _kill_tree(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                member.kill()
