"""Reads one rank's slices of the weights.

The release is several times the size of RAM, so nothing is mapped: a slice is read straight into its array, and its
pages then leave the page cache, where they would push out everything else.
"""

import errno
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.formats import row_bytes
from v41.checkpoint.header import TensorInfo
from v41.checkpoint.slices import TensorSlice, rank_slices
from v41.errors import FaultError

_PIECE_BYTES = 1 << 20
_PIECES_AHEAD = 16  # requested from the disk before they are read, to keep its queue full


@dataclass(frozen=True, eq=False)
class Blocks:
    """Raw ggml blocks. The slice is the `columns` values from `first_column` on, in each row."""

    type: GGMLQuantizationType
    data: NDArray[np.uint8]  # [rows, row_bytes] or [experts, rows, row_bytes]
    first_column: int
    columns: int

    def floats(self) -> NDArray[np.float32]:
        values = dequantize(self.data, self.type)[..., self.first_column : self.first_column + self.columns]
        return np.ascontiguousarray(values, dtype=np.float32)


class SliceReader:
    def __init__(self, slices: dict[str, TensorSlice], world_size: int) -> None:
        self.slices = slices
        self._world_size = world_size
        self._descriptors: dict[Path, int] = {}
        self._shared_stack: TensorInfo | None = None  # the last expert stack that every rank reads whole

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def floats(self, name: str) -> NDArray[np.float32]:
        """The slice, dequantised, with as many dimensions as the tensor."""
        part = self.slices[name]
        shape = part.tensor.shape
        matrices = range(math.prod(shape[:-2]))
        values = self._read(part, matrices).floats()
        if part.tensor.factor is not None:
            values *= self._read(TensorSlice(part.tensor.factor, part.rows, part.columns), matrices).floats()
        return values.reshape(values.shape[-len(shape) :])

    def matrix(self, name: str) -> Blocks:
        part = self.slices[name]
        if part.tensor.shape[:-2]:
            raise ValueError(f"{name} is a stack of experts, not a matrix")
        if part.tensor.factor is not None:
            return Blocks(GGMLQuantizationType.F32, self.floats(name).view(np.uint8), 0, len(part.columns))
        blocks = self._read(part, range(1))
        return Blocks(blocks.type, blocks.data[0], blocks.first_column, blocks.columns)

    def experts(self, name: str, experts: range) -> Blocks:
        part = self.slices[name]
        stack = part.tensor.shape[:-2]
        if not stack:
            raise ValueError(f"{name} is not a stack of experts")
        if not all(0 <= expert < stack[0] for expert in experts):
            raise ValueError(f"{name} has {stack[0]} experts, which do not include all of {experts}")
        return self._read(part, experts)

    def _read(self, part: TensorSlice, matrices: range) -> Blocks:
        data = self._read_bytes(part, matrices)
        return Blocks(part.tensor.type, data, part.columns.start - part.stored_columns.start, len(part.columns))

    def _read_bytes(self, part: TensorSlice, matrices: range) -> NDArray[np.uint8]:
        data = np.empty((len(matrices), len(part.rows), part.row_bytes), dtype=np.uint8)
        tensor = part.tensor
        height = (1, *tensor.shape)[-2]
        piece_rows = max(_PIECE_BYTES // tensor.row_bytes, 1)
        pieces = [
            (
                tensor.offset + (matrix * height + part.rows.start + row) * tensor.row_bytes,
                data[place, row : row + piece_rows],
            )
            for place, matrix in enumerate(matrices)
            for row in range(0, len(part.rows), piece_rows)
        ]
        # Other ranks read the same pages unless the tensor is split by rows; dropping those would repeat the I/O.
        sole_reader = self._world_size == 1 or len(part.rows) < height
        try:
            self._read_pieces(part, pieces, sole_reader)
            if not sole_reader and tensor.shape[:-2]:
                self._drop_earlier_stack(tensor)
        except OSError as error:
            raise FaultError(f"cannot read {tensor.name} from {tensor.path}: {error.strerror}") from error
        return data

    def _read_pieces(self, part: TensorSlice, pieces: list[tuple[int, NDArray[np.uint8]]], drop_pages: bool) -> None:
        """Fills each piece's array from the whole rows that start at its offset."""
        tensor = part.tensor
        descriptor = self._descriptor(tensor.path)
        first_byte = row_bytes(tensor.type, part.stored_columns.start)

        def advise(first: int, stop: int, advice: int) -> None:
            for offset, target in pieces[first:stop]:
                os.posix_fadvise(descriptor, offset, len(target) * tensor.row_bytes, advice)

        advise(0, _PIECES_AHEAD, os.POSIX_FADV_WILLNEED)
        for index, (offset, target) in enumerate(pieces):
            advise(index + _PIECES_AHEAD, index + _PIECES_AHEAD + 1, os.POSIX_FADV_WILLNEED)
            if part.row_bytes == tensor.row_bytes:
                _read_exactly(descriptor, offset, target)
            else:
                whole_rows = np.empty((len(target), tensor.row_bytes), dtype=np.uint8)
                _read_exactly(descriptor, offset, whole_rows)
                target[:] = whole_rows[:, first_byte : first_byte + part.row_bytes]
            if drop_pages:
                advise(index, index + 1, os.POSIX_FADV_DONTNEED)

    def _drop_earlier_stack(self, stack: TensorInfo) -> None:
        """Drops the previous expert stack from the page cache. All ranks read it whole, and are past it by now."""
        earlier, self._shared_stack = self._shared_stack, stack
        if earlier is not None and earlier != stack:
            os.posix_fadvise(self._descriptor(earlier.path), earlier.offset, earlier.nbytes, os.POSIX_FADV_DONTNEED)

    def _descriptor(self, path: Path) -> int:
        if path not in self._descriptors:
            self._descriptors[path] = os.open(path, os.O_RDONLY)
            # The kernel's own read-ahead would run on into the next rank's slice.
            os.posix_fadvise(self._descriptors[path], 0, 0, os.POSIX_FADV_RANDOM)
        return self._descriptors[path]


class RankReader(SliceReader):
    def __init__(self, checkpoint: Checkpoint, rank: int, world_size: int, down_rows: bool = True) -> None:
        super().__init__(rank_slices(checkpoint, rank, world_size, down_rows), world_size)


def _read_exactly(descriptor: int, offset: int, target: NDArray[np.uint8]) -> None:
    remaining = target.reshape(-1).data
    while remaining:
        count = os.preadv(descriptor, [remaining], offset)
        if count == 0:
            raise OSError(errno.EIO, f"the file has no byte {offset:,}: it was cut short after it was opened")
        remaining = remaining[count:]
        offset += count
