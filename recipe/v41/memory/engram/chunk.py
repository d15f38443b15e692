"""A chunk's Engram rows, which the disk reads while the layers before theirs run."""

from collections.abc import Mapping, Sequence

import torch

from v41.memory.engram.reader import Blocks, EngramReader
from v41.ops.matrix import Matrix

POLL_SECONDS = 0.005
"""How long a chunk waits for the disk at a time. In between, it can be paused or cancelled."""


class ChunkEngram:
    """Brings each Engram layer's rows to the device once they are read, and then has the next chunk's read."""

    def __init__(self, reader: EngramReader, tokens: Sequence[int], positions: range, chunk: int) -> None:
        """Starts reading for `positions` of `tokens`. The chunk that follows has up to `chunk` of the rest."""
        self._reader = reader
        self._own = tokens, positions.start, positions.stop
        self._following = tokens, positions.stop, min(positions.stop + chunk, len(tokens))
        self._is_last = positions.stop == len(tokens)
        self._uploaded = 0
        reader.prefetch(*self._own)

    def upload(self, targets: Mapping[int, Matrix], layer: int) -> bool:
        """Call before each layer. It fills what it can of `targets`, and says whether `layer` has what it needs.

        A chunk that has overtaken this one has cancelled its reads, so each call asks for them anew.
        """
        needed = sum(own <= layer for own in targets)
        if self._uploaded < len(targets):
            self._reader.prefetch(*self._own)
            arrived = self._reader.prefetched(needed if needed > self._uploaded else 0, POLL_SECONDS)
            for target, blocks in list(zip(targets.values(), arrived, strict=False))[self._uploaded :]:
                fill(target, blocks)
                self._uploaded += 1
        if self._uploaded == len(targets) and not self._is_last:
            self._reader.prefetch(*self._following)
        return self._uploaded >= needed


def fill(target: Matrix, blocks: Blocks) -> None:
    packed = torch.empty_like(target.data, device="cpu")
    target.layout.pack_in_a_pass(blocks, packed.numpy())
    target.data.copy_(packed, non_blocking=True)  # it is pageable, so the driver has read it when the call returns
