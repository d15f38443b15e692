"""Memory that shows a kernel's stray reads and writes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from v41.checks.selftest.ops.tensors import extent
from v41.ops.workspace import Workspace

# Repeated, this word is NaN as FP16, BF16 and FP32. As an integer it is no valid index, and not the padding -1.
_POISON = 0x7FF5
_WORD = torch.int16
_GUARD_WORDS = 2048


@dataclass(frozen=True)
class _Allocation:
    label: str
    words: Tensor  # a guard, the tensor, a guard


class GuardedWorkspace(Workspace):
    """Gives each tensor memory of its own between two guards, poisoned when taken and again when given back."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._allocations: list[_Allocation] = []

    @property
    def taken_bytes(self) -> int:
        return sum(allocation.words.nbytes for allocation in self._allocations)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._allocate(f"a workspace tensor {list(shape)} of {dtype}", math.prod(shape), dtype).view(*shape)

    def place(self, label: str, tensor: Tensor) -> Tensor:
        """A guarded copy with the same strides."""
        source = extent(tensor)
        return self._allocate(label, len(source), source.dtype).copy_(source).as_strided(tensor.shape, tensor.stride())

    @contextmanager
    def scope(self) -> Iterator[None]:
        first = len(self._allocations)
        yield
        for allocation in self._allocations[first:]:
            allocation.words[_GUARD_WORDS:-_GUARD_WORDS].fill_(_POISON)

    def reset(self) -> None:
        self._allocations.clear()

    def breaches(self) -> list[str]:
        if not self._allocations:
            return []
        sides = {"before the start": slice(_GUARD_WORDS), "past the end": slice(-_GUARD_WORDS, None)}
        guards = [(f"{side} of {a.label}", a.words[part]) for a in self._allocations for side, part in sides.items()]
        changed = (torch.stack([words for _, words in guards]) != _POISON).sum(1).tolist()
        return [
            f"wrote {count * _WORD.itemsize} bytes {where}"
            for (where, _), count in zip(guards, changed, strict=True)
            if count
        ]

    def _allocate(self, label: str, count: int, dtype: torch.dtype) -> Tensor:
        nbytes = count * dtype.itemsize
        size = 2 * _GUARD_WORDS + math.ceil(nbytes / _WORD.itemsize)
        words = torch.full((size,), _POISON, dtype=_WORD, device=self._device)
        self._allocations.append(_Allocation(label, words))
        return words[_GUARD_WORDS:].view(torch.uint8)[:nbytes].view(dtype)
