"""Detects a process of the server that has died silently, or been stopped by a signal.

Such a process is the cause of whatever the others go on to report: they see only a lost connection, or nothing.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

STOPPED_SECONDS = 10  # a profiler stops a process for a moment


class Liveness:
    """A registry of the server's processes: a folder with a link for each, named by its pid."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stopped_since: dict[int, float] = {}

    def register(self, role: str) -> None:
        """Registers this process under `role`. A process with two roles keeps the first."""
        with suppress(FileExistsError):
            (self._folder / str(os.getpid())).symlink_to(role)  # a link, as it is written whole or not at all

    def unregister(self) -> None:
        """Unregisters this process, before an exit that is intended or has been reported."""
        (self._folder / str(os.getpid())).unlink(missing_ok=True)

    def failure(self) -> str | None:
        """Describes a registered process that is dead or stopped, if any. The launcher asks several times a second."""
        for entry in self._folder.iterdir():
            if trouble := self._trouble(int(entry.name)):
                with suppress(FileNotFoundError):  # it has unregistered since
                    return f"{entry.readlink()} {trouble}"
        return None

    def _trouble(self, pid: int) -> str | None:
        try:
            process = psutil.Process(pid)
            # A dying process gives up its memory before its sockets, so this shows before any other can notice.
            status = process.status() if process.memory_info().vms else psutil.STATUS_DEAD
        except psutil.NoSuchProcess:
            status = psutil.STATUS_DEAD
        if status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
            return "was killed, or crashed. `dmesg` shows whether that was for lack of memory."
        if status != psutil.STATUS_STOPPED:
            self._stopped_since.pop(pid, None)
        elif time.monotonic() - self._stopped_since.setdefault(pid, time.monotonic()) > STOPPED_SECONDS:
            return f"has been stopped by a signal for {STOPPED_SECONDS} s."
        return None
