"""Reads a pass's Engram rows from the table on disk, a pass ahead when told which comes next."""

import ctypes
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from v41.checkpoint.engram import EngramHash, EngramTable
from v41.memory.engram.held import HeldRows
from v41.memory.engram.row_file import RowFile, row_file_bytes
from v41.ops.rounds import ROUND_ROWS
from v41.ops.toolchain.host import host_library
from v41.settings.serve import MAX_CHUNK

logger = logging.getLogger(__name__)


_SIZES = ("layers", "count", "max_ngram", "vocab_size", "pad_token", "row_bytes")
_ARRAYS = ("token_map", "multipliers", "lengths", "primes", "starts")


READERS = 64
CACHE_BYTES = 64 << 20

_ROUND_CACHE_SHARE = 8  # an eighth of the cache is the rounds'
_FIXED_BYTES = 4 << 20  # the code, the two threads and their heaps
_LIVE_PASSES = 2  # the pass whose rows the caller holds, and the one being read
_OFFSET_BYTES = np.dtype(np.int64).itemsize
_TOKEN_BYTES = 40  # a Python integer in a list

_Rows = TypeVar("_Rows")
Blocks = NDArray[np.uint8]
"""One Engram layer's ggml blocks, [tokens, bytes]. Each token's rows are joined in column order."""


class _Columns(ctypes.Structure):
    """As `EngramColumns` in engram.h."""

    _fields_ = [(name, ctypes.c_int64) for name in _SIZES] + [(name, ctypes.c_void_p) for name in _ARRAYS]


