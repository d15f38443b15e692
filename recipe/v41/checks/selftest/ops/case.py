"""The base class of the op cases."""

import zlib
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass, fields
from enum import Enum, IntEnum
from typing import Any, ClassVar

import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import Rule
from v41.checks.selftest.ops.tensors import by_path, mapped
from v41.ops.interface import Ops
from v41.ops.rounds import as_round

Operands = dict[str, Any]

RESULT = "result"

FP16_BYTES = torch.float16.itemsize
FP32_BYTES = torch.float32.itemsize


class Cost(IntEnum):
    QUICK = 0  # small enough for a race checker, and for the server's start. Together they launch every kernel
    SHIM = 1  # up to a few seconds on the CPU shim
    GPU = 2


@dataclass(frozen=True)
class Work:
    """The least memory traffic and arithmetic that any implementation of an op needs."""

    moved_bytes: int
    flops: int


@dataclass(frozen=True, kw_only=True)
class Case(ABC):
    """One call of an op. Its tensors go by path: `x`, `stream.copies`, `result`, `result.0`, `result.experts`."""

    op: ClassVar[str]
    per_token: ClassVar[tuple[str, ...]]  # the operands, or parts of them, that are cut to run one token alone

    cost: Cost = Cost.SHIM
    timed: bool = False
    in_round: bool = False  # its rows are several sequences', and each must get the bits that it would alone

    @property
    def name(self) -> str:
        """The op, and each parameter that is not at its default."""
        marks = ("cost", "timed")
        given = [(field.name, getattr(self, field.name), field.default) for field in fields(self)]
        words = [_word(name, value) for name, value, default in given if name not in marks and value != default]
        return " ".join([self.op, *words])

    @property
    def geometry(self) -> Geometry:
        return RELEASE

    @property
    def needs_free_bytes(self) -> int:
        """The free memory that the case needs. Only a few cases name any, and are skipped on a device with less."""
        return 0

    @property
    @abstractmethod
    def token_count(self) -> int: ...

    @property
    @abstractmethod
    def rules(self) -> dict[str, Rule]:
        """How each result and each mutated operand must agree with the reference. No other operand may change."""

    @property
    @abstractmethod
    def work(self) -> Work: ...

    @abstractmethod
    def operands(self, draw: Draw) -> Operands:
        """The op's arguments. Shapes and plain values are the same for every draw, as a graph's replay needs."""

    def draw(self, device: torch.device, changed: bool = False) -> Draw:
        # Whatever the shim can run is drawn on the CPU, so that a GPU sees the very inputs that CI has seen.
        source = device if self.cost is Cost.GPU and device.type == "cuda" else torch.device("cpu")
        return Draw(device, torch.Generator(source).manual_seed(zlib.crc32(self.name.encode()) ^ changed), changed)

    def run(self, ops: Ops, operands: Operands) -> Any:
        with as_round() if self.in_round else nullcontext():
            return getattr(ops, self.op)(**operands)

    def outputs(self, ops: Ops, operands: Operands) -> dict[str, Tensor]:
        """Runs the op. Its results, and copies of the operands that it has changed."""
        results = by_path(self.run(ops, operands), RESULT)
        return results | {path: tensor.clone() for path, tensor in self.mutated(operands).items()}

    def mutated(self, operands: Operands) -> dict[str, Tensor]:
        return {path: tensor for path, tensor in by_path(operands).items() if path in self.rules}

    def share_of(self, token: int, path: str, tensor: Tensor) -> Tensor:
        """One token's part of a result, or of an operand named in `per_token`."""
        return tensor[token : token + 1]

    def copies(self, operands: Operands, count: int) -> list[Operands]:
        """Operands for `count` timed calls, none of which reads what another has brought into the cache."""
        return [operands, *(mapped(operands, lambda _, tensor: tensor.clone()) for _ in range(count - 1))]


def _word(name: str, value: object) -> str:
    if value is True:
        return name
    if isinstance(value, Enum):
        return f"{name}={value.name}"
    if isinstance(value, range):
        return f"{name}={value.start}:{value.stop}"
    if type(value) is tuple:
        return f"{name}={'x'.join(map(str, value))}"
    return f"{name}={value}"
