"""Cases for a round's small copies."""

from dataclasses import dataclass

import torch

from v41.checks.selftest.ops.case import Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import EXACT, Rule


@dataclass(frozen=True, kw_only=True)
class CopyParts(Case):
    op = "copy_parts"
    per_token = ()

    words: tuple[int, ...]

    @property
    def token_count(self) -> int:
        return 1  # a round copies once

    @property
    def rules(self) -> dict[str, Rule]:
        return {f"targets.{part}": EXACT for part in range(len(self.words))}

    @property
    def work(self) -> Work:
        return Work(2 * sum(self.words) * torch.int32.itemsize, 0)

    def operands(self, draw: Draw) -> Operands:
        return {
            side: tuple(draw.integers(-(2**31), 2**31, words).int() for words in self.words)
            for side in ("targets", "sources")
        }


@dataclass(frozen=True, kw_only=True)
class CopyWhenReady(Case):
    """A copy that is ready at once, or never. A wait that ends in time needs a thread, and has its own test."""

    op = "copy_when_ready"
    per_token = ()

    words: int = 1296  # a layer's Engram rows in a round of the release
    late: bool = False

    @property
    def token_count(self) -> int:
        return 1

    @property
    def rules(self) -> dict[str, Rule]:
        return {"target": EXACT, "waited": EXACT}

    @property
    def work(self) -> Work:
        return Work(2 * self.words * torch.int32.itemsize, 0)

    def operands(self, draw: Draw) -> Operands:
        return {
            **{side: draw.integers(-(2**31), 2**31, self.words).int() for side in ("target", "source")},
            "ready": torch.full((1,), int(not self.late), dtype=torch.int32, device=draw.device),
            "timeout": 10_000,
            "waited": draw.integers(0, 2**40, 1),
        }


CASES: list[Case] = [
    CopyWhenReady(cost=Cost.QUICK, timed=True),
    CopyWhenReady(words=3, late=True),
    CopyParts(words=(4, 1, 6, 257, 5), cost=Cost.QUICK),
    CopyParts(words=(256,)),
    CopyParts(words=(18, 24240, 30), timed=True),  # the inputs of a round of the release
]
