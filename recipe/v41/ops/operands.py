"""The groups of tensors that ops take and return. T is the number of rows (tokens) in a pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.ops.matrix import Matrix, RoutedExperts

SEQUENCE_ROWS = 6
"""The most rows that one sequence has in a round: its last token, and five drafts."""

PAGE_TOKENS = 256
"""Positions whose global rows share a page of the host pool."""

COEFFICIENTS = 2 * STREAMS + STREAMS * STREAMS
"""A sublayer's mixing coefficients for one token: pre ‖ post ‖ M."""


class Rounding(IntEnum):
    """The three KV quantisations that are part of the model. `rounding.cuh` uses the same numbers."""

    NONE = 0
    WINDOW = 1  # Q8
    LATENT = 2  # Q4L
    INDEX = 3  # Q4I


ROUNDING_BLOCKS = {Rounding.WINDOW: 32, Rounding.LATENT: 16, Rounding.INDEX: 32}
"""How many values share a scale."""


def packed_bytes(width: int, rounding: Rounding) -> int:
    """The size of a packed latent or index key: 4 bits a value, and a byte for each scale."""
    return width // 2 + width // ROUNDING_BLOCKS[rounding]


def is_all_of(part: slice, tensor: Tensor) -> bool:
    """Whether `part` takes every row. In a short pass most do, and slicing is slow."""
    rows = tensor.shape[0]
    return part.indices(rows) == (0, rows, 1)


@dataclass(frozen=True)
class Rows:
    """The position and sequence of each token in a pass. One sequence's tokens are adjacent, at consecutive positions.

    Positions stay on the device, so that a captured graph can be replayed at any of them.
    """

    positions: Tensor  # int32 [T]
    slots: Tensor  # int32 [T], the sequence of each row
    max_seq_len: int  # greater than every position; it sizes scratch and grids
    window_ends: Tensor | None = None  # int32 [T], where a token's window ends if not at its own position

    def __len__(self) -> int:
        return self.positions.shape[0]

    def __getitem__(self, part: slice) -> "Rows":
        if is_all_of(part, self.positions):
            return self
        window_ends = None if self.window_ends is None else self.window_ends[part]
        return Rows(self.positions[part], self.slots[part], self.max_seq_len, window_ends)


@dataclass(frozen=True)
class ResidualStream:
    copies: Tensor  # X, FP32 [T, 4, D]
    pending: Tensor  # m, FP32 [T, 4]

    def __len__(self) -> int:
        return self.copies.shape[0]

    def __getitem__(self, part: slice) -> "ResidualStream":
        return self if is_all_of(part, self.copies) else ResidualStream(self.copies[part], self.pending[part])


@dataclass(frozen=True)
class SublayerInput:
    """A sublayer's input and mixing coefficients, both computed from the residual stream."""

    x: Tensor  # FP16 [T, D], the sublayer's input
    coefficients: Tensor  # FP32 [T, 24], with which its output joins the stream

    def __getitem__(self, part: slice) -> "SublayerInput":
        return self if is_all_of(part, self.x) else SublayerInput(self.x[part], self.coefficients[part])


@dataclass(frozen=True)
class Mixer:
    """The FP32 hyper-connection weights with which a sublayer reads and writes the residual stream."""

    fn: Tensor  # [24, 4D]
    base: Tensor  # [24]
    scale: Tensor  # [3]
    norm: Tensor  # [D]


@dataclass(frozen=True)
class Selection:
    """The global rows that each token attends to."""

    latents: Tensor  # a cache
    indices: Tensor  # int32 [T, K], rising, padded with -1
    gathered: bool = False  # if set, `latents` is [T, K, ·], the row of each index

    def __getitem__(self, part: slice) -> "Selection":
        if is_all_of(part, self.indices):
            return self
        return Selection(self.latents[part] if self.gathered else self.latents, self.indices[part], self.gathered)


class Strip(NamedTuple):
    """Where the latents, or the keys, of one source lie. Row j is at j % capacity in the GPU's memory."""

    offset: int
    capacity: int  # the rows of a whole number of pages
    row_bytes: int
    ratio: int
    page_offset: int


@dataclass(frozen=True)
class PagedPool:
    memory: Tensor  # uint8 [pages, page bytes], registered host memory
    pages: Tensor  # int32 [slots, n], the page of each PAGE_TOKENS positions of a sequence
    out_of_bounds: Tensor  # int32 [1], set by an op that skipped rows which lay outside either memory

    def of_slot(self, slot: int) -> "PagedPool":
        return PagedPool(self.memory, self.pages[slot : slot + 1], self.out_of_bounds)


@dataclass(frozen=True)
class RowCache:
    """A direct-mapped cache of latents on the GPU: row j can only be in line j % lines."""

    rows: Tensor  # uint8 [lines, packed bytes]
    tags: Tensor  # int32 [lines]: page · the rows of a page + the row within it, or -1
    lookups: Tensor  # int64 [2], running counts of the rows selected and of those read from the pool


@dataclass(frozen=True)
class HotLatents:
    """A source's packed latents. A token's last `hot_rows` are in `ring`, and the rest in `older` or `pool`."""

    ring: Tensor  # a cache
    hot_rows: int
    older: RowCache
    pool: PagedPool
    page_offset: int


@dataclass(frozen=True)
class Draws:
    """What fixes a request's random draws."""

    seed: Tensor  # int64 [slots]
    temperature: Tensor  # FP32 [slots]; 0 is greedy

    def __getitem__(self, slot: int) -> "Draws":
        return Draws(self.seed[slot], self.temperature[slot])


@dataclass(frozen=True)
class Routing:
    experts: Tensor  # int32 [T, k], rising
    weights: Tensor  # FP32 [T, k]


@dataclass(frozen=True)
class SortedPicks:
    """A prefill's picks by expert, then by token. Pick t·k + i is token t's i-th expert."""

    sorted_ids: Tensor  # int32 [T·k], the pick in each row of the sorted order
    rows: Tensor  # int32 [T, k], the inverse: the row of each pick
    starts: Tensor  # int32 [E + 1], each expert's first row


@dataclass(frozen=True)
class ExpertTile:
    """A run of consecutive experts, and the rows of their picks in the sorted order. It has at least one row."""

    experts: range
    rows: range
    starts: Sequence[int] = field(default=(), compare=False)  # each expert's first row, if the tile may be halved

    def halves(self) -> tuple["ExpertTile", ...]:
        """The tile as two of about equal rows, or by itself if one expert has them all."""
        start, stop = self.rows.start, self.rows.stop
        cuts = [(abs(2 * row - start - stop), i, row) for i, row in enumerate(self.starts) if start < row < stop]
        if not cuts:
            return (self,)
        _, experts, row = min(cuts)
        return ExpertTile(self.experts[:experts], range(start, row)), ExpertTile(
            self.experts[experts:], range(row, stop)
        )


@dataclass(frozen=True)
class Experts:
    """This rank's share of every expert of a layer."""

    routed: RoutedExperts
    shared_gate: Matrix
    shared_up: Matrix
    shared_down: Matrix


@dataclass(frozen=True)
class Fetcher:
    """Tells the store one layer's picks, and loads those that are not resident. A backend uses one of the fields."""

    fetch: Callable[[Tensor], None]  # takes the picks, int32 [T, k]
    kernel_arguments: Mapping[str, Tensor | int]  # for `route_and_fetch` in lane.cu, which fetches as it routes
