"""Which part of each tensor a rank holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from v41.checkpoint.catalog import kind_of
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.formats import block_values, row_bytes
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.header import TensorInfo
from v41.errors import InputError

# `down` is split by output rows unless asked otherwise: its rows are too few blocks long to be cut on block edges.
_SPLIT_BY_ROWS = {
    "token_embd",
    "output",
    "attn_q_b",
    "attn_output_a",
    "fc",
    "markov_w1",
    "markov_w2",
    *(f"ffn_{matrix}_{group}" for matrix in ("gate", "up", "down") for group in ("exps", "shexp")),
}
_SPLIT_BY_COLUMNS = {"attn_sinks", "attn_output_b"}


@dataclass(frozen=True)
class TensorSlice:
    """A rectangle of a matrix, or the same rectangle of every expert's. A vector is a matrix of one row."""

    tensor: TensorInfo
    rows: range
    columns: range

    @property
    def stored_columns(self) -> range:
        """`columns`, widened to whole quantisation blocks."""
        block = block_values(self.tensor.type)
        return range(self.columns.start // block * block, math.ceil(self.columns.stop / block) * block)

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.tensor.type, len(self.stored_columns))

    @property
    def nbytes(self) -> int:
        """The bytes of the files that this slice takes."""
        own = math.prod(self.tensor.shape[:-2]) * len(self.rows) * self.row_bytes
        factor = self.tensor.factor
        return own if factor is None else own + TensorSlice(factor, self.rows, self.columns).nbytes


def share(total: int, rank: int, world_size: int) -> range:
    """A rank's part of `total` items: ceil(total / world_size) of them, or fewer at the end."""
    each = math.ceil(total / world_size)
    return range(min(rank * each, total), min((rank + 1) * each, total))


def check_world_size(geometry: Geometry, world_size: int) -> None:
    obstacles = _obstacles(geometry, world_size)
    if obstacles:
        sizes = [size for size in range(1, geometry.output_groups + 1) if not _obstacles(geometry, size)]
        raise InputError(
            f"this model cannot be split over {world_size} ranks: {'; '.join(obstacles)}. "
            f"Tensor-parallel sizes that work: {', '.join(map(str, sizes))}"
        )


def rank_slices(checkpoint: Checkpoint, rank: int, world_size: int, down_rows: bool = True) -> dict[str, TensorSlice]:
    """A slice of each of `checkpoint.tensors`. No rank holds any of `checkpoint.image_biases`."""
    return slice_tensors(checkpoint.tensors, checkpoint.geometry, rank, world_size, down_rows)


def slice_tensors(
    tensors: Mapping[str, TensorInfo], geometry: Geometry, rank: int, world_size: int, down_rows: bool
) -> dict[str, TensorSlice]:
    """A rank's slice of each of a model's or a drafter's `tensors`."""
    check_world_size(geometry, world_size)
    if not 0 <= rank < world_size:
        raise ValueError(f"there is no rank {rank} among {world_size}")
    slices = {}
    for name, tensor in tensors.items():
        height, width = (1, *tensor.shape)[-2:]
        rows, columns = range(height), range(width)
        kind = kind_of(name)
        if kind.startswith("ffn_down_") and not down_rows:
            columns = share(width, rank, world_size)
        elif kind in _SPLIT_BY_ROWS:
            rows = share(height, rank, world_size)
        elif kind in _SPLIT_BY_COLUMNS:
            columns = share(width, rank, world_size)
        elif kind == "engram_kv":
            # By hash columns, so that a rank reads only its own rows of the table.
            hashed = share(geometry.engram_columns, rank, world_size)
            columns = range(hashed.start * geometry.engram_head_dim, hashed.stop * geometry.engram_head_dim)
        slices[name] = TensorSlice(tensor, rows, columns)
    return slices


def _obstacles(geometry: Geometry, world_size: int) -> list[str]:
    if world_size < 1:
        return ["there must be at least one"]
    split_evenly = {
        "attention heads": geometry.heads,
        "output groups": geometry.output_groups,
        "rows of an expert's gate and up": geometry.expert_width,
        "rows of an expert's down": geometry.hidden_size,
    }
    shared_out = {"Engram hash columns": geometry.engram_columns, "tokens of the vocabulary": geometry.vocab_size}
    return [
        *(f"{world_size} does not divide the {n} {what}" for what, n in split_evenly.items() if n % world_size),
        *(
            f"the last rank would get none of the {n} {what}"
            for what, n in shared_out.items()
            if not share(n, world_size - 1, world_size)
        ),
    ]
