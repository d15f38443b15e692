"""The shim computes what a GPU would, and catches the mistakes that a GPU may let pass."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.ops.toolchain.kernel_files import write_kernels
from tests.shim.compiler import ShimCompileError
from tests.shim.launcher import KernelFault, ShimLauncher
from v41.ops.toolchain.build import ensure_built

THREADS = 96


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    sources = {path.stem: path.read_text() for path in (Path(__file__).parent / "kernels").glob("*.cu")}
    return ShimLauncher(write_kernels(tmp_path_factory.mktemp("kernels"), **sources))


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def small_matrix(seed, dtype):
    return torch.randint(-8, 9, (16, 16), generator=torch.Generator().manual_seed(seed)).to(dtype)


def test_the_test_kernels_are_valid_cuda(shim):
    assert {kernel.name for kernel in ensure_built("sm_70", shim.kernels).resources} == set(shim.kernels)


def test_every_thread_runs_once(shim):
    visits = integers(5 * 3 * 2 * 40)
    shim.launch("count_visits", (5, 3, 2), visits=visits)
    assert visits.eq(1).all()


def test_arguments_arrive(shim):
    out, real = torch.zeros(4, dtype=torch.int64), torch.zeros(1)
    shim.launch("echo", (1,), real_out=real, out=out, absent=None, real=-2.5, large=-(2**50), small=-7, flag=True)
    assert (out.tolist(), real.item()) == ([1, -7, -(2**50), 1], -2.5)


@pytest.mark.parametrize("warp_only", [False, True])
@pytest.mark.parametrize("shift", [1, 31, 33])
@pytest.mark.parametrize("omit", [-1, 0, 1, 2])
def test_each_barrier_is_needed(shim, warp_only, shift, omit):
    x = torch.arange(2.0 * THREADS)
    expected = x.view(-1, 32 if warp_only else THREADS).roll(-2 * shift, 1).flatten()
    shim.launch("rotate_twice", (2,), x=x, shift=shift, warp_only=warp_only, omit=omit)
    assert torch.equal(x, expected) == (omit == -1)


def test_shared_memory_is_poisoned_for_every_block(shim):
    out = torch.zeros(3 * THREADS * 2)
    shim.launch("read_before_write", (3,), out=out)
    assert out.isnan().all()


@pytest.mark.parametrize("width", [8, 32])
def test_warp_collectives(shim, width):
    out = integers(8, 32)
    shim.launch("collectives", (1,), out=out, width=width)
    lanes = range(32)
    assert out.tolist() == [
        [lane // width * width + 11 % width for lane in lanes],
        [lane ^ 5 for lane in lanes],
        [lane - 3 if lane % width >= 3 else lane for lane in lanes],
        [lane + 3 if lane % width + 3 < width else lane for lane in lanes],
        [2 ** (width // 2) - 1] * 32,
        [width < 32] * 32,
        [width] * 32,
        [2] * 16 + [18] * 16,
    ]


def test_nobody_waits_for_a_thread_that_left_and_its_value_is_undefined(shim):
    out = integers(3, THREADS)
    shim.launch("leave_early", (1,), out=out, stay=40)
    assert out[:, :40].tolist() == [[20] * 40, [1] * 40, [*range(1, 32), 31, *range(33, 40), -1]]


def test_atomics(shim):
    out, total = integers(7), torch.zeros(1)
    shim.launch("atomics", (2,), out=out, sum=total)
    assert (out.tolist(), total.item()) == ([191, -191, 31, 1, 1, 191, 1], 96)


def test_integer_intrinsics(shim):
    out = integers(7)
    shim.launch("integers", (1,), a=0x80FF0302 - 2**32, b=0x047F05FE, out=out)
    dot = 2 * -2 + 3 * 5 + -1 * 127 + -128 * 4
    assert out.tolist() == [1000 + dot, 0x0402FE03, 2, 5, 32, 0x80FF0302 - 2**32, 5]


def test_conversion_to_integers_rounds_to_even_and_saturates(shim):
    out = integers(6)
    shim.launch("to_integers", (6,), x=torch.tensor([0.5, 1.5, -2.5, 1e20, -1e20, torch.nan]), out=out)
    assert out.tolist() == [0, 2, -2, 2**31 - 1, -(2**31), 0]


def test_rounded_operations_are_not_fused(shim):
    out = torch.ones(1)
    shim.launch("multiply_add", (1,), a=1 + 2**-13, b=1 - 2**-13, c=-1.0, out=out)
    assert out.item() == 0


def test_half_operations_round_once(shim):
    random = np.random.default_rng(0)
    a, b, c = random.normal(size=(3, 4096)) * 2.0 ** random.integers(-14, 6, (3, 4096))
    # The product is a tie between two halves; the addend, too small for a float to keep, has to break it.
    a[0], b[0], c[0] = 3, 683, 2**-24
    a, b, c = a.astype(np.float32), b.astype(np.float16), c.astype(np.float16)
    out = torch.zeros(5, 4096, dtype=torch.float16)
    shim.launch("halves", (64,), a=torch.tensor(a), b=torch.tensor(b), c=torch.tensor(c), out=out, pairs=2048)
    x = a.astype(np.float16).astype(np.float64)
    np.testing.assert_array_equal(out.numpy(), np.stack([x, x + b, x - b, x * b, x * b + c]).astype(np.float16))


@pytest.mark.parametrize("columns", [False, True])
def test_tile_product(shim, columns):
    a, b, c = small_matrix(0, torch.float16), small_matrix(1, torch.float16), small_matrix(2, torch.float32)
    expected = 2 * (((b @ a) if columns else (a @ b)).float() + c)
    a, b = (torch.nn.functional.pad(operand, (0, 8), value=torch.nan) for operand in (a, b))
    shim.launch("tile_product", (1,), a=a, b=b, c=c, stride=24, columns=columns)
    assert torch.equal(c, expected)


@pytest.mark.parametrize("sync", [True, False])
def test_a_stored_tile_needs_a_warp_barrier(shim, sync):
    x, out = torch.arange(256.0), torch.zeros(256)
    shim.launch("copy_through_shared", (1,), x=x, out=out, sync=sync)
    assert torch.equal(out, x) == sync


def test_a_fragment_indexed_by_position_is_wrong(shim):
    x, out = torch.arange(256.0), torch.zeros(256)
    shim.launch("copy_by_position", (1,), x=x, out=out)
    assert torch.equal(out.sort().values, x)
    assert out.eq(x).sum() < 16


BYTES = torch.zeros(64, dtype=torch.uint8)
HALVES = torch.zeros(1024, dtype=torch.float16)
TILES = {"b": HALVES, "c": torch.zeros(256), "columns": False}
WORD = integers(1)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("split_barrier", {}, r"threads.cu:\d+: .*divergent __syncthreads"),
        ("partial_shuffle", {"out": WORD}, r"deadlock.*48 wait at __syncthreads.*48 wait at a shuffle"),
        ("mask_without_caller", {}, "leaves out the calling lane"),
        ("collectives", {"out": integers(8, 32), "width": 12}, "width is 12"),
        ("load_at", {"bytes": BYTES, "vector_offset": 8, "word_offset": 0, "out": WORD}, r"cu:\d+.*misaligned.*uint4"),
        ("load_at", {"bytes": BYTES, "vector_offset": 16, "word_offset": 2, "out": WORD}, "2 bytes past .* 4"),
        ("divide_at", {"out": WORD, "index": 4, "divisor": 1}, "index 4 is out of bounds"),
        ("divide_at", {"out": WORD, "index": 3, "divisor": 0}, "division by zero"),
        ("divide_at", {"out": None, "index": 3, "divisor": 1}, "invalid memory access"),
        ("tile_product", {**TILES, "a": HALVES[8:], "stride": 16}, "misaligned wmma pointer: 16 bytes"),
        ("tile_product", {**TILES, "a": HALVES, "stride": 20}, "leading dimension is 40 bytes"),
        ("store_per_lane", {"out": torch.zeros(512)}, "lanes of a warp differ"),
        ("product_in_half_a_warp", {"a": HALVES}, "needs all 32 lanes"),
    ],
)
def test_a_fault_is_raised_and_the_next_launch_works(shim, name, arguments, message):
    with pytest.raises(KernelFault, match=message):
        shim.launch(name, (1,), **arguments)
    test_every_thread_runs_once(shim)


def test_each_format_is_its_own_build(tmp_path):
    source = """// One build for each weight format.
enum { Q8_0, Q5_K, IQ4_NL, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, F32, F16, BF16, Q6_K };
KERNEL(which, 1, 1)(int* out) { out[FORMAT] = 1; }"""
    shim, out = ShimLauncher(write_kernels(tmp_path, which=source)), integers(9)
    shim.launch("which_q5_k", (1,), out=out)
    shim.launch("which_iq2_xs", (1,), out=out)
    assert out.nonzero().flatten().tolist() == [1, 6]


def test_dynamic_shared_memory_does_not_compile(tmp_path):
    source = "KERNEL(dynamic, 1, 1)(int* out) { extern __shared__ int x[]; *out = x[0]; }"
    with pytest.raises(ShimCompileError, match=r"dynamic\.cu"):
        ShimLauncher(write_kernels(tmp_path, dynamic=source)).launch("dynamic", (1,), out=WORD)
