"""Times op cases, in a captured graph and on operands that are not in the cache."""

import math
import statistics
from dataclasses import dataclass

import torch

from v41.checks.selftest.ops.case import Case, Operands
from v41.checks.selftest.ops.guards import GuardedWorkspace
from v41.checks.selftest.ops.rig import Rig
from v41.ops.workspace import StackWorkspace

_CACHE_TURNOVERS = 3  # how often the cache is filled between two uses of an operand
_MOST_COPIES = 256
_FEWEST_CALLS = 4  # in a graph, so that the gap between two replays counts for little
_SAMPLING_SECONDS = 0.1
_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 21


@dataclass(frozen=True)
class Timing:
    """The time and the throughput of one call."""

    name: str
    median_us: float
    spread_us: float  # between the quartiles
    samples: int
    gb_per_s: float
    tflop_per_s: float
    bytes: int
    flops: int
    cold: bool  # false for operands so small that all their copies fit in the cache
    kernels: dict[str, int]  # launches, by kernel


def time_case(case: Case, rig: Rig) -> Timing:
    work = case.work
    count = min(math.ceil(_CACHE_TURNOVERS * rig.cache_bytes / work.moved_bytes), _MOST_COPIES)
    copies = case.copies(case.operands(case.draw(rig.device)), count)
    calls = copies * math.ceil(_FEWEST_CALLS / count)
    kernels, workspace_bytes = _rehearse(case, rig, copies[0])
    workspace, memory = StackWorkspace(), torch.empty(workspace_bytes, dtype=torch.uint8, device=rig.device)
    ops = rig.ops(case.geometry, workspace)

    def run() -> None:
        for operands in calls:
            workspace.begin_pass(memory)
            case.run(ops, operands)

    replay = rig.capture(run)
    samples = min(max(int(_SAMPLING_SECONDS / rig.seconds(replay, 1)[0]), _FEWEST_SAMPLES), _MOST_SAMPLES)
    low, median, high = statistics.quantiles(seconds / len(calls) for seconds in rig.seconds(replay, samples))
    return Timing(
        name=case.name,
        median_us=median * 1e6,
        spread_us=(high - low) * 1e6,
        samples=samples,
        gb_per_s=work.moved_bytes / median / 1e9,
        tflop_per_s=work.flops / median / 1e12,
        bytes=work.moved_bytes,
        flops=work.flops,
        cold=count * work.moved_bytes > rig.cache_bytes,
        kernels=kernels,
    )


def _rehearse(case: Case, rig: Rig, operands: Operands) -> tuple[dict[str, int], int]:
    """The kernels that a call launches, and enough bytes for its workspace."""
    workspace, before = GuardedWorkspace(rig.device), rig.launched.copy()
    case.run(rig.ops(case.geometry, workspace), operands)
    return dict(rig.launched - before), workspace.taken_bytes
