"""Steps that succeed on all ranks or fail on all."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

Result = TypeVar("Result")


class AgreedFailure(Exception):
    """Some rank failed a step. Every rank raises this, with the same message."""


def on_all_ranks(action: str, step: Callable[[], Result]) -> list[Result]:
    """Each rank's result of `step`, exchanged over gloo. `action` completes "rank 1 could not ..."."""
    outcome: tuple[Result | None, str | None]
    try:
        outcome = step(), None
    except Exception as error:  # whatever it is, the other ranks are waiting to hear of it
        outcome = None, str(error) or type(error).__name__
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise AgreedFailure(f"rank {rank} could not {action}: {failure}")
    return [result for result, _ in outcomes]
