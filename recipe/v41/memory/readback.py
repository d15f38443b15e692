"""Brings a few integers to the host without holding it up until they are needed."""

import numpy as np
import torch
from torch import Tensor

from v41.memory.host_buffer import HostBuffer


class Readback:
    """Takes up to `capacity` int32 values at a time."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._buffer = HostBuffer(capacity * torch.int32.itemsize, device)
        self._values = self._buffer.tensor.view(torch.int32)
        self._done = torch.cuda.Event() if device.type == "cuda" else None
        self._targets: list[Tensor] = []

    def start(self, *sources: Tensor) -> None:
        self._targets, used = [], 0
        for source in sources:
            target = self._values[used : used + source.numel()].view(source.shape)
            self._targets.append(target.copy_(source, non_blocking=True))
            used += source.numel()
        if self._done is not None:
            self._done.record()

    def finish(self) -> list[np.ndarray]:
        """Waits for nothing that the device was given after `start`."""
        if self._done is not None:
            self._done.synchronize()
        return [target.numpy().copy() for target in self._targets]

    def close(self) -> None:
        self._buffer.close()
