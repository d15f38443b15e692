"""Each layer's window rows, as FP16, in which their rounded values are exact."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.memory.transfers import Copy, copy_now
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.workspace import Workspace

REWIND_ROWS = 2 * SEQUENCE_ROWS
"""How far a snapshot may lie behind the newest position written: a round's rejected drafts, and its unwanted tokens."""


@dataclass(frozen=True)
class Span:
    """Consecutive positions of one sequence."""

    slot: int
    positions: range


class Windows:
    """Each layer's sliding-window cache: a ring of twice the window, or with `length` a row for every position."""

    def __init__(self, geometry: Geometry, slots: int, device: torch.device, length: int = 0) -> None:
        self._reach = geometry.window - 1
        capacity = max(2 * geometry.window, geometry.window + REWIND_ROWS + SEQUENCE_ROWS, length)
        shape = (geometry.layers, slots, capacity, geometry.head_dim)
        self.rings = torch.zeros(shape, dtype=torch.float16, device=device)

    @contextmanager
    def open(self, layer: int, span: Span | None, newest: int, workspace: Workspace) -> Iterator[Tensor]:
        """Yields a ring for the rows of a pass's `newest` tokens and the window before. Decode has no `span`.

        A chunk too long for the layer's own ring gets a wider one in the workspace, whose last rows are kept.
        """
        ring, reach = self.rings[layer], self._reach
        slots, capacity, width = ring.shape
        if span is None or min(newest + reach, span.positions.stop) <= capacity:
            yield ring
            return
        stop = span.positions.stop
        start = stop - newest
        wide_ring = workspace.take((newest + reach, width), ring.dtype)
        copy_now(ring_copies(wide_ring, ring[span.slot], range(max(0, start - reach), start)))
        yield wide_ring.expand(slots, -1, -1)
        copy_now(ring_copies(ring[span.slot], wide_ring, range(max(start, stop - capacity), stop)))

    @property
    def saved_bytes(self) -> int:
        return self.rings[:, 0, : self._reach].nbytes

    def saving(self, saved: Tensor, slot: int, length: int) -> Iterator[Copy]:
        """The copies that save the window before position `length` to uint8 `saved`. Reversed, they restore it."""
        layers = saved.view(torch.float16).view(len(self.rings), self._reach, -1)
        rows = range(max(0, length - self._reach), length)
        for target, source in ring_copies(layers.transpose(0, 1), self.rings[:, slot].transpose(0, 1), rows):
            yield from zip(target.unbind(1), source.unbind(1), strict=True)  # a copy to the host must be contiguous


def ring_copies(target: Tensor, source: Tensor, rows: range) -> Iterator[Copy]:
    """The copies that move `rows` between two rings, each of which has row j at j % its length."""
    start = rows.start
    while start < rows.stop:
        source_row, target_row = start % len(source), start % len(target)
        count = min(rows.stop - start, len(source) - source_row, len(target) - target_row)
        yield target[target_row : target_row + count], source[source_row : source_row + count]
        start += count
