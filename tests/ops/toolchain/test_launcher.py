import numpy as np
import pytest
import torch

from tests.ops.toolchain.kernel_files import write_kernels
from v41.ops.toolchain.launcher import DryLauncher

SOURCE = """constexpr int TILE = 64;
KERNEL(scale, 32, 1)(const float* x, void* out, int count, int64_t stride, float factor, bool negate) {}"""


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


GOOD = {"x": meta(4, 8), "out": None, "count": 1, "stride": 2**40, "factor": 0.5, "negate": False}


@pytest.fixture
def launcher(tmp_path):
    return DryLauncher(write_kernels(tmp_path, scale=SOURCE))


@pytest.mark.parametrize(
    "change",
    [
        {"x": meta(4, 8)[::2, :3]},
        {"x": meta(1, 8)[:, ::2].T},
        {"x": meta()},
        {"out": meta(3, dtype=torch.bfloat16)},
        {"count": np.int64(-(2**31))},
        {"factor": 2},
        {"factor": -np.inf},
    ],
)
def test_good_arguments_launch(launcher, change):
    launcher.launch("scale", (2**31 - 1, 65535, 65535), **GOOD | change)
    assert launcher.launched == {"scale": 1}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": meta(4, dtype=torch.float16)}, TypeError, r"kernel scale: x is torch.float16; a float\* takes"),
        ({"x": torch.empty(4)}, ValueError, "x is on cpu; this launcher runs on meta"),
        ({"x": meta(4, 8).T}, ValueError, "the last must be 1"),
        ({"x": meta(1).expand(8)}, ValueError, "the last must be 1"),
        ({"out": 4096}, TypeError, "a tensor or None"),
        ({"count": 2**31}, ValueError, "count is 2147483648"),
        ({"stride": 2**63}, ValueError, "stride is"),
        ({"count": 1.0}, TypeError, "takes an integer"),
        ({"count": True}, TypeError, "takes an integer"),
        ({"factor": 1e39}, ValueError, "factor is 1e"),
        ({"factor": meta()}, TypeError, "takes a number"),
        ({"negate": 1}, TypeError, "True or False"),
        ({"size": 1}, TypeError, r"unknown arguments \['size'\]"),
    ],
)
@pytest.mark.parametrize("grid", [(1,), (0,)])
def test_a_bad_argument_is_named(launcher, grid, change, error, message):
    with pytest.raises(error, match=message):
        launcher.launch("scale", grid, **GOOD | change)


def test_a_missing_argument_is_named(launcher):
    with pytest.raises(TypeError, match=r"missing arguments \['count'\]"):
        launcher.launch("scale", (1,), **{name: value for name, value in GOOD.items() if name != "count"})


@pytest.mark.parametrize("grid", [(), (1, 1, 1, 1), (-1,), (2**31,), (1, 65536), (1, 1, 65536)])
def test_a_bad_grid_is_refused(launcher, grid):
    with pytest.raises(ValueError, match="the grid is"):
        launcher.launch("scale", grid, **GOOD)


def test_an_empty_grid_launches_nothing(launcher):
    launcher.launch("scale", (3, 0), **GOOD)
    assert not launcher.launched


def test_constants_and_names(launcher):
    assert launcher.constant("scale", "TILE") == 64
    with pytest.raises(ValueError, match=r"it has \['TILE'\]"):
        launcher.constant("scale", "ROWS")
    with pytest.raises(ValueError, match=r"nearest are \['scale'\]"):
        launcher.launch("scael", (1,))
