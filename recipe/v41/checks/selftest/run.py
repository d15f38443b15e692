"""The op cases on a GPU, against the reference on the same GPU."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from v41.checks.selftest.ops.case import Case
from v41.checks.selftest.ops.gpu import GpuRig
from v41.checks.selftest.ops.harness import DecodeChecks, problems_of
from v41.checks.selftest.ops.rig import Rig
from v41.checks.selftest.ops.table import CUBLAS_CASES, QUICK_CASES
from v41.errors import FaultError
from v41.ops.toolchain.driver import DriverLauncher
from v41.settings.machine import GIB

_FAILURES_IN_A_MESSAGE = 5
_OUT_OF_MEMORY = "the card ran out of memory"


@dataclass
class Report:
    device: str
    card: str
    code: str
    passed: int = 0
    failed: dict[str, list[str]] = field(default_factory=dict)  # the problems of each case
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each case
    kernels: int = 0  # how many different ones ran
    seconds: float = 0.0


def selftest(
    rig: Rig,
    cases: Iterable[Case],
    checks: DecodeChecks = DecodeChecks.ALL,
    on_failure: Callable[[str, list[str]], None] | None = None,
) -> Report:
    """Runs `cases`. It goes on after a failure, for as long as the device works."""
    report = Report(str(rig.device), rig.card, rig.code)
    started, launched_before, working = time.monotonic(), rig.launched.copy(), True
    with _without_tf32():
        for case in cases:
            if reason := (_lack_of_memory(case, rig) if working else "an earlier case left the device unusable"):
                report.skipped[case.name] = reason
            elif (problems := _problems_or_error(case, rig, checks)) is None:
                report.skipped[case.name] = _OUT_OF_MEMORY
            elif problems:
                report.failed[case.name] = problems
                if on_failure:
                    on_failure(case.name, problems)
                working = rig.still_works()
            else:
                report.passed += 1
    report.kernels = len(rig.launched - launched_before)
    report.seconds = round(time.monotonic() - started, 1)
    return report


def check_kernels(launcher: DriverLauncher, cublas: bool) -> Report:
    """The short form for a server's start: every kernel on a small case. It gives back the memory that it used."""
    report = require_quick_cases(rig := GpuRig(launcher))
    if cublas:
        require_cublas_cases(rig)
    torch.cuda.empty_cache()
    return report


def require_quick_cases(rig: Rig) -> Report:
    return _require(rig, QUICK_CASES, "kernel checks")


def require_cublas_cases(rig: Rig) -> Report:
    return _require(rig, CUBLAS_CASES, "checks of cuBLAS", " VLLM_V41_CUBLAS=0 does without it.")


def _require(rig: Rig, cases: Sequence[Case], name: str, remedy: str = "") -> Report:
    report = selftest(rig, cases, DecodeChecks.NONE)
    if report.failed:
        first = list(report.failed.items())[:_FAILURES_IN_A_MESSAGE]
        details = "".join(f"\n  {case}: {'; '.join(problems)}" for case, problems in first)
        raise FaultError(
            f"{len(report.failed)} of {len(cases)} {name} failed on {report.device} ({report.card}, "
            f"{report.code}).{remedy} `v41 selftest` lists them all; the first are:{details}"
        )
    if report.skipped:
        raise FaultError(f"{report.device} has too little free memory for the {name}; see `nvidia-smi`")
    return report


def _lack_of_memory(case: Case, rig: Rig) -> str | None:
    if case.needs_free_bytes and (free := rig.free_bytes()) < case.needs_free_bytes:
        return f"it needs {case.needs_free_bytes / GIB:.1f} GiB, and {free / GIB:.1f} are free"
    return None


def _problems_or_error(case: Case, rig: Rig, checks: DecodeChecks) -> list[str] | None:
    """A case's problems, or None if it does not fit the card, which says nothing of the kernel."""
    try:
        return problems_of(case, rig, checks)
    except torch.OutOfMemoryError:
        return None
    except Exception as error:  # a refused operand or a failed launch is this case's failure, and others may pass
        return [f"raised {type(error).__name__}: {error}"]


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Turns TF32 off, as it would make the reference less exact than the kernels."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
