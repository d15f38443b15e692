"""Sizes that the cases of several ops share."""

from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import Cost
from v41.checks.selftest.ops.tokens import at, ending
from v41.ops.operands import SEQUENCE_ROWS

RANKS = 4
CONTEXT = RELEASE.context_length
CHUNK = 8192
DECODE = (1, SEQUENCE_ROWS)
PREFILL = (1024, CHUNK)
TIMED = (*DECODE, *PREFILL)

# Three sequences with their slots out of order, and a slot that is not in the pass.
MIXED_DECODE = at(255, 3, slot=3) + at(0, 2) + at(700, 1, slot=2)
MIXED_PREFILL = at(241, 37, slot=3) + at(0, 21) + at(1000, 10, slot=2)
BATCH = at(255, SEQUENCE_ROWS, slot=2) + at(0, 1) + at(1021, 4, slot=3) + at(130, SEQUENCE_ROWS, slot=1)
"""A round of four sequences, whose rows fill no tile."""

BATCH_ROWS = 4 * SEQUENCE_ROWS
LAST_DECODE = ending(CONTEXT, SEQUENCE_ROWS)


def release_cost(tokens: int) -> Cost:
    """The cost of a light op at the release's sizes."""
    return Cost.SHIM if tokens <= SEQUENCE_ROWS else Cost.GPU
