"""The groups of tensors that ops take and return. T is the number of rows (tokens) in a pass."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.ops.matrix import Matrix, RoutedExperts

DECODE_ROWS = 6
"""The most rows of a decode step. Up to here, a row's result does not depend on the other rows in the pass."""

COEFFICIENTS = 2 * STREAMS + STREAMS * STREAMS
"""A sublayer's mixing coefficients for one token: pre ‖ post ‖ M."""


class Rounding(IntEnum):
    """The three roundings that are part of the model. `rounding.cuh` uses the same numbers."""

    NONE = 0
    WINDOW = 1  # Q8
    LATENT = 2  # Q4L
    INDEX = 3  # Q4I


@dataclass(frozen=True)
class Rows:
    """Where the tokens of a pass stand. Those of one sequence are adjacent, at consecutive positions.

    Positions stay on the device, so that a captured graph can be replayed at any of them.
    """

    positions: Tensor  # int32 [T]
    slots: Tensor  # int32 [T], the sequence of each row
    horizon: int  # above every position; sizes scratch and grids

    def __len__(self) -> int:
        return self.positions.shape[0]

    def __getitem__(self, part: slice) -> "Rows":
        return Rows(self.positions[part], self.slots[part], self.horizon)


@dataclass(frozen=True)
class Stream:
    copies: Tensor  # X, FP32 [T, 4, D]
    pending: Tensor  # m, FP32 [T, 4]

    def __len__(self) -> int:
        return self.copies.shape[0]

    def __getitem__(self, part: slice) -> "Stream":
        return Stream(self.copies[part], self.pending[part])


@dataclass(frozen=True)
class Mixer:
    """The FP32 weights with which a sublayer reads and writes the stream."""

    fn: Tensor  # [24, 4D]
    base: Tensor  # [24]
    scale: Tensor  # [3]
    norm: Tensor  # [D]


@dataclass(frozen=True)
class Selection:
    """The global rows that each token attends to."""

    latents: Tensor  # FP16 [slots, capacity, d]
    indices: Tensor  # int32 [T, K], rising, padded with -1


@dataclass(frozen=True)
class Routing:
    experts: Tensor  # int32 [T, k], rising
    weights: Tensor  # FP32 [T, k]


@dataclass(frozen=True)
class SortedPicks:
    """A prefill's picks by expert, then by token. Pick t·k + i is token t's i-th expert."""

    order: Tensor  # int32 [T·k], the pick at each place
    places: Tensor  # int32 [T, k], the place of each pick
    starts: Tensor  # int32 [E + 1], each expert's first place


@dataclass(frozen=True)
class ExpertTile:
    """Consecutive experts, and the places of all their picks. There is at least one."""

    experts: range
    places: range


@dataclass(frozen=True)
class Experts:
    """This rank's share of every expert of a layer."""

    routed: RoutedExperts
    shared_gate: Matrix
    shared_up: Matrix
    shared_down: Matrix
