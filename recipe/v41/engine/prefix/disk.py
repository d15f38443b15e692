"""The cache's copy on disk: written in the background, read on demand, and kept within a size."""

import logging
import os
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from v41.engine.prefix.entry_file import (
    SUFFIX,
    DamagedFileError,
    ForeignFileError,
    Header,
    read_header,
    read_pages,
    write_entry,
)
from v41.engine.prefix.index import Index
from v41.engine.prefix.tree import Entry, Kind
from v41.errors import InputError
from v41.memory.kv.pages import PAGE_TOKENS
from v41.settings.whole_file import PARTIAL_SUFFIX

logger = logging.getLogger(__name__)

_READERS = 8
_OWNER_ONLY = 0o700


@dataclass(frozen=True)
class DiskOptions:
    folder: Path
    limit_bytes: int
    identity: str  # in hexadecimal


@dataclass(frozen=True)
class _Write:
    entry: Entry
    header: Header
    pages: tuple[int, ...]  # held until the write is over


class Disk:
    """The cache's files. One writer thread changes the folder, in order; all else runs on the caller's thread."""

    def __init__(self, options: DiskOptions, index: Index, pool: np.ndarray, snapshot_pages: int) -> None:
        self.limit_bytes = options.limit_bytes
        self.used_bytes = 0
        self._folder, self._identity = options.folder, bytes.fromhex(options.identity)
        self._index, self._pool, self._snapshot_pages = index, pool, snapshot_pages
        self._files: OrderedDict[Entry, Header] = OrderedDict()  # least recently used first
        self._foreign: deque[tuple[Path, int]] = deque()  # (path, size) of other models' files, which are evicted first
        self._writer = ThreadPoolExecutor(1, "snapshot-writer")
        self._batches: deque[tuple[list[_Write], Future[int]]] = deque()
        self._unsettled: set[Entry] = set()
        self._failing = False
        index.on_removal = self._delete
        self._folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        self._folder.chmod(_OWNER_ONLY)
        self._index_files(self._scan())
        self._make_room(0, keep=set())

    @property
    def is_busy(self) -> bool:
        return bool(self._batches)

    def is_writing(self, entry: Entry) -> bool:
        return entry in self._unsettled

    def store(self, entries: Sequence[Entry]) -> None:
        """Marks a conversation as used, and writes what the disk lacks of it, for as far as the limit allows."""
        self._touch(entries)
        keep, batch = set(entries), []
        for entry in entries:
            if entry.on_disk:
                continue
            assert entry.parent is not None
            payload_bytes = self._payload_bytes(entry.kind)
            header = Header(self._identity, entry.parent.name, entry.kind, entry.start, entry.tokens, payload_bytes)
            if not self._make_room(header.file_bytes, keep):
                break
            self._enter(entry, header)
            self._index.hold(entry.pages)
            self._unsettled.add(entry)
            batch.append(_Write(entry, header, entry.pages))
        if batch:
            self._touch(entries)
            self._batches.append((batch, self._writer.submit(self._write, batch)))

    def load(self, entries: Sequence[Entry]) -> bool:
        """Reads each entry into its pages, and removes the damaged ones. Returns whether all were intact."""

        def read(entry: Entry) -> InputError | None:
            try:
                read_pages(self._folder, self._files[entry], [self._pool[page] for page in entry.pages])
            except (DamagedFileError, ForeignFileError) as error:
                return error
            return None

        with ThreadPoolExecutor(_READERS, "snapshot-reader") as readers:
            failures = {entry: error for entry, error in zip(entries, readers.map(read, entries), strict=True) if error}
        _warn_of("damaged", list(failures.values()))
        for entry in failures:
            self._index.remove(entry)
        return not failures

    def settle(self, *, wait: bool) -> None:
        """Records the outcome of the finished writes. With `wait`, it waits for all of them."""
        while self._batches and (wait or self._batches[0][1].done()):
            batch, written = self._batches.popleft()
            for number, write in enumerate(batch):
                self._settle(write, succeeded=number < written.result())

    def close(self) -> None:
        self.settle(wait=True)
        self._writer.shutdown()

    def _touch(self, entries: Sequence[Entry]) -> None:
        """Marks `entries`, ordered as for `Index.touch`, as used. File times carry this over to the next start."""
        stored = [entry for entry in entries if entry.on_disk]
        for entry in reversed(stored):
            self._files.move_to_end(entry)
        for entry in stored[-2:]:
            self._writer.submit(_touch_file, self._folder / self._files[entry].file_name)

    def _settle(self, write: _Write, *, succeeded: bool) -> None:
        entry = write.entry
        self._index.release(write.pages)
        self._unsettled.discard(entry)
        if not entry.on_disk:  # it was deleted meanwhile
            return
        if not succeeded:
            self._leave_disk(entry)
        elif entry.kind is Kind.BLOCK:  # only now, so that a failed write loses nothing that was stored
            self._index.drop_beginnings_of(entry, on_disk_too=True)

    def _write(self, batch: list[_Write]) -> int:
        """Writes a batch, on the writer's thread. Returns how many entries were written."""
        for number, write in enumerate(batch):
            try:
                # A copy, because the running request may be adding rows to a conversation's last page.
                write_entry(self._folder, write.header, b"".join(self._pool[page].data for page in write.pages))
            except OSError as error:
                if not self._failing:
                    logger.warning(
                        "Cannot write snapshots to %s: %s. They stay in RAM only, until writing works again.",
                        self._folder,
                        error.strerror,
                    )
                self._failing = True
                return number
        self._failing = False
        return len(batch)

    def _make_room(self, nbytes: int, keep: set[Entry]) -> bool:
        while self.used_bytes + nbytes > self.limit_bytes:
            if self._foreign:
                path, size = self._foreign.popleft()
                self.used_bytes -= size
                self._writer.submit(_delete_file, path)
                continue
            oldest = next(iter(self._files), None)
            if oldest is None or oldest in keep:  # `keep` was just touched, so nothing older is left
                return False
            self._leave_disk(oldest)
        return True

    def _enter(self, entry: Entry, header: Header) -> None:
        entry.on_disk = True
        self._files[entry] = header
        self.used_bytes += header.file_bytes

    def _leave_disk(self, entry: Entry) -> None:
        if entry.pages:
            self._delete(entry)
        else:
            self._index.remove(entry)

    def _delete(self, entry: Entry) -> None:
        if entry.on_disk:
            entry.on_disk = False
            header = self._files.pop(entry)
            self.used_bytes -= header.file_bytes
            self._writer.submit(_delete_file, self._folder / header.file_name)

    def _payload_bytes(self, kind: Kind) -> int:
        return int(self._pool.shape[1]) * (1 if kind is Kind.BLOCK else self._snapshot_pages)

    def _scan(self) -> list[tuple[Header, float]]:
        """The header and modification time of each intact file. Damaged and half-written files are deleted."""
        found: list[tuple[Header, float]] = []
        damaged: list[InputError] = []
        foreign: list[InputError] = []
        files = [(path, path.stat()) for path in self._folder.iterdir() if path.is_file()]
        for path, status in sorted(files, key=lambda file: file[1].st_mtime):
            if path.suffix == PARTIAL_SUFFIX:
                _delete_file(path)
            if path.suffix != SUFFIX:
                continue
            try:
                header = read_header(path, self._identity)
                if header.payload_bytes != self._payload_bytes(header.kind):
                    raise DamagedFileError(f"{path} has the wrong number of pages")
                found.append((header, status.st_mtime))
            except ForeignFileError as error:
                foreign.append(error)
                self._foreign.append((path, status.st_size))
                self.used_bytes += status.st_size
            except DamagedFileError as error:
                damaged.append(error)
                _delete_file(path)
        _warn_of("damaged", damaged)
        _warn_of("foreign", foreign)
        return found

    def _index_files(self, files: list[tuple[Header, float]]) -> None:
        tree = self._index.tree
        whole_blocks: dict[bytes, Entry] = {}
        headers: dict[Entry, Header] = {}
        for header, modified in sorted(files, key=lambda file: file[0].start):
            parent = whole_blocks.get(header.parent) if header.start else tree.root(header.parent)
            if parent is None or parent.end != header.start:  # useless without the block before it
                _delete_file(self._folder / header.file_name)
                continue
            entry = tree.add(parent, header.kind, header.tokens)
            entry.used, headers[entry] = modified, header
            if entry.kind is Kind.BLOCK and entry.end - entry.start == PAGE_TOKENS:
                whole_blocks[entry.name] = entry
        for entry in reversed(headers):
            assert entry.parent is not None
            entry.parent.used = max(entry.parent.used, entry.used)
        for entry in sorted(headers, key=lambda entry: (entry.used, -entry.start)):
            self._enter(entry, headers[entry])


def _warn_of(fault: str, errors: list[InputError]) -> None:
    if errors:
        others = f", and {len(errors) - 1:,} more" if errors[1:] else ""
        logger.warning("Skipping a %s snapshot file%s: %s.", fault, others, errors[0])


def _touch_file(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _delete_file(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        logger.warning("Cannot delete the snapshot file %s: %s.", path, error.strerror)
