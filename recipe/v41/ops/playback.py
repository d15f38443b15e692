"""Spares a short chunk most of its Python: a part of a layer runs once, and like layers play its launches back."""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Protocol, TypeVar, TypeVarTuple

from torch import Tensor

from v41.ops.toolchain.recording import Recording, extent
from v41.ops.workspace import StackWorkspace

_Result = TypeVar("_Result")
_Operands = TypeVarTuple("_Operands")

_CHECKED_ALIGNMENT = 16
"""The most that a kernel's wrapper asks for. A playback skips its checks, so other weights must be aligned alike."""

_Description = tuple[Hashable, tuple[Tensor, ...], object]
"""All that a part's launches can depend on in an operand, its tensors that may move, and the operand itself."""


class Playback(Protocol):
    """Gives `part(*operands)`, or the same launches and result without running it. So a part must keep three rules.

    Whatever differs from layer to layer is an operand. Any effect but our launches is a `host_call`. Its result lies in
    the workspace.
    """

    def __call__(self, part: Callable[[*_Operands], _Result], /, *operands: *_Operands) -> _Result: ...


def run_directly(part: Callable[[*_Operands], _Result], /, *operands: *_Operands) -> _Result:
    return part(*operands)


class ChangingOperand:
    """An operand that changes during a pass. All others are tensors, frozen dataclasses, tuples or plain values."""

    def as_operands(self) -> tuple[object, ...]:
        """All that a part can read of it just now."""
        raise NotImplementedError  # not an ABC, for which `isinstance` is several times slower


class Descriptions:
    """Describes operands, each object once. Tensors within `fixed` are told apart by address, and others by shape."""

    def __init__(self, fixed: range) -> None:
        self._fixed = fixed
        self._known: dict[int, _Description] = {}  # by id, which stays unique as each holds its object
        self._shared_keys: dict[Hashable, object] = {}

    @classmethod
    def of_weights(cls, weights: object) -> "Descriptions":
        descriptions = cls(range(0))
        descriptions.describe((weights,), [], [])
        return descriptions

    def for_pass(self, fixed: range) -> "Descriptions":
        """A copy that also takes a pass's short-lived operands."""
        other = Descriptions(fixed)
        other._known, other._shared_keys = dict(self._known), dict(self._shared_keys)
        return other

    def describe(self, operands: tuple[object, ...], keys: list[Hashable], movable: list[Tensor]) -> None:
        """Appends what `operands` are to `keys`, and their tensors that may move to `movable`."""
        for operand in operands:
            if (description := self._known.get(id(operand))) is None:
                if isinstance(operand, ChangingOperand):
                    self.describe(operand.as_operands(), keys, movable)
                    continue
                description = self._known[id(operand)] = self._description(operand)
            keys.append(description[0])
            movable += description[1]

    def _description(self, operand: Any) -> _Description:
        key: Hashable
        kind: type = type(operand)
        movable: list[Tensor] = []
        if isinstance(operand, Tensor):
            address = operand.data_ptr()
            if address not in self._fixed:
                address %= _CHECKED_ALIGNMENT
                movable.append(operand)
            key = address, operand.shape, operand.stride(), operand.dtype
        elif (names := _compared_fields(kind)) or isinstance(operand, tuple):
            keys: list[Hashable] = [kind]
            self.describe(tuple([getattr(operand, name) for name in names]) if names else operand, keys, movable)
            key = tuple(keys)
        else:
            key = kind, operand
        # Equal keys share one plain object, which is much quicker to hash.
        return self._shared_keys.setdefault(key, object()), tuple(movable), operand


@cache
def _compared_fields(kind: type) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind) if each.compare) if is_dataclass(kind) else ()


class Recordings:
    """The `Playback` of one pass, whose `workspace` lies in `memory`. It holds nothing on the device."""

    def __init__(self, weights: Descriptions, workspace: StackWorkspace, memory: Tensor) -> None:
        self._workspace = workspace
        self._fixed = extent(memory)
        self._descriptions = weights.for_pass(self._fixed)
        self._recorded: dict[Hashable, tuple[Recording, Any, int]] = {}  # with the result, and the workspace's top

    def __call__(self, part: Callable[[*_Operands], _Result], /, *operands: *_Operands) -> _Result:
        keys: list[Hashable] = [part, self._workspace.top]
        movable: list[Tensor] = []
        self._descriptions.describe(operands, keys, movable)
        result: _Result
        if (recorded := self._recorded.get(key := tuple(keys))) is None:
            recording = Recording(movable, self._fixed)
            result = recording.record(part, *operands)
            self._recorded[key] = recording, result, self._workspace.top
        else:
            recording, result, self._workspace.top = recorded
            recording.play(movable)
        return result

    def close(self) -> None:
        """Frees the recordings now. They refer back to this object, so they would wait for the garbage collector."""
        self._recorded.clear()
