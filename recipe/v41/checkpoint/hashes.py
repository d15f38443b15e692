"""SHA-256 of large files, in parallel, remembered in the cache folder for as long as a file's size and time hold."""

import errno
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from v41.checkpoint.progress import loading_bar
from v41.errors import FaultError
from v41.settings.paths import cache_dir
from v41.settings.whole_file import write_whole

logger = logging.getLogger(__name__)

_VERSION = 1
_PIECE_BYTES = 8 << 20
_MOST_THREADS = 8


class _Record(BaseModel):
    version: int
    nbytes: int
    modified_ns: int
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


def hash_files(paths: Collection[Path], again: bool = False) -> dict[Path, str]:
    """The SHA-256 of each file. It reads only those whose hash is not cached, or all of them with `again`."""
    hashes = {} if again else {path: sha256 for path in paths if (sha256 := remembered_hash(path))}
    unread = sorted(set(paths) - set(hashes), key=lambda path: path.stat().st_size, reverse=True)
    if not unread:
        return hashes
    lock, abandoned = threading.Lock(), threading.Event()
    total_bytes = sum(path.stat().st_size for path in unread)
    with loading_bar(total_bytes, "Hashing") as advance, ThreadPoolExecutor(_MOST_THREADS) as pool:

        def on_bytes(count: int) -> None:
            if abandoned.is_set():  # or Ctrl-C would wait for the other files
                raise KeyboardInterrupt
            with lock:
                advance(count)

        def hash_one(path: Path) -> str:
            before = path.stat()
            sha256 = digest_of(path, on_bytes).hexdigest()
            remember_hash(path, sha256, before)
            return sha256

        try:
            return hashes | dict(zip(unread, pool.map(hash_one, unread), strict=True))
        finally:
            abandoned.set()


def digest_of(path: Path, on_bytes: Callable[[int], None]) -> "hashlib._Hash":
    digest, piece = hashlib.sha256(), memoryview(bytearray(_PIECE_BYTES))
    try:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(piece):
                digest.update(piece[:count])
                # The release is larger than RAM, and its pages would push out everything else.
                os.posix_fadvise(file.fileno(), file.tell() - count, count, os.POSIX_FADV_DONTNEED)
                on_bytes(count)
    except OSError as error:
        advice = ". `dmesg` shows whether the disk is failing" if error.errno == errno.EIO else ""
        raise FaultError(f"cannot read {path}: {error.strerror}{advice}") from None
    return digest


def remembered_hash(path: Path) -> str | None:
    with suppress(OSError, ValidationError):  # a record that is absent or damaged is made again
        record, status = _Record.model_validate_json(_record_path(path).read_bytes()), path.stat()
        if (record.version, record.nbytes, record.modified_ns) == (_VERSION, status.st_size, status.st_mtime_ns):
            return record.sha256
    return None


def has_changed_since_hashed(path: Path) -> bool:
    return os.path.exists(_record_path(path)) and remembered_hash(path) is None


def remember_hash(path: Path, sha256: str, status: os.stat_result) -> None:
    """Caches a file's hash. `status` is from before the read, so that a change during it voids the record."""
    record = _Record(version=_VERSION, nbytes=status.st_size, modified_ns=status.st_mtime_ns, sha256=sha256)
    target = _record_path(path)
    try:
        write_whole(target, record.model_dump_json().encode())
    except OSError as error:
        logger.warning("cannot remember the hash of %s in %s: %s", path.name, target.parent, error.strerror)


def remember_damage(path: Path, sha256: str) -> None:
    """Records a wrong hash, which retires stored conversations: the damage may lie between a fingerprint's samples."""
    try:
        write_whole(_damage_folder(path) / sha256, b"")
    except OSError as error:
        logger.warning("cannot record the damage in %s: %s. Run `v41 cache clear`", cache_dir(), error.strerror)


def known_damage(paths: Collection[Path]) -> tuple[str, ...]:
    """Every wrong hash that has ever been found in files of these names."""
    return tuple(sorted(record.name for path in paths for record in _damage_folder(path).glob("[0-9a-f]*")))


def _damage_folder(path: Path) -> Path:
    return cache_dir() / "damage-v1" / path.name


def _record_path(path: Path) -> Path:
    return cache_dir() / "hashes" / f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]}.json"
