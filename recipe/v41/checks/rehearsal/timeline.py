"""How much of the copying to the GPU hides behind kernels, from the timeline that torch's profiler gets from CUPTI."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.autograd.profiler import profile  # torch.profiler wraps this, and imports all of Inductor to do so

_Interval = tuple[float, float]
_US_PER_MS = 1e3


@dataclass(frozen=True)
class Overlap:
    kernel_ms: float  # during which any kernel ran
    copy_ms: float  # during which any copy from host to device ran
    hidden_share: float  # of the latter


def record_timeline(work: Callable[[], None], device: torch.device, path: Path) -> None:
    """Writes a Chrome trace, which Perfetto opens. `work` must wait for the device."""
    on_gpu = device.type == "cuda"
    with profile(use_device="cuda" if on_gpu else None, use_cpu=not on_gpu, use_kineto=True) as profiler:
        work()
    profiler.export_chrome_trace(str(path))


def read_overlap(path: Path) -> Overlap | None:
    """None if the timeline lacks kernels or copies, as on a CPU, or where CUPTI may not trace."""
    events = json.loads(path.read_bytes())["traceEvents"]

    def intervals(category: str, name_part: str) -> list[_Interval]:
        own = (event for event in events if event.get("cat") == category and name_part in event["name"])
        return [(event["ts"], event["ts"] + event["dur"]) for event in own]

    kernels, copies = intervals("kernel", ""), intervals("gpu_memcpy", "HtoD")
    kernel_us, copy_us = _covered(kernels), _covered(copies)
    if not kernel_us or not copy_us:
        return None
    both_us = kernel_us + copy_us - _covered(kernels + copies)
    return Overlap(kernel_us / _US_PER_MS, copy_us / _US_PER_MS, both_us / copy_us)


def _covered(intervals: Iterable[_Interval]) -> float:
    total, reached = 0.0, -float("inf")
    for start, stop in sorted(intervals):
        total += max(0.0, stop - max(start, reached))
        reached = max(reached, stop)
    return total
