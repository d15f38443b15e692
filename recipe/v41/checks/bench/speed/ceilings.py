"""What the card can do at best, measured in the same run as the figures that are set against it."""

from collections.abc import Callable
from contextlib import closing
from statistics import median

import torch

from v41.checks.bench.speed.result import GIGA, TERA, Ceilings
from v41.checks.selftest.ops.rig import Rig
from v41.memory.host_buffer import HostBuffer

COPY_BYTES = 1 << 30
PINNED_BYTES = 1 << 28
GEMM_SIZE = 8192
_SAMPLES = 9


def measure_ceilings(rig: Rig) -> Ceilings:
    def seconds(work: Callable[[], object]) -> float:
        return median(rig.seconds(work, _SAMPLES))

    source, target = torch.ones((2, COPY_BYTES), dtype=torch.uint8, device=rig.device)
    copy = seconds(lambda: target.copy_(source))
    with closing(HostBuffer(PINNED_BYTES, rig.device)) as buffer:
        pinned = seconds(lambda: target[:PINNED_BYTES].copy_(buffer.tensor, non_blocking=True))
    left, right, product = torch.randn((3, GEMM_SIZE, GEMM_SIZE), dtype=torch.float16, device=rig.device)
    gemm = seconds(lambda: torch.mm(left, right.T, out=product))
    return Ceilings(
        copy_gb_per_s=2 * COPY_BYTES / copy / GIGA,
        gemm_tflop_per_s=2 * GEMM_SIZE**3 / gemm / TERA,
        pinned_gb_per_s=PINNED_BYTES / pinned / GIGA,
    )
