"""Tells the ops when a pass is a round, in which a row's bits must not depend on the rows beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from v41.ops.operands import SEQUENCE_ROWS
from v41.settings.serve import MAX_SEQUENCES

ROUND_ROWS = MAX_SEQUENCES * SEQUENCE_ROWS
"""The most rows that a round's launches take."""

_in_round = ContextVar("in_round", default=False)


@contextmanager
def as_round() -> Iterator[None]:
    """Within this context every op adds up each row in the order that it would if the row were alone."""
    token = _in_round.set(True)
    try:
        yield
    finally:
        _in_round.reset(token)


def row_wise(rows: int, few: int = SEQUENCE_ROWS) -> bool:
    """Whether an op on `rows` rows uses a round's order of sums. So does a prefill of `few`, as that is the fastest."""
    return rows <= few or _in_round.get()
