"""Quantised matrices as they lie in memory.

A ggml block such as IQ2_XXS's 66 bytes leaves its fields 2-byte aligned. So each field is stored as a plane of its
own, [rows, blocks, field bytes], one plane after another: the same bytes, each field aligned to its width.
`formats.cuh` reads the planes in the order given here.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.checkpoint.formats import MXFP8, block_values, row_bytes
from v41.ops.bit_order import is_reordered, reordered

MATRIX_ALIGNMENT = 16
_PACKED_AT_ONCE_BYTES = 12 << 20  # bounds the temporaries

FLOAT_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

_SCALE = slice(0, 2)  # the block's FP16 scale goes last, as it is the narrowest field
_EXPONENT = slice(0, 1)
_FIELDS = {
    Type.F32: [slice(0, 4)],
    Type.F16: [slice(0, 2)],
    Type.BF16: [slice(0, 2)],
    Type.Q5_K: [slice(48, 176), slice(0, 16), slice(16, 48)],
    Type.Q6_K: [slice(0, 128), slice(128, 192), slice(192, 208), slice(208, 210)],
    Type.Q8_0: [slice(2, 34), _SCALE],
    Type.IQ4_NL: [slice(2, 18), _SCALE],
    Type.IQ1_S: [slice(2, 34), slice(34, 50), _SCALE],
    Type.IQ1_M: [slice(0, 32), slice(32, 48), slice(48, 56)],
    Type.IQ2_XXS: [slice(2, 66), _SCALE],
    Type.IQ2_XS: [slice(2, 66), slice(66, 74), _SCALE],
    Type.IQ2_S: [slice(2, 34), slice(34, 66), slice(66, 74), slice(74, 82), _SCALE],
    Type.IQ3_XXS: [slice(2, 66), slice(66, 98), _SCALE],
    Type.MXFP4: [slice(1, 17), _EXPONENT],
    MXFP8: [slice(1, 33), _EXPONENT],
}


@dataclass(frozen=True)
class Layout:
    type: Type
    rows: int
    columns: int

    @property
    def blocks_per_row(self) -> int:
        return self.columns // block_values(self.type)

    @cached_property
    def nbytes(self) -> int:
        """The matrix's size, padded so that another can follow it."""
        exact = self.rows * row_bytes(self.type, self.columns)
        return -(-exact // MATRIX_ALIGNMENT) * MATRIX_ALIGNMENT

    def planes(self, data: Tensor) -> list[Tensor]:
        """Views [..., rows, blocks, field bytes] of `data` [..., nbytes]."""
        planes, start = [], 0
        for field in _FIELDS[self.type]:
            width = field.stop - field.start
            stop = start + self.rows * self.blocks_per_row * width
            planes.append(data[..., start:stop].unflatten(-1, (self.rows, self.blocks_per_row, width)))
            start = stop
        return planes

    def pack(self, blocks: Tensor, data: Tensor) -> None:
        """Writes ggml `blocks` [..., rows, row bytes] into `data` [..., nbytes]."""
        if data.is_meta:  # a dry run has no bytes to move
            return
        step = max(1, _PACKED_AT_ONCE_BYTES * self.rows // max(1, blocks.numel()))
        for rows in (slice(start, start + step) for start in range(0, self.rows, step)):
            part = reordered(self.type, blocks[..., rows, :].to(data.device).unflatten(-1, (self.blocks_per_row, -1)))
            for plane, field in zip(self.planes(data), _FIELDS[self.type], strict=True):
                plane[..., rows, :, :].copy_(part[..., field])

    def pack_in_a_pass(self, blocks: np.ndarray, data: np.ndarray) -> None:
        """`pack` for one matrix on the host. Whole fields move without torch, whose threads can be slow to wake."""
        if is_reordered(self.type):
            self.pack(torch.from_numpy(blocks), torch.from_numpy(data))
            return
        start, blocks = 0, blocks.reshape(self.rows * self.blocks_per_row, -1)
        for field in _FIELDS[self.type]:
            part = blocks[:, field].view(f"V{field.stop - field.start}")[:, 0]  # numpy then moves a field at a time
            data[start : start + part.nbytes].view(part.dtype)[:] = part
            start += part.nbytes

    def fields(self, data: Tensor, rows: Tensor | slice) -> list[Tensor]:
        """The fields [blocks, field bytes] of those rows, with their bits as ggml has them."""
        planes = [plane[rows].flatten(0, 1) for plane in self.planes(data)]
        if not is_reordered(self.type):
            return planes
        places = _FIELDS[self.type]
        blocks = torch.cat([planes[places.index(field)] for field in sorted(places, key=lambda f: f.start)], dim=1)
        blocks = reordered(self.type, blocks, back=True)
        return [blocks[:, field].contiguous() for field in places]


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight [out, in].

    A rank's share of the input may start or end inside a block. The matrix then holds the whole blocks, and `inputs`
    says which of their columns are meant.
    """

    layout: Layout
    data: Tensor
    inputs: range

    @classmethod
    def from_blocks(cls, layout: Layout, blocks: Tensor, device: torch.device, inputs: range | None = None) -> "Matrix":
        data = torch.zeros(layout.nbytes, dtype=torch.uint8, device=device)
        layout.pack(blocks, data)
        return cls(layout, data, inputs or range(layout.columns))


@dataclass(frozen=True)
class ExpertPart:
    layout: Layout
    offset: int  # within the slot
    inputs: range


@dataclass(frozen=True)
class ExpertLayout:
    """One routed expert's slot: `gate` stacked on `up`, then `down`."""

    gate_up: Layout
    down: Layout
    down_inputs: range  # as `Matrix.inputs`

    @property
    def gate_up_part(self) -> ExpertPart:
        return ExpertPart(self.gate_up, 0, range(self.gate_up.columns))

    @property
    def down_part(self) -> ExpertPart:
        return ExpertPart(self.down, self.down_offset, self.down_inputs)

    @property
    def down_offset(self) -> int:
        return self.gate_up.nbytes

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes


@dataclass(frozen=True, eq=False)
class RoutedExperts:
    """A layer's experts. Ops find each through `slots`, so an expert may lie anywhere in the arena, and move."""

    layout: ExpertLayout
    arena: Tensor  # uint8
    slots: Tensor  # int64 [E], byte offsets into the arena; negative for an expert that is not there
