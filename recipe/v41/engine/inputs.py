"""A pass's tokens, positions and Engram rows on the device."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from v41.checkpoint.files import Checkpoint
from v41.memory.engram.round import RoundEngram
from v41.memory.host_buffer import PinnedWords
from v41.memory.kv.windows import Span
from v41.memory.transfers import Copy
from v41.model.step import Step, Tail, whole_pass
from v41.ops.interface import Ops
from v41.ops.matrix import Layout, Matrix
from v41.ops.operands import Rows

_NUMBERS = 3  # for each token: its id, its position and its sequence slot


class RoundPart(NamedTuple):
    """One sequence's rows in a round: its `tokens` from position `start` on."""

    slot: int
    tokens: Sequence[int]
    start: int

    @property
    def positions(self) -> range:
        return range(self.start, len(self.tokens))


class StepInputs:
    """A chunk's inputs lie in its own workspace. A round's graph fetches its inputs from host memory."""

    def __init__(self, checkpoint: Checkpoint, engram_columns: range, round_rows: int, device: torch.device) -> None:
        geometry = checkpoint.geometry
        self._engram_layers = geometry.engram_layers
        self._engram_type = checkpoint.engram_table.type
        self._engram_width = len(engram_columns) * geometry.engram_head_dim
        self._posted_numbers = PinnedWords(_NUMBERS * round_rows, device)
        self.round_engram = RoundEngram(self._engram_layers, self._engram_layout(1), round_rows, device)

    def chunk_step(
        self,
        ops: Ops,
        span: Span,
        tokens: Sequence[int],
        tails: tuple[Tail, ...],
        outputs: int,
        replayed: int = 0,
    ) -> Step:
        """The step for `span` of the sequence `tokens`. Its Engram rows are left to fill, and without `tokens` all."""
        positions, count = span.positions, len(span.positions)
        numbers, engram = self._take(ops, count)
        if len(tokens):
            on_host = np.empty((_NUMBERS, count), dtype=np.int32)
            on_host[0] = tokens[positions.start : positions.stop]
            on_host[1] = np.arange(positions.start, positions.stop)
            on_host[2] = span.slot
            numbers.copy_(torch.from_numpy(on_host), non_blocking=True)  # pageable, so it has been read by now
        rows = Rows(numbers[1], numbers[2], positions.stop)
        return Step(numbers[0], rows, span, self._engram_rows(engram, count), tails, outputs, replayed)

    def post(self, batch: Sequence[RoundPart]) -> None:
        ids = [token for part in batch for token in part.tokens[part.start :]]
        positions = [position for part in batch for position in part.positions]
        slots = [part.slot for part in batch for _ in part.positions]
        self._posted_numbers.array[: _NUMBERS * len(ids)] = ids + positions + slots

    def round_step(self, ops: Ops, count: int, max_seq_len: int) -> tuple[Step, list[Copy]]:
        """The step for `count` rows, and the copy that brings in what was posted for them."""
        numbers, engram = self._take(ops, count)
        rows, tails = Rows(numbers[1], numbers[2], max_seq_len), whole_pass(ops.geometry, count)
        fetch = partial(self.round_engram.fetch, ops)
        step = Step(numbers[0], rows, None, self._engram_rows(engram, count), tails, count, fetch_engram=fetch)
        return step, [(numbers.flatten(), self._posted_numbers.tensor[: numbers.numel()])]

    def close(self) -> None:
        self._posted_numbers.close()
        self.round_engram.close()

    def _take(self, ops: Ops, count: int) -> tuple[Tensor, Tensor]:
        engram_shape = len(self._engram_layers), self._engram_layout(count).nbytes
        return ops.workspace.take((_NUMBERS, count), torch.int32), ops.workspace.take(engram_shape, torch.uint8)

    def _engram_layout(self, count: int) -> Layout:
        return Layout(self._engram_type, count, self._engram_width)

    def _engram_rows(self, data: Tensor, count: int) -> dict[int, Matrix]:
        layout = self._engram_layout(count)
        return {
            layer: Matrix(layout, own, range(layout.columns))
            for layer, own in zip(self._engram_layers, data, strict=True)
        }
