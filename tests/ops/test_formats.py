"""The reference's dequantisers and both backends' roundings, against answers from outside v41."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.shim.launcher import ShimLauncher
from v41.checkpoint.formats import SUPPORTED_TYPES
from v41.checkpoint.synth import RELEASE, random_blocks
from v41.checks.ops.guards import GuardedWorkspace
from v41.model.rope import window_frequencies
from v41.ops.cuda.backend import CudaOps
from v41.ops.matrix import Layout, Matrix
from v41.ops.operands import Rounding, Rows
from v41.ops.reference.backend import ReferenceOps
from v41.ops.reference.rounding import apply_rounding

CPU = torch.device("cpu")
ROUNDINGS = [(Rounding.WINDOW, "q8"), (Rounding.LATENT, "q4l"), (Rounding.INDEX, "q4i")]


@pytest.fixture(scope="module")
def primitives(tiny_dir):
    return load_file(tiny_dir / "primitives.safetensors")


def rotate_at_the_origin(ops, x, rounding):
    zeros = torch.zeros(len(x), dtype=torch.int32)
    return ops.rotate(x[:, None], Rows(zeros, zeros, horizon=1), window_frequencies(RELEASE), rounding)[:, 0]


@pytest.mark.parametrize("type", SUPPORTED_TYPES, ids=lambda type: type.name)
def test_the_reference_dequantises_as_gguf_does(type):
    layout = Layout(type, 257, 1280)  # enough blocks to reach every codebook entry
    blocks = random_blocks(type, layout.rows, layout.columns, np.random.default_rng(1), std=0.05)
    ours = ReferenceOps(RELEASE, CPU).dequantize(Matrix.from_blocks(layout, torch.from_numpy(blocks), CPU))
    np.testing.assert_array_equal(ours.numpy(), gguf.quants.dequantize(blocks, type))


@pytest.mark.parametrize(("rounding", "name"), ROUNDINGS)
def test_the_reference_rounds_as_the_conformance_data_does(primitives, rounding, name):
    assert torch.equal(apply_rounding(primitives["x"], rounding), primitives[name])
    assert torch.equal(rotate_at_the_origin(ReferenceOps(RELEASE, CPU), primitives["x"], rounding), primitives[name])


@pytest.mark.parametrize(("rounding", "name"), ROUNDINGS)
def test_the_kernel_rounds_as_the_conformance_data_does(primitives, rounding, name):
    got = rotate_at_the_origin(CudaOps(RELEASE, ShimLauncher(), GuardedWorkspace(CPU)), primitives["x"], rounding)
    want = primitives[name].half()
    in_range = want.isfinite()
    assert in_range.float().mean() > 0.9
    assert torch.equal(got[in_range], want[in_range])
