"""Reads one rank's slices of a drafter. Official codes and scales are joined into blocks, and no value changes."""

import math

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.drafter.official_tensors import CODES_IN_A_BYTE, SCALE_ROWS, ScaledTensor
from v41.checkpoint.formats import block_values
from v41.checkpoint.header import TensorInfo
from v41.checkpoint.reader import SliceReader
from v41.checkpoint.slices import TensorSlice, slice_tensors

_LOW_NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)


class DrafterReader(SliceReader):
    def __init__(self, drafter: DrafterFiles, rank: int, world_size: int, down_rows: bool = True) -> None:
        slices = slice_tensors(drafter.tensors, drafter.geometry.stages, rank, world_size, down_rows)
        super().__init__(slices, world_size)

    def _read_bytes(self, part: TensorSlice, matrices: range) -> NDArray[np.uint8]:
        if not isinstance(part.tensor, ScaledTensor):
            return super()._read_bytes(part, matrices)
        data = np.empty((len(matrices), len(part.rows), part.row_bytes), dtype=np.uint8)
        for matrix, target in zip(matrices, data, strict=True):
            self._join(part, *part.tensor.parts[matrix], target)
        return data

    def _join(self, part: TensorSlice, codes: TensorInfo, scales: TensorInfo, target: NDArray[np.uint8]) -> None:
        type, rows, columns = part.tensor.type, part.rows, part.stored_columns
        blocks = target.reshape(len(rows), len(columns) // block_values(type), -1)

        scale_rows = _coarser(rows, SCALE_ROWS[type])
        exponents = self._rectangle(scales, scale_rows, _coarser(columns, block_values(type)))
        blocks[..., 0] = exponents[np.array(rows) // SCALE_ROWS[type] - scale_rows.start]

        values = self._rectangle(codes, rows, _coarser(columns, CODES_IN_A_BYTE[type]))
        blocks[..., 1:] = (_in_ggml_order(values) if type == Type.MXFP4 else values).reshape(*blocks.shape[:2], -1)

    def _rectangle(self, tensor: TensorInfo, rows: range, columns: range) -> NDArray[np.uint8]:
        data: NDArray[np.uint8] = super()._read_bytes(TensorSlice(tensor, rows, columns), range(1))[0]
        return data


def _coarser(items: range, run: int) -> range:
    """The runs of `run` items that `items` reaches into."""
    return range(items.start // run, math.ceil(items.stop / run))


def _in_ggml_order(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """DeepSeek's byte i holds codes 2i and 2i + 1. In a ggml block, byte j holds codes j and j + 16."""
    first, second = codes.view(np.uint64).reshape(-1, 2).T  # a block's halves
    even = (first & _LOW_NIBBLES) | (second & _LOW_NIBBLES) << 4
    odd = (first >> 4 & _LOW_NIBBLES) | (second & ~_LOW_NIBBLES)
    pairs = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
    return pairs.view(np.uint8)
