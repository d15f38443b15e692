"""The one way in which v41 replaces a file: whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".part"


@contextmanager
def replacing(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary file to fill. One rename publishes it, so a reader or a kill finds the old file or the new.

    A `private` file is for its owner alone. A `durable` one is on the disk before it gets its name.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    partial.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        yield partial
        if durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # RAM is better spent on Engram rows
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_whole(path: Path, content: bytes, *, private: bool = False) -> None:
    """`replacing`, for content that is at hand. Makes the file's folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, private=private) as partial:
        partial.write_bytes(content)
