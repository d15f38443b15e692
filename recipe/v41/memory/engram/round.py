"""A round's Engram rows, which may still be on their way from the disk when its graph starts."""

import numpy as np
import torch

from v41.errors import FaultError
from v41.memory.host_buffer import PinnedWords
from v41.ops.interface import GAVE_UP, Ops
from v41.ops.matrix import Layout, Matrix

TIMEOUT_SECONDS = 70.0
"""How long a round waits for its rows: longer than the reader waits for the disk, shorter than the peers wait."""

_NANOSECONDS = 10**9


class RoundEngram:
    """A `RowSink`. The reader's thread posts each layer's rows in pinned memory, and the pass waits for them there."""

    def __init__(self, layers: tuple[int, ...], layout: Layout, most_rows: int, device: torch.device) -> None:
        """`layout` describes one token's rows in one layer."""
        self._layers = layers
        self._layouts = {rows: Layout(layout.type, rows, layout.columns) for rows in range(1, most_rows + 1)}
        self._words = PinnedWords(len(layers) * self._layouts[most_rows].nbytes // torch.int32.itemsize, device)
        self._ready = PinnedWords(len(layers), device)
        self._waited = PinnedWords(torch.int64.itemsize // torch.int32.itemsize, device)
        self._posted = self._words.array.view(np.uint8).reshape(len(layers), -1)
        self._waited_nanoseconds = self._waited.array.view(np.int64)
        self._checked_nanoseconds = 0  # a running pass may be changing the count

    def expect(self) -> None:
        self._ready.array.fill(0)

    def take(self, index: int, blocks: np.ndarray) -> None:
        self._layouts[len(blocks)].pack_in_a_pass(blocks, self._posted[index])
        self._ready.array[index] = 1  # x86-64 keeps stores in order

    def release(self) -> None:
        self._ready.array.fill(1)

    def fetch(self, ops: Ops, layer: int, rows: Matrix) -> None:
        """Issues the op that waits for `layer`'s rows and copies them to `rows`."""
        index = self._layers.index(layer)
        ops.copy_when_ready(
            rows.data,
            self._words.tensor.view(torch.uint8).view(len(self._layers), -1)[index, : len(rows.data)],
            self._ready.tensor[index : index + 1],
            int(TIMEOUT_SECONDS * _NANOSECONDS),
            self._waited.tensor.view(torch.int64),
        )

    def check(self) -> None:
        """Raises if a finished pass timed out waiting for its rows. After one failure, every pass fails."""
        if (waited := int(self._waited_nanoseconds[0])) == GAVE_UP:
            raise FaultError(f"a round waited {TIMEOUT_SECONDS:g} s for rows of the Engram table; check its disk")
        self._checked_nanoseconds = waited

    def counters(self) -> dict[str, float]:
        return {"round_engram_wait_seconds": self._checked_nanoseconds / _NANOSECONDS}

    def close(self) -> None:
        for words in (self._words, self._ready, self._waited):
            words.close()
