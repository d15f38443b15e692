"""What attention remembers of each sequence: window rings, global rows, and tokens waiting for their partner.

Everything is addressed by position, and a pass reads nothing at or after its own positions that it has not written.
So going back a few tokens, as after rejected drafts, needs no clean-up: the next pass overwrites them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.memory.workspace import Workspace
from v41.ops.operands import DECODE_ROWS

WAITING_ROWS = DECODE_ROWS + 2
"""Holds a decode step and the token before it."""


@dataclass(frozen=True)
class GlobalRows:
    latents: Tensor  # [slots, rows, d]
    keys: Tensor  # [slots, rows, di]
    waiting: Tensor  # [slots, WAITING_ROWS, 2, d]; only pairs use it


@dataclass(frozen=True)
class Span:
    """A prefill chunk: consecutive positions of one sequence."""

    slot: int
    positions: range


class KvStore:
    """Rows are held as FP16, in which their rounded values are exact."""

    def __init__(self, geometry: Geometry, slots: int, length: int, device: torch.device, wide: torch.dtype) -> None:
        def cache(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
            return torch.empty((slots, *shape), dtype=dtype, device=device)

        def global_rows(ratio: int) -> GlobalRows:
            rows = -(-length // ratio)
            return GlobalRows(
                latents=cache(rows, geometry.head_dim),
                keys=cache(rows, geometry.index_head_dim),
                waiting=cache(WAITING_ROWS, 2, geometry.head_dim, dtype=wide),
            )

        self._reach = geometry.window - 1
        ring_rows = max(2 * geometry.window, geometry.window + DECODE_ROWS)
        self.rings = [cache(ring_rows, geometry.head_dim) for _ in range(geometry.layers)]
        self.sources = {layer: global_rows(geometry.compress_ratios[layer]) for layer in geometry.kv_source_layers}

    @property
    def nbytes(self) -> int:
        global_bytes = sum(s.latents.nbytes + s.keys.nbytes + s.waiting.nbytes for s in self.sources.values())
        return global_bytes + sum(ring.nbytes for ring in self.rings)

    @contextmanager
    def window(self, layer: int, span: Span | None, workspace: Workspace) -> Iterator[Tensor]:
        """A ring that holds the window rows of a pass and those before it. A decode step has no `span`.

        A chunk too long for the layer's own ring gets a wider one in the workspace, whose newest rows are kept.
        """
        ring = self.rings[layer]
        slots, capacity, width = ring.shape
        if span is None or len(span.positions) + self._reach <= capacity:
            yield ring
            return
        start, stop = span.positions.start, span.positions.stop
        wide_ring = workspace.take((len(span.positions) + self._reach, width), ring.dtype)
        _copy_rows(ring[span.slot], wide_ring, max(0, start - self._reach), start)
        yield wide_ring.expand(slots, -1, -1)
        _copy_rows(wide_ring, ring[span.slot], max(start, stop - capacity), stop)


def _copy_rows(source: Tensor, target: Tensor, start: int, stop: int) -> None:
    """Copies positions `start` to `stop` between two rings."""
    while start < stop:
        source_row, target_row = start % len(source), start % len(target)
        count = min(stop - start, len(source) - source_row, len(target) - target_row)
        target[target_row : target_row + count] = source[source_row : source_row + count]
        start += count
