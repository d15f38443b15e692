"""Cases for a round's small copies."""

from dataclasses import dataclass

import torch

from v41.checks.ops.case import Case, Cost, Operands, Work
from v41.checks.ops.draw import Draw
from v41.checks.ops.rules import EXACT, Rule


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


CASES: list[Case] = [
    CopyParts(words=(4, 1, 6, 257, 5), cost=Cost.QUICK),
    CopyParts(words=(256,)),
    CopyParts(words=(18, 2592, 24240, 30), timed=True),  # the inputs of a round of the release
]
