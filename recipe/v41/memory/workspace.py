"""Scratch memory for a pass."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from v41.errors import FaultError

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Workspace(ABC):
    @abstractmethod
    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor that lasts until the innermost open scope closes."""

    @abstractmethod
    def scope(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def reset(self) -> None:
        """Gives back everything, at the start of a pass."""


class HeapWorkspace(Workspace):
    """Leaves allocation to torch, as the reference ops do for their own temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self._device)

    def scope(self) -> AbstractContextManager[None]:
        return nullcontext()

    def reset(self) -> None:
        pass


class StackWorkspace(Workspace):
    """A stack in one buffer. The same pass gets the same addresses, which is what a CUDA graph needs."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._top = 0
        self.peak_bytes = 0

    @classmethod
    def for_measuring(cls) -> "StackWorkspace":
        """A workspace without memory or limit: run a pass on it, then read `peak_bytes`."""
        return cls(torch.empty(1 << 48, dtype=torch.uint8, device="meta"))

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        start = self._top
        stop = start + math.prod(shape) * dtype.itemsize
        if stop > self._buffer.numel():
            raise FaultError(
                f"a pass needs at least {stop} bytes of workspace, and {self._buffer.numel()} were set aside"
            )
        self._top = aligned(stop)
        self.peak_bytes = max(self.peak_bytes, self._top)
        return self._buffer[start:stop].view(dtype).view(shape)

    @contextmanager
    def scope(self) -> Iterator[None]:
        top = self._top
        try:
            yield
        finally:
            self._top = top

    def reset(self) -> None:
        self._top = 0
