"""A child process and everything that it starts, as one thing that can be killed and waited for."""

import ctypes
import logging
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import resource_tracker

import psutil

logger = logging.getLogger(__name__)

_PR_SET_CHILD_SUBREAPER = 36
_REAP_SECONDS = 30  # a killed worker can take a while to hand back its memory


class ProcessTree:
    """Starts a child, which must call `lead_process_tree` before it starts any process of its own."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], stdin: str, shared_fd: int) -> None:
        # Orphans then become our children, so that `kill` can wait for them too.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        self._leader = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, pass_fds=[shared_fd])
        assert self._leader.stdin is not None
        with suppress(BrokenPipeError), self._leader.stdin as pipe:  # an early death shows in `has_ended`
            pipe.write(stdin.encode())

    def has_ended(self) -> bool:
        return self._leader.poll() is not None

    def terminate(self) -> None:
        self._leader.terminate()

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._leader.wait(seconds)

    def kill(self) -> None:
        self._leader.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._leader.pid, signal.SIGKILL)
        self.wait(_REAP_SECONDS)
        _, stuck = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=_REAP_SECONDS)
        for process in stuck:
            logger.warning("Process %d was killed, but has not ended yet.", process.pid)


def lead_process_tree() -> None:
    """Start a process group, which also keeps the terminal's Ctrl-C away: the launcher decides how to stop."""
    # The tracker starts first, outside the group, so that it survives the kill and frees the group's shared memory.
    resource_tracker.ensure_running()
    os.setsid()
