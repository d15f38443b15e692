"""What the GPU did, and how much copying hid behind it, from the timeline that torch's profiler gets from CUPTI."""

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
    kernel_ms: float  # time during which any kernel ran
    copy_ms: float  # time during which any copy from host to device ran
    hidden_share: float  # the share of `copy_ms` that overlapped kernels


@dataclass(frozen=True)
class Activity:
    """What a timeline shows of the GPU. It is empty on a CPU, and where CUPTI may not trace."""

    work: list[tuple[str, _Interval]]  # kernels, fills and copies within the GPU, by name; in µs
    inward: list[_Interval]  # copies from the host

    @property
    def busy_ms(self) -> float:
        return _covered(interval for _, interval in self.work) / _US_PER_MS


def record_timeline(work: Callable[[], None], device: torch.device, path: Path, with_host: bool = False) -> None:
    """Writes a Chrome trace, which Perfetto opens. `work` must wait for the device."""
    on_gpu = device.type == "cuda"
    with profile(use_device="cuda" if on_gpu else None, use_cpu=with_host or not on_gpu, use_kineto=True) as profiler:
        work()
    profiler.export_chrome_trace(str(path))


def read_activity(path: Path) -> Activity:
    activity = Activity([], [])
    for event in json.loads(path.read_bytes())["traceEvents"]:
        if (category := event.get("cat")) in ("kernel", "gpu_memset", "gpu_memcpy"):
            name, interval = event["name"], (event["ts"], event["ts"] + event["dur"])
            if category != "gpu_memcpy" or "DtoD" in name:
                activity.work.append((name, interval))
            elif "HtoD" in name:
                activity.inward.append(interval)
    return activity


def read_overlap(path: Path) -> Overlap | None:
    """How far a timeline's copies overlap its kernels, or None if it lacks either."""
    activity = read_activity(path)
    kernels, copies = [interval for _, interval in activity.work], activity.inward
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
