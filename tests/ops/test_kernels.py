"""The kernels' own source, run on the CPU shim against the reference."""

import pytest

from tests.ops.rigs import KernelRig
from tests.shim.launcher import ShimLauncher
from v41.checks.selftest.ops.case import Cost
from v41.checks.selftest.ops.harness import DecodeChecks, problems_of
from v41.checks.selftest.ops.table import CASES


@pytest.fixture(scope="module")
def shim():
    return KernelRig(ShimLauncher())


@pytest.mark.parametrize("case", [case for case in CASES if case.cost is not Cost.GPU], ids=lambda case: case.name)
def test_kernel_agrees_with_the_reference(case, shim):
    assert problems_of(case, shim, DecodeChecks.ALONE) == []
