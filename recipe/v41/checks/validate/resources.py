"""What a server's processes hold, when they run on this machine."""

from contextlib import suppress
from dataclasses import dataclass

import psutil

from v41.errors import InputError

_MEMORY_GROWTH = 0.05
_SPARE_HANDLES = 8  # pools start their threads on demand, and a closed connection lingers for a moment


@dataclass(frozen=True)
class Holdings:
    memory_bytes: int
    """PSS, so that memory which the ranks share counts once."""
    threads: int
    descriptors: int

    def growth_since(self, earlier: "Holdings") -> list[str]:
        limits = {
            "bytes of memory": (earlier.memory_bytes, self.memory_bytes, earlier.memory_bytes * _MEMORY_GROWTH),
            "threads": (earlier.threads, self.threads, _SPARE_HANDLES),
            "file descriptors": (earlier.descriptors, self.descriptors, _SPARE_HANDLES),
        }
        return [
            f"the server grew from {before:,} to {after:,} {what} after warming up"
            for what, (before, after, allowed) in limits.items()
            if after - before > allowed
        ]


def holdings(pid: int) -> Holdings | None:
    """What a process and its descendants hold, or None if there is no such process."""
    counts = []
    try:
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                counts.append((process.memory_full_info().pss, process.num_threads(), process.num_fds()))
    except psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied:
        raise InputError(f"--pid {pid} is another user's process; run this as that user") from None
    return Holdings(*map(sum, zip(*counts, strict=True))) if counts else None
