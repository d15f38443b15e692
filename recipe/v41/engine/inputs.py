"""A pass's inputs, at fixed addresses on the device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from v41.checkpoint.files import Checkpoint
from v41.memory.engram.round import RoundEngram
from v41.memory.host_buffer import PinnedWords
from v41.memory.kv.store import SLOT, Span
from v41.memory.transfers import Copy
from v41.model.step import Step, Tail, whole_pass
from v41.ops.interface import Ops
from v41.ops.matrix import Layout, Matrix
from v41.ops.operands import DECODE_ROWS, Rows

_NUMBERS = 3  # for each token: its id, its position and its sequence slot


class StepInputs:
    """The buffers of a pass's inputs. A prefill copies to them; a round's graph fetches them from host memory."""

    def __init__(self, checkpoint: Checkpoint, engram_columns: range, max_tokens: int, device: torch.device) -> None:
        geometry = checkpoint.geometry
        self._engram_layers = geometry.engram_layers
        self._engram_type = checkpoint.engram_table.type
        self._engram_width = len(engram_columns) * geometry.engram_head_dim
        self._numbers = torch.zeros(_NUMBERS * max_tokens, dtype=torch.int32, device=device)
        self._engram_bytes = torch.zeros(self._engram_size(max_tokens), dtype=torch.uint8, device=device)
        self._posted_numbers = PinnedWords(_NUMBERS * DECODE_ROWS, device)
        self.round_engram = RoundEngram(self._engram_layers, self._engram_layout(1), device)

    @property
    def nbytes(self) -> int:
        return self._numbers.nbytes + self._engram_bytes.nbytes

    def write(self, tokens: Sequence[int], span: Span, engram_blocks: np.ndarray) -> None:
        positions = span.positions
        numbers = np.empty((_NUMBERS, len(positions)), dtype=np.int32)
        numbers[0] = tokens[positions.start : positions.stop]
        numbers[1] = np.arange(positions.start, positions.stop)
        numbers[2] = span.slot
        self._tokens_positions_slots(len(positions)).copy_(torch.from_numpy(numbers))

        on_device = self._engram_data(len(positions))
        packed = torch.empty_like(on_device, device="cpu")
        self._engram_layout(len(positions)).pack(torch.from_numpy(engram_blocks), packed)
        on_device.copy_(packed)

    def post(self, tokens: Sequence[int], positions: range) -> None:
        numbers = *tokens[positions.start : positions.stop], *positions, *[SLOT] * len(positions)
        self._posted_numbers.array[: len(numbers)] = numbers

    def fetches(self, count: int) -> list[Copy]:
        """The copy that brings in what was posted for `count` tokens."""
        return [(self._numbers[: _NUMBERS * count], self._posted_numbers.tensor[: _NUMBERS * count])]

    def round_step(self, ops: Ops, count: int, max_seq_len: int) -> Step:
        tails, fetch = whole_pass(ops.geometry, count), partial(self.round_engram.fetch, ops)
        return self.step(count, max_seq_len, None, tails, count, fetch_engram=fetch)

    def step(
        self,
        count: int,
        max_seq_len: int,
        span: Span | None,
        tails: tuple[Tail, ...],
        outputs: int,
        replayed: int = 0,
        fetch_engram: Callable[[int, Matrix], None] | None = None,
    ) -> Step:
        """A step that reads whatever was last written or fetched for `count` tokens."""
        tokens, positions, slots = self._tokens_positions_slots(count)
        layout = self._engram_layout(count)
        engram_rows = {
            layer: Matrix(layout, data, range(layout.columns))
            for layer, data in zip(self._engram_layers, self._engram_data(count), strict=True)
        }
        return Step(
            tokens, Rows(positions, slots, max_seq_len), span, engram_rows, tails, outputs, replayed, fetch_engram
        )

    def close(self) -> None:
        self._posted_numbers.close()
        self.round_engram.close()

    def _tokens_positions_slots(self, count: int) -> Tensor:
        return self._numbers[: _NUMBERS * count].view(_NUMBERS, count)

    def _engram_layout(self, count: int) -> Layout:
        return Layout(self._engram_type, count, self._engram_width)

    def _engram_size(self, count: int) -> int:
        return len(self._engram_layers) * self._engram_layout(count).nbytes

    def _engram_data(self, count: int) -> Tensor:
        return self._engram_bytes[: self._engram_size(count)].view(len(self._engram_layers), -1)
