"""`v41 selftest`, `v41 bench ops` and the check at a server's start, with the CPU in a GPU's place."""

import json
from collections import Counter

import pytest
import torch
from typer.testing import CliRunner

from tests.checks.selftest.test_table import op_kernels
from tests.ops.rigs import KernelRig, TorchRig
from tests.shim.launcher import ShimLauncher
from v41.checks.bench.ops import time_case
from v41.checks.selftest.ops import gpu
from v41.checks.selftest.ops.table import QUICK_CASES
from v41.checks.selftest.ops.table.rows import RmsNorm
from v41.checks.selftest.run import check_kernels, require_quick_cases, selftest
from v41.cli.main import app
from v41.errors import FaultError
from v41.ops.reference.backend import ReferenceOps
from v41.ops.toolchain.driver import DriverLauncher


class WrongNorm(ReferenceOps):
    def rms_norm(self, x, norm):
        if len(x) == 1:
            raise FaultError("the launch failed")
        return 1.5 * super().rms_norm(x, norm)


@pytest.fixture
def v41(monkeypatch):
    def run(rigs, *arguments):
        monkeypatch.setattr(gpu, "visible_rigs", lambda: iter(rigs))
        return CliRunner().invoke(app, arguments)

    return run


@pytest.mark.parametrize("command", [["selftest"], ["bench", "ops"]])
def test_without_a_gpu_the_commands_say_so(command, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(FaultError, match="there is no GPU"):
        CliRunner().invoke(app, command, catch_exceptions=False)


def test_selftest_names_the_card_and_counts_the_kernels(v41):
    result = v41([KernelRig(ShimLauncher())], "selftest", "--quick", "--filter", "^(rms_norm|route)")
    assert result.exit_code == 0
    assert "cpu: no card, running host code: 3 cases" in result.stdout
    assert "3 passed, 0 failed, 0 skipped; 2 kernels ran" in result.stdout


def test_selftest_goes_on_after_a_failure_and_then_fails(v41):
    rigs = [TorchRig(WrongNorm), TorchRig(ReferenceOps)]
    result = v41(rigs, "selftest", "--json", "--filter", "^rms_norm tokens=[16] |^route tokens=1$")
    assert isinstance(result.exception, FaultError)
    report = json.loads(result.stdout)
    faulty, sound = report["gpus"]
    assert (report["ok"], faulty["passed"], sound["passed"], sound["failed"]) == (False, 1, 3, {})
    assert faulty["failed"]["rms_norm tokens=1 width=1280"] == ["raised FaultError: the launch failed"]
    assert "6 of 6 rows are off" in faulty["failed"]["rms_norm tokens=6 width=1280"][0]
    assert "FAILED rms_norm tokens=6" in result.stderr


def test_selftest_stops_on_a_dead_device():
    rig = TorchRig(WrongNorm)
    rig.still_works = lambda: False
    report = selftest(rig, [RmsNorm(tokens=tokens, width=32) for tokens in (1, 2, 3)])
    assert (report.passed, len(report.failed), len(report.skipped)) == (0, 1, 2)


def test_selftest_says_what_it_lacked_the_memory_for(v41):
    result = v41([TorchRig(ReferenceOps)], "selftest", "--filter", " far$")
    assert result.exit_code == 0
    assert "and 5 more: it needs 20.0 GiB, and 1.0 are free" in result.stdout


def test_selftest_turns_tf32_off_and_back_on():
    matmul, seen = torch.backends.cuda.matmul, set()

    class Watching(ReferenceOps):
        def rms_norm(self, x, norm):
            seen.add(matmul.fp32_precision)
            return super().rms_norm(x, norm)

    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        selftest(TorchRig(Watching), [RmsNorm(tokens=1, width=32)])
        assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")
    finally:
        matmul.fp32_precision = before


def test_the_check_at_start_raises_on_a_wrong_kernel():
    with pytest.raises(FaultError, match=rf"(?s)of {len(QUICK_CASES)} kernel checks failed on cpu.*mix_stream"):
        require_quick_cases(TorchRig(WrongNorm))


def test_bench_reports_rates_and_kernels(v41):
    rig = KernelRig(ShimLauncher())
    result = v41([rig], "bench", "ops", "--json", "--filter", "^collapse_stream tokens=6$")
    report = json.loads(result.stdout)
    (timing,) = report["cases"]
    assert (report["card"], timing["kernels"], timing["cold"]) == ("no card", {"collapse_stream": 1}, True)
    assert timing["bytes"] == 6 * 5120 * (4 * 4 + 2)
    calls = 6  # to fill the rig's cache three times
    assert timing["median_us"] == pytest.approx(1e6 * rig.REPLAY_SECONDS / calls)
    assert timing["gb_per_s"] == pytest.approx(timing["bytes"] / timing["median_us"] / 1e3)
    assert timing["tflop_per_s"] == pytest.approx(timing["flops"] / timing["median_us"] / 1e6)


def test_bench_keeps_its_other_timings_when_one_fails(v41):
    result = v41([TorchRig(WrongNorm)], "bench", "ops", "--filter", "^rms_norm tokens=[16] ")
    assert str(result.exception) == "1 of 2 cases could not be timed"
    assert "FAILED rms_norm tokens=1 " in result.stdout
    assert result.stdout.endswith(" rms_norm tokens=6 width=1280 []\n")


@pytest.mark.parametrize(("width", "cold"), [(32, False), (1 << 16, True)])
def test_bench_rotates_through_copies_of_the_operands(width, cold):
    addresses = Counter()

    class Watching(ReferenceOps):
        def rms_norm(self, x, norm):
            addresses[x.data_ptr()] += 1

    rig, case = TorchRig(Watching), RmsNorm(tokens=1, width=width)
    assert time_case(case, rig).cold is cold
    assert (len(addresses) * case.work.moved_bytes > rig.cache_bytes) is cold


@pytest.mark.gpu
def test_the_check_at_start_passes_on_this_gpu():
    launcher = DriverLauncher("cuda")
    assert check_kernels(launcher, cublas=True).kernels == len(op_kernels())
