"""The reference's dequantisers and both backends' roundings, against answers from outside v41."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.shim.launcher import ShimLauncher
from v41.checkpoint.formats import MXFP8, SUPPORTED_TYPES
from v41.checkpoint.synth import RELEASE, random_blocks
from v41.checks.selftest.ops.guards import GuardedWorkspace
from v41.model.rope import window_frequencies
from v41.ops.cuda.backend import CudaOps
from v41.ops.matrix import ExpertLayout, Layout, Matrix, RoutedExperts
from v41.ops.operands import Experts, Rounding, Routing, Rows
from v41.ops.reference.backend import ReferenceOps
from v41.ops.reference.rounding import apply_rounding

CPU = torch.device("cpu")
ROUNDINGS = [(Rounding.WINDOW, "q8"), (Rounding.LATENT, "q4l"), (Rounding.INDEX, "q4i")]


@pytest.fixture(scope="module")
def primitives(tiny_dir):
    return load_file(tiny_dir / "primitives.safetensors")


def rotate_at_the_origin(ops, x, rounding):
    zeros = torch.zeros(len(x), dtype=torch.int32)
    return ops.rotate(x[:, None], Rows(zeros, zeros, max_seq_len=1), window_frequencies(RELEASE), rounding)[:, 0]


@pytest.mark.parametrize("type", [*SUPPORTED_TYPES, Type.MXFP4], ids=lambda type: type.name)
def test_the_reference_dequantises_as_gguf_does(type):
    layout = Layout(type, 257, 1280)  # enough blocks to reach every codebook entry
    blocks = random_blocks(type, layout.rows, layout.columns, np.random.default_rng(1), std=0.05)
    ours = ReferenceOps(RELEASE, CPU).dequantize(Matrix.from_blocks(layout, torch.from_numpy(blocks), CPU))
    np.testing.assert_array_equal(ours.numpy(), gguf.quants.dequantize(blocks, type))


@pytest.mark.parametrize("type", SUPPORTED_TYPES, ids=lambda type: type.name)
def test_a_pass_packs_its_rows_as_the_loader_does(type):
    layout = Layout(type, 5, 768)
    blocks = random_blocks(type, layout.rows, layout.columns, np.random.default_rng(2), std=0.05)
    packed, expected = (np.full(layout.nbytes + 16, 7, np.uint8) for _ in range(2))
    layout.pack_in_a_pass(blocks, packed)
    layout.pack(torch.from_numpy(blocks), torch.from_numpy(expected))
    np.testing.assert_array_equal(packed, expected)


def e4m3(code):
    exponent, fraction = code >> 3 & 15, (code & 7) / 8
    return (-1) ** (code >> 7) * (2.0 ** (exponent - 7) * (1 + fraction) if exponent else fraction / 64)


def test_every_fp8_weight_that_fp16_holds_is_exact_at_scales_up_to_2_to_the_22():
    """Also where the scale alone is no FP16 number. Multiplying by the identity shows the weights."""
    exponents = torch.tensor([0, 60, *range(90, 150)]).repeat_interleave(8)[:, None]
    codes = torch.arange(256).view(8, 32).repeat(len(exponents) // 8, 1)
    want = torch.tensor([e4m3(code) for code in range(256)]).double()[codes] * 2.0 ** (exponents.double() - 127)
    held = (want.half() == want) & (codes & 127 != 127)
    blocks = torch.cat([exponents, codes * held], dim=1).to(torch.uint8)
    weight = Matrix.from_blocks(Layout(MXFP8, len(blocks), 32), blocks, CPU)
    for ops in (ReferenceOps(RELEASE, CPU), CudaOps(RELEASE, ShimLauncher(), GuardedWorkspace(CPU))):
        assert torch.equal(ops.linear(torch.eye(32).half(), weight).T.double(), want * held)


@pytest.mark.parametrize("exponent", [20, 97, 150, 230])
def test_fp4_experts_take_scales_far_outside_fp16(exponent):
    rng, layout = np.random.default_rng(2), Layout(Type.MXFP4, 64, 64)
    blocks = random_blocks(Type.MXFP4, 64, 64, rng, std=1.0)
    blocks[:, ::17] = exponent
    arena = Matrix.from_blocks(layout, torch.from_numpy(blocks), CPU).data.repeat(2)
    routed = RoutedExperts(ExpertLayout(layout, layout, range(64)), arena, torch.zeros(1, dtype=torch.int64))
    nothing = Matrix.from_blocks(Layout(Type.F16, 64, 64), torch.zeros(64, 128, dtype=torch.uint8), CPU)
    hidden = rng.choice([-127.0, 127.0], (2, 64))  # which eight bits hold exactly
    ops = CudaOps(replace(RELEASE, experts=1), ShimLauncher(), GuardedWorkspace(CPU))
    routing = Routing(torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    got = ops.experts_down(torch.from_numpy(hidden).half(), routing, Experts(routed, nothing, nothing, nothing))
    np.testing.assert_array_equal(got[0].numpy(), gguf.quants.dequantize(blocks, Type.MXFP4) @ hidden[0])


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
