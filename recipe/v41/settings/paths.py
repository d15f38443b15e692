"""Where v41 finds its own files and tools."""

import os
import shutil
from pathlib import Path
from typing import Literal

from v41.errors import FaultError, InputError
from v41.settings.environment import variable

DEMO_FOLDER = "demo"
"""Within the state folder, so that the demo can push out nothing of the real model's."""

_PACKAGE = Path(__file__).resolve().parents[1]
_CHECKOUT = _PACKAGE.parents[1]


def cache_dir() -> Path:
    """The folder for all that v41 can make again. It may not exist yet."""
    if chosen := variable("V41_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(variable("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "v41"


def default_state_dir() -> Path:
    """The folder for what a server learns and keeps for its next start. It may not exist yet."""
    try:
        return Path(variable("XDG_STATE_HOME") or "~/.local/state").expanduser().absolute() / "v41"
    except RuntimeError:
        raise InputError("this user has no home folder for v41's state; pass --state-dir DIR") from None


def user_path(text: str, label: str) -> Path:
    """A path from the command line, made absolute. A quoted ~ reaches us as it was typed."""
    if not text.strip():
        raise InputError(f"{label} is empty; it must be a path")
    try:
        return Path(os.path.abspath(Path(text).expanduser()))
    except RuntimeError:
        raise InputError(f"{label} is {text!r}; it must be a path whose ~ stands for a known user's home") from None


def resource_dir(name: Literal["csrc", "configs"]) -> Path:
    """A top-level folder of the checkout, or the copy of it that the wheel carries inside the package."""
    for parent in (_PACKAGE, _CHECKOUT):
        if (parent / name).is_dir():
            return parent / name
    raise FaultError(f"this copy of v41 is incomplete: {_PACKAGE / name} is missing. Install v41 again.")


def host_compiler() -> str:
    """The path of the system's C++ compiler."""
    chosen = variable("CXX")
    if found := shutil.which(chosen or "c++"):
        return found
    if chosen:
        raise FaultError(f"CXX is {chosen!r}, which is not a program here; it must name a C++ compiler, without flags")
    raise FaultError("there is no C++ compiler: c++ is not on PATH. Install g++ or clang++, or name one in CXX.")
