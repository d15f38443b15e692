"""Builds v41k's host C++ with the system's compiler. Each folder of csrc/v41k/host is a library of its own."""

import ctypes
import hashlib
import platform
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

from v41.errors import FaultError
from v41.settings.paths import cache_dir, host_compiler, resource_dir
from v41.settings.whole_file import replacing

FLAGS = ("-std=c++17", "-O2", "-Wall", "-Wextra", "-pthread")


def host_folder() -> Path:
    return resource_dir("csrc") / "v41k" / "host"


def host_sources(name: str) -> list[Path]:
    return sorted((host_folder() / name).glob("*.cpp"))


def build_host_libraries() -> list[Path]:
    return [_build(folder.name) for folder in sorted(host_folder().iterdir()) if folder.is_dir()]


@cache
def host_library(name: str) -> ctypes.CDLL:
    path = _build(name)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise FaultError(f"cannot load {path}: {error}. Delete it, and it will be built again") from error


def _build(name: str) -> Path:
    # Headers shared with the kernels lie in kernels/. The C library is hashed, as a cache may move to another machine.
    inputs = [*(host_folder() / name).iterdir(), *(host_folder().parent / "kernels").glob("*.h")]
    digest = hashlib.sha256(repr((FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(inputs):
        digest.update(source.read_bytes())
    library = cache_dir() / "host" / f"{name}-{digest.hexdigest()[:24]}.so"
    if not library.exists():
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):
                if not library.exists():  # another rank may have held the lock
                    _compile(name, library)
        except OSError as error:
            raise FaultError(f"cannot build {name} into {library.parent}: {error}") from error
    return library


def _compile(name: str, library: Path) -> None:
    with replacing(library) as partial:
        command = [host_compiler(), *FLAGS, "-shared", "-fPIC", *map(str, host_sources(name)), "-o", str(partial)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise FaultError(f"{command[0]} cannot compile v41k's {name}, which needs C++17:\n{result.stderr}")