class EngramColumns:
    def __init__(self, hashing: EngramHash, table: EngramTable, columns: range) -> None:
        self.layers, self.max_ngram = hashing.multipliers.shape
        self.count = len(columns)
        heads = hashing.primes.shape[1] // (self.max_ngram - 1)
        primes, first_rows = hashing.primes[:, columns], hashing.offsets[:, columns]
        starts = table.byte_offsets(first_rows)
        if (table.byte_offsets(first_rows + primes - 1) != starts + (primes - 1) * table.row_bytes).any():
            raise ValueError(f"a column of the Engram table is not in one piece in {table.path}")
        self._table, self._primes, self._starts = table, primes, starts
        arrays = hashing.token_map, hashing.multipliers, [2 + column // heads for column in columns], primes, starts
        self._arrays = [np.ascontiguousarray(array, dtype=np.int64) for array in arrays]
        sizes = self.layers, self.count, self.max_ngram, len(hashing.token_map), hashing.pad_token_id, table.row_bytes
        self._native = _Columns(*sizes, *(array.ctypes.data for array in self._arrays))

    def first_rows(self, share: float) -> HeldRows:
        """Room for that share of each column. The hash spreads n-grams evenly, so it takes that share of the reads."""
        rows = (share * self._primes).astype(np.int64)
        return HeldRows(self._table.path, self._starts.ravel(), rows.ravel() * self._table.row_bytes)

    def offsets(self, tokens: Sequence[int], start: int) -> NDArray[np.int64]:
        """The file offsets of the rows, [layers, tokens from `start` on, columns]. N-grams are padded on the left."""
        ids = np.array(tokens, dtype=np.int64)
        offsets = np.empty((self.layers, len(ids) - start, self.count), dtype=np.int64)
        if not _library().engram_locate(self._native, ids.ctypes.data, start, len(ids), offsets.ctypes.data):
            raise ValueError(f"token ids must be from 0 to {self._native.vocab_size - 1}")
        return offsets


@cache
def _library() -> ctypes.CDLL:
    library = host_library("engram")
    pointer, index = ctypes.c_void_p, ctypes.c_int64
    library.engram_locate.argtypes = (ctypes.POINTER(_Columns), pointer, index, index, pointer)
    library.engram_locate.restype = ctypes.c_bool
    return library


def engram_host_bytes(row_bytes: int, rows_per_token: int, max_tokens: int, readers: int, cache_bytes: int) -> int:
    """The most RAM that one reader takes, with the result that its caller holds.

    `rows_per_token` is the reader's own: its columns times the Engram layers.
    """
    rows = rows_per_token * max_tokens
    passes = _LIVE_PASSES * (rows * row_bytes + max_tokens * _TOKEN_BYTES) + rows * _OFFSET_BYTES
    round_cache_bytes = cache_bytes // _ROUND_CACHE_SHARE
    for_chunks = row_file_bytes(row_bytes, readers, cache_bytes - round_cache_bytes, rows)
    for_rounds = row_file_bytes(row_bytes, readers, round_cache_bytes, rows_per_token * ROUND_ROWS)
    return for_chunks + for_rounds + passes + _FIXED_BYTES


class RowSink(Protocol):
    """Takes a pass's rows layer by layer."""

    def expect(self) -> None:
        """Called first, on the caller's thread, to discard the rows of any earlier pass."""

    def take(self, index: int, blocks: Blocks) -> None:
        """Receives the rows of Engram layer `index`, on the reader's thread."""

    def release(self) -> None:
        """Called last, even if the read has failed."""


class _Excerpt(NamedTuple):
    """All that a pass's rows depend on: its tokens, from `start` on, and before them those its n-grams reach."""

    tokens: list[int]
    start: int


class _Queue(Generic[_Rows]):
    """An open table, and a thread that reads from it for one pass at a time."""

    def __init__(self, file: RowFile) -> None:
        self.file = file
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engram")
        self._key: object = None
        self._job: Future[_Rows] | None = None

    def has(self, key: object) -> bool:
        return self._job is not None and self._key == key

    def start(self, key: object, work: Callable[[], _Rows]) -> None:
        assert self._job is None
        self._key, self._job = key, self._thread.submit(work)

    def is_done(self, seconds: float, *sooner: Future[Any]) -> bool:
        """Waits for the job for up to `seconds`, or until one of `sooner` is done."""
        assert self._job is not None
        wait([self._job, *sooner], seconds, FIRST_COMPLETED)
        return self._job.done()

    def result(self) -> _Rows:
        job = self._job
        assert job is not None
        job.exception()  # waits. If this is interrupted, the job must still be there to cancel
        self._job = None
        return job.result()

    def cancel(self) -> None:
        if self._job is not None:
            self.file.set_cancelled(True)
            self._job.exception()
            self.file.set_cancelled(False)
            self._job = None

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown()
        self.file.close()


class EngramReader:
    """Reads one rank's hash `columns`, so a row is read once on the machine. Only one thread may call it.

    Chunks and rounds have a queue each, so that a round neither waits for a chunk's reads nor cancels them.
    """

    def __init__(
        self,
        hashing: EngramHash,
        table: EngramTable,
        columns: range,
        *,
        readers: int = READERS,
        cache_bytes: int = CACHE_BYTES,
        max_tokens: int = MAX_CHUNK,
    ) -> None:
        if readers < 1 or cache_bytes < 0:
            raise ValueError(f"{readers} readers and {cache_bytes} bytes of cache: the least are 1 and 0")
        self._columns = EngramColumns(hashing, table, columns)
        self._max_tokens = max_tokens
        self._waited_seconds = 0.0  # for chunks' rows

        def open_table(cache_bytes: int, tokens: int) -> RowFile:
            rows = self._columns.layers * tokens * len(columns)
            return RowFile(table.path, table.row_bytes, depth=readers, cache_bytes=cache_bytes, max_rows=rows)

        round_cache_bytes = cache_bytes // _ROUND_CACHE_SHARE
        self.file = open_table(cache_bytes - round_cache_bytes, max_tokens)
        self._chunks: _Queue[list[Blocks]] = _Queue(self.file)
        self._arrived: list[Blocks] = []  # the layers that the prefetch has read so far
        self._arrivals: list[Future[None]] = []  # one for each layer, which is done once it is in `_arrived`
        self._rounds: _Queue[None] = _Queue(open_table(round_cache_bytes, ROUND_ROWS))
        if refusal := self.file.refusal or self._rounds.file.refusal:
            logger.warning("Reading %s through the page cache, which is slower: %s", table.path, refusal)
        elif columns.start == 0:  # only one rank logs this
            logger.info("Reading Engram rows with O_DIRECT, in sectors of %d bytes", self.file.block_bytes)

    def hold(self, share: float) -> HeldRows:
        """Takes that share of the rank's rows from RAM from now on. The caller must load them before any read."""
        held = self._columns.first_rows(share)
        for queue in (self._chunks, self._rounds):
            queue.file.hold(held)
        return held

    def read(self, tokens: Sequence[int], start: int, stop: int) -> list[Blocks]:
        """Each Engram layer's rows. It takes those of a prefetch of the same tokens, and cancels any other."""
        excerpt = self._excerpt(tokens, start, stop, self._max_tokens)
        with self._waiting():
            if self._chunks.has(excerpt):
                return self._chunks.result()
            self._chunks.cancel()
            return list(self._gather(self.file, [excerpt]))

    def prefetch(self, tokens: Sequence[int], start: int, stop: int) -> None:
        """Starts reading layer by layer, and cancels any other prefetch. Only who asks for its rows sees a failure."""
        excerpt = self._excerpt(tokens, start, stop, self._max_tokens)
        if not self._chunks.has(excerpt):
            self._chunks.cancel()
            self._arrived, self._arrivals = [], [Future() for _ in range(self._columns.layers)]
            self._chunks.start(excerpt, lambda: self._collect(excerpt))

    def prefetched(self, layers: int, seconds: float) -> list[Blocks]:
        """The layers that the prefetch has read, after waiting up to `seconds` for the first `layers` of them.

        Once it has given them all, the prefetch is over.
        """
        if len(self._arrived) < layers:
            with self._waiting():
                self._chunks.is_done(seconds, self._arrivals[layers - 1])
        arrived = list(self._arrived)
        if len(arrived) < self._columns.layers and not self._chunks.is_done(0):
            return arrived
        self._arrived = []
        return self._chunks.result()

    def start_delivery(self, parts: Sequence[tuple[Sequence[int], int]], sink: RowSink) -> None:
        """Starts handing a round's rows to `sink`, unless that has begun. A call for other rows cancels it.

        `parts` has each sequence's tokens, and the position from which on they are the round's.
        """
        excerpts = [self._excerpt(tokens, start, len(tokens), ROUND_ROWS) for tokens, start in parts]
        if not self._rounds.has((excerpts, sink)):
            self._rounds.cancel()
            sink.expect()
            self._rounds.start((excerpts, sink), lambda: self._hand_over(excerpts, sink))

    def await_delivery(self, seconds: float) -> None:
        """Waits for the delivery for up to `seconds`. The reading thread has the interpreter to itself meanwhile."""
        self._rounds.is_done(seconds)

    def end_delivery(self) -> None:
        """Waits for the delivery, and raises its error if it failed."""
        self._rounds.result()

    def counters(self) -> dict[str, float]:
        """Running totals. A row counts once in a pass, however often the pass uses it."""
        chunks, rounds = self.file.counts, self._rounds.file.counts
        return {
            "engram_reads": chunks.disk_reads + rounds.disk_reads,
            "engram_cache_hits": chunks.cache_hits + rounds.cache_hits,
            "prefill_engram_wait_seconds": self._waited_seconds,
        }

    def close(self) -> None:
        self._chunks.close()
        self._rounds.close()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began = perf_counter()
        yield
        self._waited_seconds += perf_counter() - began

    def _excerpt(self, tokens: Sequence[int], start: int, stop: int, most: int) -> _Excerpt:
        if not 0 <= start <= stop <= len(tokens) or stop - start > most:
            raise ValueError(f"positions {start} to {stop} are not at most {most} within {len(tokens)} tokens")
        first = max(start - (self._columns.max_ngram - 1), 0)
        return _Excerpt(list(tokens[first:stop]), start - first)

    def _hand_over(self, excerpts: Sequence[_Excerpt], sink: RowSink) -> None:
        try:
            for index, blocks in enumerate(self._gather(self._rounds.file, excerpts)):
                sink.take(index, blocks)
        finally:
            sink.release()

    def _collect(self, excerpt: _Excerpt) -> list[Blocks]:
        arrived = self._arrived
        for blocks, arrival in zip(self._gather(self.file, [excerpt]), self._arrivals, strict=True):
            arrived.append(blocks)
            arrival.set_result(None)
        return arrived

    def _gather(self, file: RowFile, excerpts: Sequence[_Excerpt]) -> Iterator[Blocks]:
        for offsets in np.concatenate([self._columns.offsets(*excerpt) for excerpt in excerpts], axis=1):
            rows = file.gather(offsets)
            tokens, columns, row_bytes = rows.shape
            yield rows.reshape(tokens, columns * row_bytes)
