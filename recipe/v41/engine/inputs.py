"""A pass's inputs, at fixed addresses on the device."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.formats import row_bytes
from v41.memory.kv import SLOT, Span
from v41.memory.pinned_words import PinnedWords
from v41.memory.transfers import Copy
from v41.model.step import Step, Tail
from v41.ops.bit_order import is_reordered
from v41.ops.matrix import Layout, Matrix
from v41.ops.operands import DECODE_ROWS, Rows

_NUMBERS = 3  # of a token: its id, its position and its slot


class StepInputs:
    """A prefill's are copied to the device. A round's are only posted in host memory, and its graph fetches them."""

    def __init__(self, checkpoint: Checkpoint, engram_columns: range, max_tokens: int, device: torch.device) -> None:
        geometry = checkpoint.geometry
        self._engram_layers = geometry.engram_layers
        self._engram_type = checkpoint.engram_table.type
        self._engram_width = len(engram_columns) * geometry.engram_head_dim
        self._numbers = torch.zeros(_NUMBERS * max_tokens, dtype=torch.int32, device=device)
        self._engram_bytes = torch.zeros(self._engram_size(max_tokens), dtype=torch.uint8, device=device)
        self._posted_numbers = PinnedWords(_NUMBERS * DECODE_ROWS, device)
        self._posted_engram = PinnedWords(self._engram_size(DECODE_ROWS) // torch.int32.itemsize, device)
        self._engram_orders = {
            count: _packing_order(self._engram_layout(count), len(self._engram_layers))
            for count in range(1, DECODE_ROWS + 1)
            if not is_reordered(self._engram_type)
        }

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

        on_device = self._engram_data(self._engram_bytes, len(positions))
        packed = torch.empty_like(on_device, device="cpu")
        self._engram_layout(len(positions)).pack(torch.from_numpy(engram_blocks), packed)
        on_device.copy_(packed)

    def post(self, tokens: Sequence[int], positions: range, engram_blocks: np.ndarray) -> None:
        count = len(positions)
        numbers = *tokens[positions.start : positions.stop], *positions, *[SLOT] * count
        self._posted_numbers.array[: len(numbers)] = numbers
        if (order := self._engram_orders.get(count)) is not None:
            engram_blocks.take(order, out=self._posted_engram.array.view(np.uint8)[: len(order)], mode="clip")
        else:
            posted = self._engram_data(self._posted_engram.tensor.view(torch.uint8), count)
            self._engram_layout(count).pack(torch.from_numpy(engram_blocks), posted)

    def fetches(self, count: int) -> list[Copy]:
        """The copies that bring in what was posted for `count` tokens."""
        numbers, nbytes = _NUMBERS * count, self._engram_size(count)
        return [
            (self._numbers[:numbers], self._posted_numbers.tensor[:numbers]),
            (self._engram_bytes[:nbytes], self._posted_engram.tensor.view(torch.uint8)[:nbytes]),
        ]

    def step(
        self, count: int, horizon: int, span: Span | None, tails: tuple[Tail, ...], outputs: int, replayed: int = 0
    ) -> Step:
        """A step that reads whatever was last written or fetched for `count` tokens."""
        tokens, positions, slots = self._tokens_positions_slots(count)
        layout = self._engram_layout(count)
        engram_rows = {
            layer: Matrix(layout, data, range(layout.columns))
            for layer, data in zip(self._engram_layers, self._engram_data(self._engram_bytes, count), strict=True)
        }
        return Step(tokens, Rows(positions, slots, horizon), span, engram_rows, tails, outputs, replayed)

    def close(self) -> None:
        self._posted_numbers.close()
        self._posted_engram.close()

    def _tokens_positions_slots(self, count: int) -> Tensor:
        return self._numbers[: _NUMBERS * count].view(_NUMBERS, count)

    def _engram_layout(self, count: int) -> Layout:
        return Layout(self._engram_type, count, self._engram_width)

    def _engram_size(self, count: int) -> int:
        return len(self._engram_layers) * self._engram_layout(count).nbytes

    def _engram_data(self, memory: Tensor, count: int) -> Tensor:
        return memory[: self._engram_size(count)].view(len(self._engram_layers), self._engram_layout(count).nbytes)


@cache
def _packing_order(layout: Layout, matrices: int) -> np.ndarray:
    """Which byte of the blocks `layout.pack` puts in each place, for a type whose bytes it moves whole."""
    shape = matrices, layout.rows, row_bytes(layout.type, layout.columns)
    sources = torch.arange(np.prod(shape)).view(shape)
    order = torch.zeros((matrices, layout.nbytes), dtype=torch.int64)
    layout.pack(sources, order)
    return order.flatten().numpy()
