"""The real scripts, in a checkout whose packages are tiny stand-ins."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.packaging.wheels import write_lock, write_wheel

COMMAND = """
import json, os, sys
def main():
    import library, vllm
    print(json.dumps({"pid": os.getpid(), "cwd": os.getcwd(), "arguments": sys.argv[1:], "library": library.VERSION}))
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import os, shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    return os.path.basename(shutil.copy("wheels/v41-1-py3-none-any.whl", wheel_directory))
"""


class Checkout:
    def __init__(self, folder, scripts):
        self.outside, self.root = folder, folder / "my checkout"
        shutil.copytree(scripts, self.root / "scripts")
        self.wheels = self.root / "wheels"
        write_wheel(self.wheels, "v41", "1", COMMAND, "[console_scripts]\nv41 = v41:main\n")
        write_lock(self.root / "recipe/v41/plugin/launcher/vllm.lock", write_wheel(self.wheels, "vllm", "1"))
        self.lock_library("1")
        (self.root / "recipe/v41/__init__.py").touch()
        (self.root / "pyproject.toml").write_text(PYPROJECT)
        (self.root / "backend.py").write_text(BACKEND)
        self.environment = os.environ | {"PYTHON": sys.executable}

    def lock_library(self, version):
        write_lock(self.root / "requirements.lock", write_wheel(self.wheels, "library", version))

    def replace_uv(self, script):
        (self.outside / "uv").write_text(f"#!/bin/sh\n{script}\n")
        (self.outside / "uv").chmod(0o755)
        self.environment["PATH"] = f"{self.outside}:{os.environ['PATH']}"

    def start(self, script, *arguments):
        command = [f"my checkout/scripts/{script}", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.outside, env=self.environment, **pipes)

    def run(self, script, *arguments):
        return finish(self.start(script, *arguments))


def finish(process):
    output, log = process.communicate()
    assert process.returncode == 0, log
    return json.loads(output), log


@pytest.fixture
def checkout(tmp_path, pytestconfig):
    return Checkout(tmp_path, pytestconfig.rootpath / "scripts")


def test_with_pip_alone_two_at_once_set_up_once_and_become_v41(checkout):
    checkout.replace_uv("exit 127")
    processes = [checkout.start("v41", "a b", "--json") for _ in range(2)]
    reports, logs = zip(*map(finish, processes), strict=True)
    for process, report in zip(processes, reports, strict=True):
        assert report == {
            "pid": process.pid,
            "cwd": str(checkout.outside),
            "arguments": ["a b", "--json"],
            "library": "1",
        }
    assert "".join(logs).count("installing the locked packages") == 1

    report, log = checkout.run("build_sm70.sh", "--json")
    assert (report["arguments"], log) == (["build", "--arch", "sm_70", "--json"], "")


def test_a_changed_lock_is_installed_and_a_package_cut_short_is_mended(checkout):
    checkout.run("v41")
    (packages,) = checkout.root.glob(".venv/lib/python*/site-packages")
    shutil.rmtree(packages / "vllm")
    (packages / "vllm-1.dist-info/INSTALLER").unlink()
    checkout.lock_library("2")
    assert checkout.run("v41")[0]["library"] == "2"


def test_a_wheel_with_another_hash_stops_set_up(checkout):
    write_wheel(checkout.wheels, "library", "1", source="# changed")
    process = checkout.start("v41")
    output, log = process.communicate()
    assert (process.returncode, output) == (1, "")
    assert "hash" in log.lower().replace(str(checkout.root).lower(), "")


def test_a_signal_stops_the_installer_too(checkout):
    checkout.replace_uv('[ "$1" = --version ] || { echo "installer $$"; exec sleep 600; }')
    process = checkout.start("v41")
    installer = next(int(line.split()[1]) for line in process.stderr if line.startswith("installer "))
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(installer, 0)


def test_an_unsuitable_python_is_named(checkout):
    checkout.environment["PYTHON"] = "false"
    assert "PYTHON is 'false'; it must name a Python from 3.11 to 3.13" in checkout.start("v41").communicate()[1]
