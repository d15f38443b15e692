"""Holds this rank's slice of every routed expert, in one arena."""

from collections.abc import Sequence

import torch
from torch import Tensor

from v41.ops.matrix import ExpertLayout, RoutedExperts


class ExpertStore:
    def __init__(self, layouts: Sequence[ExpertLayout], experts: int, device: torch.device) -> None:
        self._experts = experts
        self._starts = [experts * sum(layout.nbytes for layout in layouts[:layer]) for layer in range(len(layouts) + 1)]
        self._arena = torch.empty(self._starts[-1], dtype=torch.uint8, device=device)
        self.layers = [
            RoutedExperts(layout, self._arena, start + layout.nbytes * torch.arange(experts, device=device))
            for layout, start in zip(layouts, self._starts, strict=False)
        ]

    @property
    def nbytes(self) -> int:
        return self._arena.nbytes

    def fill(self, layer: int, experts: range, gate: Tensor, up: Tensor, down: Tensor) -> None:
        """Takes ggml blocks [experts, rows, row bytes]."""
        layout = self.layers[layer].layout
        layer_slots = self._arena[self._starts[layer] : self._starts[layer + 1]].view(self._experts, layout.nbytes)
        slots = layer_slots[experts.start : experts.stop]
        layout.gate_up.pack(torch.cat([gate.to(slots.device), up.to(slots.device)], dim=1), slots)
        layout.down.pack(down, slots[:, layout.down_offset :])
