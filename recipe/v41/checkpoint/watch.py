"""Notices that a model file has changed under a running server."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from v41.errors import FaultError


@dataclass
class WatchedFile:
    """A file as it was before the server read it. Linux sets the times before a write's bytes can be read."""

    path: Path
    content: tuple[int, int]  # the size and the modification time
    attributes: tuple[int, int, int, int]  # the mode, the owner, the group and the number of links
    status_changed: int  # ctime, which no copying tool can set back

    @staticmethod
    def of(path: Path) -> "WatchedFile":
        try:
            status = os.stat(path)
        except OSError as error:
            raise _fault(path, f"can no longer be found ({error.strerror})") from None
        attributes = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
        return WatchedFile(path, (status.st_size, status.st_mtime_ns), attributes, status.st_ctime_ns)

    def check(self) -> None:
        """Raises if the content may have changed. New permissions, a new owner or a new hard link are harmless."""
        now = WatchedFile.of(self.path)
        is_unexplained = now.status_changed != self.status_changed and now.attributes == self.attributes
        if now.content != self.content or is_unexplained:
            raise _fault(self.path, "has changed")
        self.attributes, self.status_changed = now.attributes, now.status_changed


def check_unchanged(files: Iterable[WatchedFile]) -> None:
    for file in files:
        file.check()


def _fault(path: Path, event: str) -> FaultError:
    return FaultError(
        f"The model file {path} {event} since the server started. Nothing that was computed from a changed file has "
        "been answered or stored. Check the files with `v41 verify` before you serve them again."
    )
