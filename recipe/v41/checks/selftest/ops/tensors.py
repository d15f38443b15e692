"""Reaching the tensors inside operands and results, and the memory behind a strided one."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

_INTEGERS_BY_SIZE = {dtype.itemsize: dtype for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)}


def mapped(value: Any, change: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """`value` with each tensor in it replaced by `change(its dotted path, it)`."""

    def inner(key: object, part: Any) -> Any:
        return mapped(part, change, f"{path}.{key}" if path else str(key))

    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, dict):
        return {key: inner(key, part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(inner(index, part) for index, part in enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: inner(field.name, getattr(value, field.name)) for field in fields(value)})
    return value


def by_path(value: Any, path: str = "") -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    mapped(value, found.setdefault, path)
    return found


def extent(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last, flat, with any gaps between its rows."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach + 1 if tensor.numel() else 0,), (1,))


def unexpanded(tensor: Tensor) -> Tensor:
    """A view that can be written to: axes of stride 0 are cut to one entry."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def strided_clone(tensor: Tensor) -> Tensor:
    return extent(tensor).clone().as_strided(tensor.shape, tensor.stride())


def same_bits(a: Tensor, b: Tensor) -> bool:
    integers = _INTEGERS_BY_SIZE[a.dtype.itemsize]
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))
