"""A V100's tensor cores truncate where later ones keep more bits. A server checks its kernels before it will start."""

from pathlib import Path

import pytest
import torch

from tests.ops.rigs import KernelRig
from tests.ops.toolchain.kernel_files import write_kernels
from tests.shim import launcher
from tests.shim.launcher import ShimLauncher
from v41.checks.selftest.ops.harness import DecodeChecks
from v41.checks.selftest.ops.table import QUICK_CASES
from v41.checks.selftest.run import selftest

ULP = 2.0**-23  # of 1


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    source = (Path(launcher.__file__).parent / "kernels/tiles.cu").read_text()
    return ShimLauncher(write_kernels(tmp_path_factory.mktemp("tiles"), tiles=source), volta_sums=True)


@pytest.mark.parametrize(
    ("products", "start", "on_a_v100"),
    [
        ([ULP / 2] * 4, 1, 1),
        ([ULP / 2] * 4, 1 - ULP / 2, 1 + ULP),
        ([2, 1.5 * ULP], 0, 2),
        ([-2, -1.5 * ULP], 0, -2),
        ([1], ULP / 2 - 1, ULP),
        ([1, -ULP / 2], ULP / 2 - 1, ULP),
        ([ULP, 1, 1, 1], 1 + 3 * ULP, 4 + 4 * ULP),
        ([1] * 4, 1 + 3 * ULP, 5),
        ([-1] * 4, -1 - 3 * ULP, -5),
        ([1, torch.inf], 1, torch.inf),
    ],
)
def test_the_shim_gives_the_sums_that_were_measured_on_a_v100(tiles, products, start, on_a_v100):
    """By Fasi, Higham, Mikaitis and Pranesh, but for the infinite one."""
    a, b, c = torch.ones(16, 16).half(), torch.zeros(16, 16).half(), torch.full((16, 16), float(start))
    b[: len(products), 0] = torch.tensor(products)
    tiles.launch("tile_product", (1,), a=a, b=b, c=c, stride=16, columns=False)
    assert c[0, 0].item() / 2 == on_a_v100


def test_the_checks_at_start_pass_with_those_sums():
    report = selftest(KernelRig(ShimLauncher(volta_sums=True)), QUICK_CASES, DecodeChecks.NONE)
    assert (report.failed, report.passed) == ({}, len(QUICK_CASES))
