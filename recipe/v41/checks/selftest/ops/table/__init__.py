"""The one table of op cases. CI runs it on the CPU shim, `v41 selftest` on GPUs, and `v41 bench ops` times part of it.

To add a case, add a line to `CASES` in the file of its op. Its name, and from that its seed, follow from its fields.

- `cost` says where it runs. `QUICK` cases must between them launch every kernel. `GPU` is for what would take the shim
  more than a few seconds.
- `timed=True` adds it to the benchmark, in which every family of kernels must appear.

To add an op, subclass `Case`: draw its operands, give a rule for each tensor that it returns or mutates, and state its
bytes and FLOPs. Put NaN wherever the op must neither read nor write. The harness adds the guards, runs decode-sized
cases token by token and through a captured graph, and checks that no other operand changes.
"""

import re

from v41.checks.selftest.ops.case import Case, Cost
from v41.checks.selftest.ops.table import (
    attention,
    copying,
    drafting,
    experts,
    indexer,
    matrices,
    paging,
    rows,
    sampling,
    stream,
)
from v41.errors import InputError
from v41.ops.cuda.cublas import CALL_TOKENS

CASES: tuple[Case, ...] = (
    *matrices.CASES,
    *stream.CASES,
    *rows.CASES,
    *indexer.CASES,
    *paging.CASES,
    *attention.CASES,
    *experts.CASES,
    *sampling.CASES,
    *drafting.CASES,
    *copying.CASES,
)
QUICK_CASES = tuple(case for case in CASES if case.cost is Cost.QUICK)
TIMED_CASES = tuple(case for case in CASES if case.timed)
CUBLAS_CASES = tuple(case for case in matrices.CASES if case.timed and case.token_count == CALL_TOKENS)
"""One call each, at the release's shapes, since cuBLAS chooses its kernels by the shape."""


def matching(cases: tuple[Case, ...], pattern: str) -> tuple[Case, ...]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--filter {pattern!r} is not a regular expression: {error}") from None
    if found := tuple(case for case in cases if expression.search(case.name)):
        return found
    raise InputError(f"--filter {pattern!r} matches none of {len(cases)} cases, with names such as {cases[0].name!r}")
