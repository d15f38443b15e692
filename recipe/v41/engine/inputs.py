"""A pass's inputs, at fixed addresses on the device."""

from collections.abc import Sequence

import numpy as np
import torch

from v41.checkpoint.files import Checkpoint
from v41.memory.kv import Span
from v41.model.step import Step, Tail
from v41.ops.matrix import Layout, Matrix
from v41.ops.operands import Rows


class StepInputs:
    def __init__(self, checkpoint: Checkpoint, engram_columns: range, max_tokens: int, device: torch.device) -> None:
        geometry = checkpoint.geometry
        self._engram_layers = geometry.engram_layers
        self._engram_type = checkpoint.engram_table.type
        self._engram_width = len(engram_columns) * geometry.engram_head_dim
        self._numbers = torch.zeros(3 * max_tokens, dtype=torch.int32, device=device)
        engram_bytes = len(self._engram_layers) * self._engram_layout(max_tokens).nbytes
        self._engram_bytes = torch.zeros(engram_bytes, dtype=torch.uint8, device=device)

    @property
    def nbytes(self) -> int:
        return self._numbers.nbytes + self._engram_bytes.nbytes

    def write(self, tokens: Sequence[int], span: Span, engram_blocks: np.ndarray) -> None:
        positions = span.positions
        numbers = np.empty((3, len(positions)), dtype=np.int32)
        numbers[0] = tokens[positions.start : positions.stop]
        numbers[1] = np.arange(positions.start, positions.stop)
        numbers[2] = span.slot
        self._tokens_positions_slots(len(positions)).copy_(torch.from_numpy(numbers))

        on_device = self._engram_data(len(positions))
        packed = torch.empty_like(on_device, device="cpu")
        self._engram_layout(len(positions)).pack(torch.from_numpy(engram_blocks), packed)
        on_device.copy_(packed)

    def step(self, count: int, horizon: int, span: Span | None, tails: tuple[Tail, ...], outputs: int) -> Step:
        """A step that reads whatever was last written for `count` tokens."""
        tokens, positions, slots = self._tokens_positions_slots(count)
        layout = self._engram_layout(count)
        engram_rows = {
            layer: Matrix(layout, data, range(layout.columns))
            for layer, data in zip(self._engram_layers, self._engram_data(count), strict=True)
        }
        return Step(tokens, Rows(positions, slots, horizon), span, engram_rows, tails, outputs)

    def _tokens_positions_slots(self, count: int) -> torch.Tensor:
        return self._numbers[: 3 * count].view(3, count)

    def _engram_layout(self, count: int) -> Layout:
        return Layout(self._engram_type, count, self._engram_width)

    def _engram_data(self, count: int) -> torch.Tensor:
        shape = (len(self._engram_layers), self._engram_layout(count).nbytes)
        return self._engram_bytes[: shape[0] * shape[1]].view(shape)
