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

    def begin_pass(self, memory: Tensor) -> None:  # noqa: B027 (a workspace with memory of its own needs nothing)
        """Gives back everything, and offers `memory` for the next pass."""

    def set_aside(self) -> AbstractContextManager[None]:
        """A context for other passes, in other memory. Afterwards this pass goes on with what it had taken."""
        return nullcontext()


class HeapWorkspace(Workspace):
    """Leaves allocation to torch, as the reference ops do for their own temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self._device)

    def scope(self) -> AbstractContextManager[None]:
        return nullcontext()


class StackWorkspace(Workspace):
    """A stack in one buffer. The same pass gets the same addresses, which is what a CUDA graph needs."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self.top = 0
        # Every layer takes the same tensors, and making one costs as much as a launch. Each is kept with its end.
        self._taken: dict[tuple[int, tuple[int, ...], torch.dtype], tuple[Tensor, int]] = {}
        self.peak_bytes = 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        key = self.top, tuple(shape), dtype
        if (taken := self._taken.get(key)) is None:
            taken = self._taken[key] = self._cut(*key)
        tensor, self.top = taken
        if self.top > self.peak_bytes:
            self.peak_bytes = self.top
        return tensor

    def scope(self) -> AbstractContextManager[None]:
        return _Scope(self)

    def begin_pass(self, memory: Tensor) -> None:
        self._buffer, self.top, self._taken = memory, 0, {}

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        own = self._buffer, self.top, self._taken
        yield
        self._buffer, self.top, self._taken = own

    def _cut(self, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, int]:
        stop = start + math.prod(shape) * dtype.itemsize
        if stop > self._buffer.numel():
            raise FaultError(
                f"a pass needs at least {stop} bytes of workspace, and {self._buffer.numel()} were set aside"
            )
        return self._buffer[start:stop].view(dtype).view(shape), aligned(stop)


class _Scope:
    """A class, as a pass opens hundreds of these and a generator's context costs several times as much."""

    def __init__(self, workspace: StackWorkspace) -> None:
        self._workspace = workspace

    def __enter__(self) -> None:
        self._top = self._workspace.top

    def __exit__(self, *_: object) -> None:
        self._workspace.top = self._top
