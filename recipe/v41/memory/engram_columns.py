"""Where a rank's Engram rows lie in the file: `EngramHash` in native code, for the rank's own columns."""

import ctypes
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from v41.checkpoint.engram import EngramHash, EngramTable
from v41.ops.toolchain.host import host_library

_SIZES = ("layers", "count", "max_ngram", "vocab_size", "pad_token", "row_bytes")
_ARRAYS = ("token_map", "multipliers", "lengths", "primes", "starts")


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
        """[layers, tokens from `start` on, columns]. Padding stands for whatever an n-gram reaches before `tokens`."""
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
