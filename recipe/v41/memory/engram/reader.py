"""Reads a pass's Engram rows from the table on disk, a pass ahead when told which comes next."""

import ctypes
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from v41.checkpoint.engram import EngramHash, EngramTable
from v41.memory.engram.row_file import RowFile, row_file_bytes
from v41.ops.toolchain.host import host_library
from v41.settings.serve import MAX_CHUNK

logger = logging.getLogger(__name__)


_SIZES = ("layers", "count", "max_ngram", "vocab_size", "pad_token", "row_bytes")
_ARRAYS = ("token_map", "multipliers", "lengths", "primes", "starts")


READERS = 64
CACHE_BYTES = 64 << 20

_FIXED_BYTES = 3 << 20  # the code, the prefetching thread and its heap
_LIVE_PASSES = 2  # the pass whose rows the caller holds, and the one being read
_OFFSET_BYTES = np.dtype(np.int64).itemsize
_TOKEN_BYTES = 40  # a Python integer in a list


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
        arrays = hashing.token_map, hashing.multipliers, [2 + column // heads for column in columns], primes, starts
        self._arrays = [np.ascontiguousarray(array, dtype=np.int64) for array in arrays]
        sizes = self.layers, self.count, self.max_ngram, len(hashing.token_map), hashing.pad_token_id, table.row_bytes
        self._native = _Columns(*sizes, *(array.ctypes.data for array in self._arrays))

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
    return row_file_bytes(row_bytes, readers, cache_bytes, rows) + passes + _FIXED_BYTES


class RowSink(Protocol):
    """Takes a pass's rows layer by layer."""

    def expect(self) -> None:
        """Called first, on the caller's thread, to discard the rows of any earlier pass."""

    def take(self, index: int, blocks: NDArray[np.uint8]) -> None:
        """Receives `blocks` [tokens, bytes] of Engram layer `index`, on the reader's thread."""

    def release(self) -> None:
        """Called last, even if the read has failed."""


class _Excerpt(NamedTuple):
    """All that a pass's rows depend on: its tokens, from `start` on, and before them those its n-grams reach."""

    tokens: list[int]
    start: int


class _Prefetch(NamedTuple):
    excerpt: _Excerpt
    blocks: Future[NDArray[np.uint8]]


class _Delivery(NamedTuple):
    excerpt: _Excerpt
    sink: RowSink
    done: Future[None]


class EngramReader:
    """Reads one rank's hash `columns`, so a row is read once on the machine. Only one thread may call it."""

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
        max_rows = self._columns.layers * max_tokens * len(columns)
        self.file = RowFile(table.path, table.row_bytes, depth=readers, cache_bytes=cache_bytes, max_rows=max_rows)
        self._background = ThreadPoolExecutor(1, thread_name_prefix="engram")
        self._prefetch: _Prefetch | None = None
        self._delivery: _Delivery | None = None  # never set together with `_prefetch`
        if self.file.refusal:
            logger.warning("Reading %s through the page cache, which is slower: %s", table.path, self.file.refusal)
        elif columns.start == 0:  # only one rank logs this
            logger.info("Reading Engram rows with O_DIRECT, in sectors of %d bytes", self.file.block_bytes)

    def read(self, tokens: Sequence[int], start: int, stop: int) -> NDArray[np.uint8]:
        """ggml blocks [Engram layers, stop - start, bytes], each token's rows joined in column order.

        Takes the rows of a prefetch of the same tokens, and cancels any other: read a chunk, then prefetch the next.
        """
        excerpt = self._excerpt(tokens, start, stop)
        if self._prefetch and self._prefetch.excerpt == excerpt:
            blocks = self._prefetch.blocks
            blocks.exception()  # waits. If this is interrupted, the prefetch must still be there to cancel
            self._prefetch = None
            return blocks.result()
        self._cancel()
        return self._gather(excerpt)

    def prefetch(self, tokens: Sequence[int], start: int, stop: int) -> None:
        """Starts reading for the next `read`, and cancels any other prefetch. Only that `read` sees a failure."""
        excerpt = self._excerpt(tokens, start, stop)
        if self._prefetch and self._prefetch.excerpt == excerpt:
            return
        self._cancel()
        self._prefetch = _Prefetch(excerpt, self._background.submit(self._gather, excerpt))

    def start_delivery(self, tokens: Sequence[int], start: int, stop: int, sink: RowSink) -> None:
        """Starts handing those rows to `sink`, unless that has begun. Any call for other rows cancels it."""
        excerpt = self._excerpt(tokens, start, stop)
        if self._delivery and (self._delivery.excerpt, self._delivery.sink) == (excerpt, sink):
            return
        self._cancel()
        sink.expect()
        self._delivery = _Delivery(excerpt, sink, self._background.submit(self._hand_over, excerpt, sink))

    def end_delivery(self) -> None:
        """Waits for the delivery, and raises its error if it failed."""
        assert self._delivery is not None
        done = self._delivery.done
        done.exception()
        self._delivery = None
        done.result()

    def counters(self) -> dict[str, int]:
        """Running totals. A row counts once in a pass, however often the pass uses it."""
        return {"engram_reads": self.file.counts.disk_reads, "engram_cache_hits": self.file.counts.cache_hits}

    def close(self) -> None:
        self._cancel()
        self._background.shutdown()
        self.file.close()

    def _excerpt(self, tokens: Sequence[int], start: int, stop: int) -> _Excerpt:
        if not 0 <= start <= stop <= len(tokens) or stop - start > self._max_tokens:
            raise ValueError(
                f"positions {start} to {stop} are not at most {self._max_tokens} within {len(tokens)} tokens"
            )
        first = max(start - (self._columns.max_ngram - 1), 0)
        return _Excerpt(list(tokens[first:stop]), start - first)

    def _cancel(self) -> None:
        if job := (self._prefetch and self._prefetch.blocks) or (self._delivery and self._delivery.done):
            self.file.set_cancelled(True)
            job.exception()
            self.file.set_cancelled(False)
            self._prefetch = self._delivery = None

    def _hand_over(self, excerpt: _Excerpt, sink: RowSink) -> None:
        try:
            for index, offsets in enumerate(self._columns.offsets(*excerpt)):
                sink.take(index, self.file.gather(offsets).reshape(len(offsets), -1))
        finally:
            sink.release()

    def _gather(self, excerpt: _Excerpt) -> NDArray[np.uint8]:
        rows = self.file.gather(self._columns.offsets(*excerpt))
        layers, tokens, columns, row_bytes = rows.shape
        return rows.reshape(layers, tokens, columns * row_bytes)
