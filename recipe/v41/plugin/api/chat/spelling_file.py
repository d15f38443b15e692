"""Spellings on disk. A line is a CRC-32 of its rest, a key and the JSON, with a space between them.

Losing one costs a prefill and nothing else, so a line that is damaged is skipped, and a failed write only logged.
"""

import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from v41.settings.machine import MIB
from v41.settings.whole_file import write_whole

logger = logging.getLogger(__name__)

_NAME = "spellings-v1.txt"
_CAPACITY_BYTES = 32 * MIB


class SpellingFile:
    def __init__(self, state_dir: Path, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        self._path = state_dir / _NAME
        self._capacity_bytes = capacity_bytes
        self._has_warned = False

    def read(self) -> Iterator[tuple[str, str]]:
        """Keys and spellings, oldest first."""
        try:
            lines = self._last_bytes(self._capacity_bytes).split(b"\n")
        except FileNotFoundError:
            return
        except OSError as error:
            self._warn(error)
            return
        for checksum, _, rest in (line.partition(b" ") for line in lines):
            if checksum == _checksum(rest) and rest.isascii():
                key, _, spelling = rest.decode().partition(" ")
                yield key, spelling

    def append(self, key: str, spelling: str) -> None:
        rest = f"{key} {spelling}".encode("ascii")
        try:
            with open(self._path, "ab", opener=_for_the_owner) as file:
                file.write(b"\n" + _checksum(rest) + b" " + rest)  # the break first, in case the last write was torn
                is_full = file.tell() > self._capacity_bytes
            if is_full:
                self._drop_older_half()
        except OSError as error:
            self._warn(error)

    def _drop_older_half(self) -> None:
        write_whole(self._path, self._last_bytes(self._capacity_bytes // 2), private=True)

    def _last_bytes(self, count: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - count))
            return file.read(count)

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s: %s. After a restart, fewer snapshots may match.", self._path, error.strerror)


def _checksum(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)


def _for_the_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)  # it holds parts of conversations
