"""Compares the choices that a real pass makes with the reference's, from the very same scores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from v41.ops.interface import Ops
from v41.ops.reference.backend import ReferenceOps

_TIE_LEVELS = 64


@dataclass
class TopKCheck:
    choices: int = 0  # of one token in one layer
    wrong: int = 0


@contextmanager
def checking_top_k(ops: Ops, device: torch.device) -> Iterator[TopKCheck]:
    """Checks every top-k in this context twice: on coarsened scores, which force ties, and on the real ones."""
    reference, check = ReferenceOps(ops.geometry, device), TopKCheck()

    def checked(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
        def choose(scores: Tensor, *arguments: Any) -> None:
            *inputs, out = arguments
            step = scores[:, 0].abs().max().clamp(min=torch.finfo(scores.dtype).tiny) / _TIE_LEVELS
            for each in ((scores / step).round(), scores):
                wanted = torch.empty_like(out)
                ours(each, *inputs, out)
                theirs(each, *inputs, wanted)
                check.choices += len(out)
                check.wrong += int((out != wanted).any(1).sum())

        return choose

    names = ("pick_candidates", "select_rows")
    for name in names:
        setattr(ops, name, checked(getattr(ops, name), getattr(reference, name)))
    try:
        yield check
    finally:
        for name in names:
            delattr(ops, name)
