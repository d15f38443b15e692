"""The cache's copy on disk: written in the background, read on demand, and kept within a size."""

import heapq
import logging
import math
import os
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from v41.engine.prefix.entry_file import DamagedFileError, Header, UnknownFileError, read_pages, write_entry
from v41.engine.prefix.folder import (
    RECORD,
    Record,
    StoredFile,
    files_of,
    in_eviction_order,
    make_folder,
    names_in,
    scan,
    unknown_in_eviction_order,
)
from v41.engine.prefix.identity import Maker
from v41.engine.prefix.index import Index
from v41.engine.prefix.tree import Entry, Kind
from v41.errors import InputError
from v41.memory.kv.pages import PAGE_TOKENS

logger = logging.getLogger(__name__)

_READERS = 8
_OWNER_ONLY = 0o700
_CLOCK_STEP_SECONDS = 2  # of the coarsest file times


@dataclass(frozen=True)
class DiskOptions:
    folder: Path
    limit_bytes: int
    maker: Maker
    unrecorded_identity: str | None = None  # files that have it are adopted, unless another server has done so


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
        self._folder, self._identity = options.folder, options.maker.identity
        self._index, self._pool, self._snapshot_pages = index, pool, snapshot_pages
        # Both are in the order of eviction. The others are files that this server cannot reuse, by their names.
        self._files: OrderedDict[Entry, StoredFile] = OrderedDict()
        self._others: OrderedDict[str, StoredFile] = OrderedDict()
        self._writer = ThreadPoolExecutor(1, "snapshot-writer")
        self._batches: deque[tuple[list[_Write], Future[int]]] = deque()
        self._unsettled: set[Entry] = set()
        self._failing = False
        self._listed_at = -math.inf
        make_folder(self._folder)
        self._folder.chmod(_OWNER_ONLY)
        self._record = Record.read(self._folder)
        self._is_recorded = self._record.makers.get(self._identity) == options.maker
        self._record.makers[self._identity] = options.maker
        if options.unrecorded_identity is not None:
            self._adopt(options.unrecorded_identity)
        self._take_stock()
        index.on_removal = self._delete
        self._make_room(0, keep=set())

    @property
    def is_busy(self) -> bool:
        return bool(self._batches)

    def is_writing(self, entry: Entry) -> bool:
        return entry in self._unsettled

    def store(self, entries: Sequence[Entry]) -> None:
        """Marks a conversation as used, and writes what the disk lacks of it, for as far as the limit allows."""
        self._touch(entries)
        keep, batch, identity = set(entries), [], bytes.fromhex(self._identity)
        for entry in entries:
            if entry.on_disk:
                continue
            assert entry.parent is not None
            payload_bytes = self._payload_bytes(entry.kind)
            header = Header(identity, entry.parent.name, entry.kind, entry.start, entry.tokens, payload_bytes)
            if header.file_name in self._others:  # the same entry, which had lost the block before it
                self._discard(self._others.pop(header.file_name))
            if not self._make_room(header.file_bytes, keep):
                break
            self._enter(entry, StoredFile(header.file_name, header.file_bytes, time.time(), header))
            self._index.hold(entry.pages)
            self._unsettled.add(entry)
            batch.append(_Write(entry, header, entry.pages))
        if batch:
            self._touch(entries)
            self._batches.append((batch, self._writer.submit(self._write, batch)))

    def load(self, entries: Sequence[Entry]) -> bool:
        """Reads each entry into its pages, and removes the damaged ones. Returns whether all were intact."""

        def read(entry: Entry) -> InputError | None:
            header = self._files[entry].header
            assert header is not None
            try:
                read_pages(self._folder, header, [self._pool[page] for page in entry.pages])
            except (DamagedFileError, UnknownFileError) as error:
                return error
            return None

        with ThreadPoolExecutor(_READERS, "snapshot-reader") as readers:
            failures = {entry: error for entry, error in zip(entries, readers.map(read, entries), strict=True) if error}
        _warn_of("a damaged", list(failures.values()))
        for entry in failures:
            self._index.remove(entry)
        return not failures

    def settle(self, *, wait: bool) -> None:
        """Records the outcome of the finished writes. With `wait`, it waits for all of them."""
        while self._batches and (wait or self._batches[0][1].done()):
            batch, written = self._batches.popleft()
            for number, write in enumerate(batch):
                self._settle(write, succeeded=number < written.result())

    def notice_deletions(self, *, thorough: bool) -> None:
        """Forgets the files that somebody else has deleted, and makes the folder again if need be.

        Listing a full folder would delay a request. So unless `thorough`, one file stands for all while it is there.
        """
        with suppress(OSError):  # a folder that cannot be used is reported by the next write
            if self._may_have_lost_files(thorough):
                self._forget_missing()
                make_folder(self._folder)

    def close(self) -> None:
        self.settle(wait=True)
        self._writer.shutdown()

    def _may_have_lost_files(self, thorough: bool) -> bool:
        if not self._folder.is_dir():
            return True
        if thorough:
            return self._folder.stat().st_ctime > self._listed_at - _CLOCK_STEP_SECONDS
        written = (file for entry, file in reversed(self._files.items()) if entry not in self._unsettled)
        latest = next(written, None) or next(reversed(self._others.values()), None)
        return latest is not None and not (self._folder / latest.name).exists()

    def _forget_missing(self) -> None:
        self._listed_at, names = time.time(), names_in(self._folder)
        for name in self._others.keys() - names:
            self.used_bytes -= self._others.pop(name).nbytes
        for entry in [entry for entry, file in self._files.items() if file.name not in names]:
            if entry.on_disk and entry not in self._unsettled:
                self._leave_disk(entry)

    def _touch(self, entries: Sequence[Entry]) -> None:
        """Marks `entries`, ordered as for `Index.touch`, as used. File times carry this over to the next start."""
        stored, now = [entry for entry in entries if entry.on_disk], time.time()
        for entry in reversed(stored):
            self._files.move_to_end(entry)
            self._files[entry].used = now
        for entry in stored[-2:]:
            self._writer.submit(_touch_file, self._folder / self._files[entry].name)

    def _settle(self, write: _Write, *, succeeded: bool) -> None:
        entry = write.entry
        self._index.release(write.pages)
        self._unsettled.discard(entry)
        self._listed_at = -math.inf  # no listing so far has looked for this file
        if not entry.on_disk:  # it was deleted meanwhile
            return
        if not succeeded:
            self._leave_disk(entry)
        elif entry.kind is Kind.BLOCK:  # only now, so that a failed write loses nothing that was stored
            self._index.drop_beginnings_of(entry, on_disk_too=True)

    def _write(self, batch: list[_Write]) -> int:
        """Writes a batch, on the writer's thread. Returns how many entries were written."""
        written = 0
        try:
            if not (self._is_recorded and (self._folder / RECORD).exists()):
                make_folder(self._folder)
                self._record.write(self._folder)
                self._is_recorded = True
            for write in batch:
                # A copy, because the running request may be adding rows to a conversation's last page.
                write_entry(self._folder, write.header, b"".join(self._pool[page].data for page in write.pages))
                written += 1
        except OSError as error:
            if not self._failing:
                logger.warning(
                    "Cannot write snapshots to %s: %s. They stay in RAM only, until writing works again.",
                    self._folder,
                    error.strerror,
                )
        self._failing = written < len(batch)
        return written

    def _make_room(self, nbytes: int, keep: set[Entry]) -> bool:
        """Evicts what was used longest ago, whoever made it. Returns whether `nbytes` then fit."""
        while self.used_bytes + nbytes > self.limit_bytes:
            ours, other = next(iter(self._files), None), next(iter(self._others.values()), None)
            if ours in keep:  # `keep` was just touched, so nothing older of ours is left
                ours = None
            if other is not None and (ours is None or other.used <= self._files[ours].used):
                self._discard(self._others.pop(other.name))
            elif ours is not None:
                self._leave_disk(ours)
            else:
                return False
        return True

    def _enter(self, entry: Entry, file: StoredFile) -> None:
        entry.on_disk = True
        self._files[entry] = file
        self.used_bytes += file.nbytes

    def _leave_disk(self, entry: Entry) -> None:
        if entry.pages:
            self._delete(entry)
        else:
            self._index.remove(entry)

    def _delete(self, entry: Entry) -> None:
        if entry.on_disk:
            entry.on_disk = False
            self._discard(self._files.pop(entry))

    def _discard(self, file: StoredFile) -> None:
        self.used_bytes -= file.nbytes
        self._writer.submit(_delete_file, self._folder / file.name)

    def _payload_bytes(self, kind: Kind) -> int:
        return int(self._pool.shape[1]) * (1 if kind is Kind.BLOCK else self._snapshot_pages)

    def _adopt(self, unrecorded_identity: str) -> None:
        """Takes over the first release's files by a note in the record, so that none has to be rewritten."""
        if unrecorded_identity in self._record.adopted or not files_of(self._folder, unrecorded_identity):
            return
        self._record.adopted[unrecorded_identity] = self._identity
        logger.info("This server takes over the conversations that an earlier v41 stored for these model files.")
        try:
            self._record.write(self._folder)
        except OSError:  # the first snapshot's write tries again, and warns
            self._is_recorded = False

    def _take_stock(self) -> None:
        """Indexes this server's files and queues the rest for eviction. Damaged and half-written ones are deleted."""
        contents = scan(self._folder, self._record)
        ours = []
        for file in contents.by_owner.pop(self._identity, []):
            assert file.header is not None
            if file.header.payload_bytes == self._payload_bytes(file.header.kind):
                ours.append(file)
            else:
                path = self._folder / file.name
                contents.damaged.append((file, DamagedFileError(f"{path} has the wrong number of pages")))
        for name in [*contents.half_written, *(file.name for file, _ in contents.damaged)]:
            _delete_file(self._folder / name)
        _warn_of("a damaged", [error for _, error in contents.damaged])
        _warn_of("an unreadable", [error for _, error in contents.unknown])
        for identity in contents.by_owner:
            maker = self._record.makers.get(identity, "other model files or settings")
            logger.info("Conversations that were made with %s are kept, but not reused.", maker)
        queues = [
            self._index_files(in_eviction_order(ours)),
            unknown_in_eviction_order([file for file, _ in contents.unknown]),
            *map(in_eviction_order, contents.by_owner.values()),
        ]
        for file in heapq.merge(*queues, key=lambda file: file.used):
            self._others[file.name] = file
            self.used_bytes += file.nbytes

    def _index_files(self, files: list[StoredFile]) -> list[StoredFile]:
        """Takes files in the order of eviction. Returns the spare ones: copies, and those without the block before."""
        tree = self._index.tree
        whole_blocks: dict[bytes, Entry] = {}
        entries: dict[StoredFile, Entry] = {}
        names: set[bytes] = set()
        with_headers = [(file, file.header) for file in files if file.header]
        for file, header in sorted(with_headers, key=lambda pair: pair[1].start):
            parent = whole_blocks.get(header.parent) if header.start else tree.root(header.parent)
            if parent is None or parent.end != header.start or header.name in names:
                continue
            entry = entries[file] = tree.add(parent, header.kind, header.tokens)
            entry.used = file.used
            names.add(entry.name)
            if entry.kind is Kind.BLOCK and entry.end - entry.start == PAGE_TOKENS:
                whole_blocks[entry.name] = entry
        for file in files:
            if file in entries:
                self._enter(entries[file], file)
        return [file for file in files if file not in entries]


def _warn_of(fault: str, errors: list[InputError]) -> None:
    if errors:
        others = f", and {len(errors) - 1:,} more" if errors[1:] else ""
        logger.warning("Skipping %s snapshot file%s: %s.", fault, others, errors[0])


def _touch_file(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _delete_file(path: Path) -> None:
    try:
        path.unlink()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        logger.warning("Cannot delete the snapshot file %s: %s.", path, error.strerror)
