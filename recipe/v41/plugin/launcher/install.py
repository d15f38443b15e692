"""Makes the pinned vLLM importable.

vLLM cannot be a dependency of the package: its own requirements would replace our torch with one that lacks Volta.
So it goes, alone, into v41's cache folder, and the user's environment is never changed.
"""

import importlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock, Timeout

from v41.errors import FaultError
from v41.settings.paths import cache_dir

logger = logging.getLogger(__name__)

LOCK_FILE = Path(__file__).with_name("vllm.lock")


def pinned_version() -> str:
    (version,) = re.findall(r"^vllm==(\S+)", LOCK_FILE.read_text(encoding="utf-8"), re.MULTILINE)
    return str(version)


def ensure_vllm(offline: bool) -> None:
    """Installs the pinned vLLM if needed, for this process and its children. Call it before anything imports vLLM."""
    pinned = pinned_version()
    found = _version_on(sys.path)
    if found == pinned:
        return
    target = cache_dir() / f"vllm-{pinned}"
    if _version_on([str(target)]) != pinned:
        problem = f"v41 needs vLLM {pinned}, and this environment has {found or 'none'}"
        if offline:
            commands = _commands(target, scratch=target.with_name("pip"))
            command_line = " && ".join(map(shlex.join, commands))
            raise FaultError(f"{problem}. --offline forbids installing it; to do that yourself, run:\n{command_line}")
        logger.warning("%s; installing it once, without its dependencies, into %s", problem, target)
        try:
            _install_once(target, pinned)
        except OSError as error:
            raise FaultError(f"cannot install vLLM into {target}: {error}. V41_CACHE_DIR moves that folder.") from None
    sys.path.insert(0, str(target))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
    importlib.invalidate_caches()


def _version_on(path: list[str]) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name="vllm", path=path)), None)


def _install_once(target: Path, pinned: str) -> None:
    """Installs into `target` atomically, however many servers start at once and wherever one is killed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{target}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("waiting for another process that is installing vLLM")
        lock.acquire()
    try:
        if _version_on([str(target)]) != pinned:
            _install(target)
    finally:
        lock.release()


def _install(target: Path) -> None:
    for abandoned in target.parent.glob(f"{target.name}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # The folder is named by pid, since the installer of a killed server may still be writing to its own.
    scratch = Path(f"{target}.partial-{os.getpid()}")
    try:
        for command in _commands(scratch / "packages", scratch=scratch / "pip"):
            if status := subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.__stderr__).returncode:
                raise FaultError(f"could not install vLLM (see above): `{shlex.join(command)}` exited {status}")
        shutil.rmtree(target, ignore_errors=True)
        (scratch / "packages").rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _commands(target: Path, scratch: Path) -> list[list[str]]:
    """The commands that install vLLM. They prefer the tool that made this environment, which knows the user's index."""
    what = ["--no-deps", "--require-hashes", "--only-binary", "vllm", "--target", str(target), "-r", str(LOCK_FILE)]
    if importlib.util.find_spec("pip"):
        return [[sys.executable, "-m", "pip", "install", *what]]
    if uv := shutil.which("uv"):
        return [[uv, "pip", "install", "--python", sys.executable, *what]]
    return [[sys.executable, "-m", "venv", str(scratch)], [str(scratch / "bin/python"), "-m", "pip", "install", *what]]
