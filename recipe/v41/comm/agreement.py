"""Steps that succeed on all ranks or fail on all."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from v41.errors import FaultError, InputError

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class AgreedFailure(Exception):
    """Some rank failed a step. Every rank raises this, with the same message."""


def on_all_ranks(action: str, step: Callable[[], Result], expected: tuple[type[Exception], ...] = ()) -> list[Result]:
    """Each rank's result of `step`, exchanged over gloo. `action` completes "rank 1 could not ...".

    If the only errors are `expected` ones, every rank raises the first one's type in the place of AgreedFailure.
    """
    result, failure = None, None
    try:
        result = step()
    except Exception as error:  # whatever it is, the other ranks are waiting to hear of it
        kind = type(error) if isinstance(error, expected) else AgreedFailure
        failure = kind(f"rank {dist.get_rank()} could not {action}: {_cause(error)}")
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (result, failure))
    if failures := [failure for _, failure in outcomes if failure is not None]:
        # An unexpected error comes first: to the other ranks, one that has dropped out of a step looks like a hang.
        raise next((failure for failure in failures if isinstance(failure, AgreedFailure)), failures[0])
    return [result for result, _ in outcomes]


def _cause(error: Exception) -> str:
    """The error's message, for the other ranks. The traceback of an unexpected error is logged here."""
    if isinstance(error, FaultError | InputError | OSError):
        return str(error)
    logger.error("Rank %d failed.", dist.get_rank(), exc_info=error)
    gist = str(error).partition("\n")[0]  # torch follows a CUDA error with lines of general advice
    return f"{type(error).__name__}: {gist}"
