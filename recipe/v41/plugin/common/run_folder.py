"""The private temporary folder of one server run, through which its processes also hear of each other's end."""

import fcntl
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from v41.errors import FaultError, InputError

# vLLM's Unix sockets lie in the folder under 36-byte names, and a socket's whole path may have 107 bytes.
_LONGEST_PARENT_PATH = 56
_SHORT_PARENT = "/tmp"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics"

    @property
    def status(self) -> Path:
        """The server's status. Rank 0 writes it while it loads, and the scheduler afterwards."""
        return self.path / "status.json"

    @property
    def plan(self) -> Path:
        """The memory plan that the ranks hold. Rank 0 writes it once it has loaded, before the scheduler starts."""
        return self.path / "plan.json"

    @property
    def description(self) -> Path:
        """What the server serves, and on what. The launcher writes it before it starts the server."""
        return self.path / "description.json"

    @property
    def ready(self) -> Path:
        """A marker that the API server creates just before it takes its first connection."""
        return self.path / "ready"

    @property
    def processes(self) -> Path:
        """The folder in which `Liveness` registers the processes."""
        return self.path / "processes"

    @property
    def _launcher_lock(self) -> Path:
        return self.path / "launcher.lock"

    @property
    def _failure(self) -> Path:
        return self.path / "failure.json"

    @staticmethod
    @contextmanager
    def create() -> Iterator["RunFolder"]:
        """Makes the launcher's folder, and holds a lock in it that the kernel releases however the launcher ends."""
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > _LONGEST_PARENT_PATH:
            parent = _SHORT_PARENT
        with tempfile.TemporaryDirectory(prefix="v41-", dir=parent) as path:
            folder = RunFolder(Path(path))
            folder.metrics.mkdir()
            folder.processes.mkdir()
            with folder._launcher_lock.open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield folder

    def die_with_launcher(self) -> None:
        """For the server's processes: if the launcher is killed, remove the folder and kill the process group."""

        def watch() -> None:
            with suppress(FileNotFoundError), self._launcher_lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
            shutil.rmtree(self.path, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)

        threading.Thread(target=watch, name="launcher-watch", daemon=True).start()

    def report_failure(self, failure: InputError | FaultError) -> None:
        """Leave a message for the launcher to show. The first is kept, as later ones are mostly its consequences."""
        with tempfile.NamedTemporaryFile("w", dir=self.path) as partial, suppress(FileExistsError):
            json.dump({"is_input": isinstance(failure, InputError), "message": str(failure)}, partial)
            partial.flush()
            self._failure.hardlink_to(partial.name)  # whole or not at all

    def reported_failure(self) -> InputError | FaultError | None:
        if not self._failure.exists():
            return None
        report = json.loads(self._failure.read_text())
        return InputError(report["message"]) if report["is_input"] else FaultError(report["message"])
