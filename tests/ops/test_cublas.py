"""The wrapper round cuBLAS, with the kernels on the shim and a stand-in for the one call that needs a GPU."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.ops.rigs import KernelRig
from tests.shim.launcher import ShimLauncher
from v41.checks.selftest import run
from v41.checks.selftest.ops.guards import GuardedWorkspace
from v41.checks.selftest.ops.harness import problems_of
from v41.checks.selftest.ops.table import CUBLAS_CASES
from v41.checks.selftest.ops.table.matrices import GroupedLinear, Linear, LinearPair
from v41.errors import FaultError
from v41.ops.cuda import cublas
from v41.ops.cuda.backend import CudaOps
from v41.ops.toolchain.launcher import DryLauncher
from v41.settings.switches import Switches

CALL_TOKENS = 70
CASES = [
    Linear(type=Type.Q5_K, shape=(300, 512), tokens=2 * CALL_TOKENS + 3, inputs=range(200, 456), large=True),
    GroupedLinear(type=Type.Q8_0, shape=(2 * 136, 256), groups=2, tokens=CALL_TOKENS),
    LinearPair(type=Type.Q8_0, shape=(37, 288), second=(Type.Q8_0, 21), tokens=CALL_TOKENS + 9),
    Linear(type=Type.BF16, shape=(37, 64), tokens=2 * CALL_TOKENS - 9),  # its two calls overlap
]


class CublasRig(KernelRig):
    def ops(self, geometry, workspace):
        ops = super().ops(geometry, workspace)
        ops.uses_cublas = True
        return ops


@pytest.fixture
def calls(monkeypatch):
    """The shapes, strides and type of each call. Calls are short, and a matrix is cut into runs of 128 rows."""
    seen = []

    def mm(x, weights, out_dtype=torch.float16, *, out):
        assert (x.dtype, weights.dtype, out.dtype) == (torch.float16, torch.float16, out_dtype)
        seen.append((out_dtype, *((each.shape, each.stride()) for each in (x, weights, out))))
        out.copy_(x.float() @ weights.float())

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(cublas, "CALL_TOKENS", CALL_TOKENS)
    monkeypatch.setattr(cublas, "SCRATCH_VALUES", 1)
    return seen


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_a_long_product_is_right_and_makes_only_the_calls_that_a_short_warm_up_made(case, calls):
    rig = CublasRig(ShimLauncher())
    ops, operands = rig.ops(case.geometry, GuardedWorkspace(rig.device)), case.operands(case.draw(rig.device))
    with ops.warming_up():
        case.run(ops, operands | {"x": operands["x"][:9]})
    warmed = set(calls)
    calls.clear()
    assert problems_of(case, rig) == []
    assert calls
    assert set(calls) == warmed


def test_the_check_at_start_takes_both_kinds_of_result_through_cublas_alone(monkeypatch):
    results, launcher = set(), DryLauncher()
    monkeypatch.setattr(cublas, "multiply", lambda out, x, weights: results.add(out.dtype))
    for case in CUBLAS_CASES:
        ops = CudaOps(case.geometry, launcher, GuardedWorkspace(launcher.device))
        case.run(ops, case.operands(case.draw(launcher.device)))
    assert results == {torch.float16, torch.float32}
    assert all(kernel.startswith("dequantize") for kernel in launcher.launched)


def test_wrong_products_stop_a_start_unless_cublas_is_off(calls, monkeypatch):
    monkeypatch.setattr(torch, "mm", lambda *_, out, **__: out.zero_())
    monkeypatch.setattr(run, "GpuRig", CublasRig)
    monkeypatch.setattr(run, "QUICK_CASES", ())
    monkeypatch.setattr(run, "CUBLAS_CASES", CASES[1:2])
    run.check_kernels(ShimLauncher(), cublas=False)
    with pytest.raises(FaultError, match=r"1 of 1 checks of cuBLAS failed.*VLLM_V41_CUBLAS=0"):
        run.check_kernels(ShimLauncher(), cublas=True)


@pytest.mark.parametrize(("on", "kernel"), [(True, "dequantize_q8_0"), (False, "linear_gemm_large_q8_0")])
def test_the_switch_chooses_the_kernels(on, kernel):
    case, launcher = Linear(type=Type.Q8_0, shape=(8192, 1280), tokens=2048), DryLauncher()
    ops = CudaOps(case.geometry, launcher, GuardedWorkspace(launcher.device), Switches(cublas=on))
    case.run(ops, case.operands(case.draw(launcher.device)))
    assert launcher.launched == {kernel: 1}
