"""Reads a pass's Engram rows from the table on disk."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from v41.checkpoint.engram import EngramHash, EngramTable
from v41.errors import FaultError

READERS = 16


class EngramReader:
    """A rank reads only its own hash `columns`, so a row is read once on the machine."""

    def __init__(self, hashing: EngramHash, table: EngramTable, columns: range) -> None:
        self._hashing = hashing
        self._table = table
        self._columns = slice(columns.start, columns.stop)
        self._descriptor = os.open(table.path, os.O_RDONLY)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._pool = ThreadPoolExecutor(READERS, thread_name_prefix="engram")

    def read(self, tokens: Sequence[int], start: int, stop: int) -> NDArray[np.uint8]:
        """ggml blocks [Engram layers, stop - start, bytes], each token's rows joined in column order."""
        rows = self._hashing.rows(tokens, start, stop)[:, :, self._columns].transpose(1, 0, 2)
        distinct, places = np.unique(rows, return_inverse=True)
        batches = np.array_split(self._table.byte_offsets(distinct), min(READERS, len(distinct)))
        data = np.frombuffer(b"".join(self._pool.map(self._read_rows, batches)), dtype=np.uint8)
        return data.reshape(len(distinct), -1)[places.ravel()].reshape(*rows.shape[:2], -1)

    def close(self) -> None:
        self._pool.shutdown()
        os.close(self._descriptor)

    def _read_rows(self, offsets: NDArray[np.int64]) -> bytes:
        row_bytes = self._table.row_bytes
        try:
            data = b"".join(os.pread(self._descriptor, row_bytes, offset) for offset in offsets.tolist())
        except OSError as error:
            raise FaultError(f"cannot read the Engram table {self._table.path}: {error.strerror}") from error
        if len(data) != row_bytes * len(offsets):
            raise FaultError(f"the Engram table {self._table.path} was cut short after it was opened")
        return data
