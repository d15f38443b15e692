"""`ensure_vllm` in real environments that lack vLLM, with a stand-in for its wheel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
from uv import find_uv_bin

import v41
from tests.packaging.wheels import write_lock, write_wheel

PROGRAM = """
import logging, pathlib, subprocess, sys
from v41.errors import FaultError
from v41.plugin.launcher import install

logging.basicConfig(level="INFO")
install.LOCK_FILE = pathlib.Path("vllm.lock").absolute()
try:
    install.ensure_vllm(offline="--offline" in sys.argv)
except FaultError as error:
    sys.exit(f"fault: {error}")
import vllm
print(vllm.VERSION, flush=True)
subprocess.run([sys.executable, "-c", "import vllm; print(vllm.VERSION)"])
"""
PINNED_HERE_AND_IN_A_CHILD = "9.9\n9.9\n"


def make_environment(folder, *options):
    subprocess.run([sys.executable, "-m", "venv", *options, folder], check=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def python_with_pip(tmp_path_factory):
    return make_environment(tmp_path_factory.mktemp("environment"))


class Machine:
    def __init__(self, folder, python):
        self.folder, self.python = folder, python
        self.cache = folder / "my cache"
        self.packages = folder / "packages"
        self.packages.mkdir()
        for package in (v41, filelock):
            (self.packages / package.__name__).symlink_to(Path(package.__file__).parent)
        self.environment = os.environ | {"V41_CACHE_DIR": str(self.cache), "PYTHONPATH": str(self.packages)}
        write_lock(folder / "vllm.lock", write_wheel(folder / "wheels", "vllm", "9.9"))

    def preinstall(self, version):
        shutil.unpack_archive(write_wheel(self.folder / "others", "vllm", version), self.packages, "zip")

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [self.python, "-c", PROGRAM, *arguments], cwd=self.folder, env=self.environment, **pipes
        )

    def run(self, *arguments):
        return self.start(*arguments).communicate()


@pytest.fixture
def machine(tmp_path, python_with_pip):
    return Machine(tmp_path, python_with_pip)


def test_the_pinned_version_is_used_as_it_is(machine):
    machine.preinstall("9.9")
    assert machine.run() == (PINNED_HERE_AND_IN_A_CHILD, "")
    assert not machine.cache.exists()


def test_another_version_is_shadowed_and_the_install_is_kept(machine):
    machine.preinstall("1.0")
    output, log = machine.run()
    assert output == PINNED_HERE_AND_IN_A_CHILD, log
    assert "needs vLLM 9.9, and this environment has 1.0" in log
    assert machine.run("--offline") == (PINNED_HERE_AND_IN_A_CHILD, "")


@pytest.mark.parametrize("uv", ["with uv", "without uv"])
def test_an_environment_without_pip(tmp_path, uv):
    machine = Machine(tmp_path, make_environment(tmp_path / "environment", "--without-pip"))
    machine.environment["PATH"] = str(tmp_path)
    if uv == "with uv":
        (tmp_path / "uv").symlink_to(find_uv_bin())
    output, log = machine.run()
    assert output == PINNED_HERE_AND_IN_A_CHILD, log


def test_offline_prints_a_command_that_works(machine):
    output, log = machine.run("--offline")
    assert (output, machine.cache.exists()) == ("", False)
    subprocess.run(log.splitlines()[-1], shell=True, check=True)
    assert machine.run("--offline") == (PINNED_HERE_AND_IN_A_CHILD, "")


def test_a_wheel_with_another_hash_is_refused_and_leaves_nothing(machine):
    write_wheel(machine.folder / "wheels", "vllm", "9.9", source="# changed")
    output, log = machine.run()
    assert output == ""
    assert "DO NOT MATCH THE HASHES" in log
    assert "fault: could not install vLLM" in log
    assert not any(path.is_dir() for path in machine.cache.iterdir())


def test_two_at_once_install_once_and_clear_up_after_a_killed_one(machine):
    (machine.cache / "vllm-9.9.partial-1/packages").mkdir(parents=True)
    with filelock.FileLock(machine.cache / "vllm-9.9.lock"):
        servers = [machine.start(), machine.start()]
        for server in servers:
            assert any("waiting for another process" in line for line in server.stderr)
    outputs, logs = zip(*(server.communicate() for server in servers), strict=True)
    assert outputs == (PINNED_HERE_AND_IN_A_CHILD,) * 2
    assert "".join(logs).count("Successfully installed") == 1
    assert [path.name for path in machine.cache.iterdir() if path.is_dir()] == ["vllm-9.9"]


def test_a_cache_that_cannot_be_written_is_named(machine):
    machine.cache.touch()
    assert "V41_CACHE_DIR moves that folder" in machine.run()[1]
