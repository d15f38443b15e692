"""Records the launches that some code makes, to make them again on other weights without running that code."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from torch import Tensor

from v41.ops.toolchain.arguments import ArgumentBlock

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class _Launch(NamedTuple):
    block: ArgumentBlock
    arguments: bytes
    start: Callable[[], None]  # launches the kernel with what `block` holds


class _Call(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]


_Move = tuple[int, int, int]  # the argument's place, the index of a movable tensor, and the offset in that tensor
_steps: ContextVar[list[_Launch | _Call] | None] = ContextVar("recorded_steps", default=None)


def record_launch(block: ArgumentBlock, start: Callable[[], None]) -> None:
    if (steps := _steps.get()) is not None:
        steps.append(_Launch(block, block.saved(), start))


def host_call(function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Calls `function` now, and again in each playback of the code that has called this.

    A recording misses all else but our launches: torch's kernels, collectives, and changes to Python's objects.
    A playback drops the result, so `function` must work in place.
    """
    if (steps := _steps.get()) is None:
        return function(*arguments)
    steps.append(_Call(function, arguments))
    return _run_recording(None, function, *arguments)


def _run_recording(
    steps: list[_Launch | _Call] | None, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
) -> _Result:
    token = _steps.set(steps)
    try:
        return function(*arguments)
    finally:
        _steps.reset(token)


class Recording:
    """Launches and host calls, in order. A playback puts other tensors of the same shapes in place of the `movable`.

    Addresses within `fixed` stay as they are, and so do those in none of the movable tensors.
    """

    def __init__(self, movable: Sequence[Tensor], fixed: range) -> None:
        self._movable = movable
        self._fixed = fixed
        self._steps: list[_Launch | _Call] = []
        self._moves: list[list[_Move]] | None = None  # found at the first playback, as some recordings have none

    def record(self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """Runs `function`, and records what it does."""
        if _steps.get() is not None:
            raise RuntimeError("recordings cannot be nested")
        return _run_recording(self._steps, function, *arguments)

    def play(self, movable: Sequence[Tensor]) -> None:
        if self._moves is None:
            extents = list(map(extent, self._movable))
            self._moves = [list(self._moves_in(step, extents)) for step in self._steps]
        for step, moves in zip(self._steps, self._moves, strict=True):
            if isinstance(step, _Launch):
                slots = step.block.restore(step.arguments)
                for place, index, offset in moves:
                    slots[place] = movable[index].data_ptr() + offset
                step.start()
            else:
                arguments = list(step.arguments)
                for place, index, _ in moves:
                    arguments[place] = movable[index]
                step.function(*arguments)

    def _moves_in(self, step: _Launch | _Call, extents: Sequence[range]) -> Iterator[_Move]:
        if isinstance(step, _Launch):
            name, addresses = step.block.kernel.name, step.block.addresses_in(step.arguments)
        else:
            name = getattr(step.function, "__name__", "a host call")
            addresses = {i: each.data_ptr() for i, each in enumerate(step.arguments) if isinstance(each, Tensor)}
        for place, address in addresses.items():
            if not address or address in self._fixed:
                continue
            owners = [index for index, own in enumerate(extents) if address in own]
            if len(owners) > 1:
                raise ValueError(f"argument {place} of {name} lies in {len(owners)} tensors that may move apart")
            for index in owners:
                if isinstance(step, _Call) and step.arguments[place] is not self._movable[index]:
                    raise ValueError(f"argument {place} of {name} is a view of a tensor that may move")
                yield place, index, address - extents[index].start


def extent(tensor: Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():  # as an empty one is
        return range(start, start + tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * tensor.itemsize)
