"""What a server's processes hold as a soak goes on, and whether that is flat."""

import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from v41.settings.machine import MIB

WARM_UP_SHARE = 0.3
SPARE_BYTES = 16 * MIB  # over 1,000 requests, a leak of 17 kB a request
SPARE_THREADS = 4  # pools start theirs on demand

_HELD = re.compile(r"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB$", re.MULTILINE)


@dataclass(frozen=True)
class Sample:
    requests: int
    memory: tuple[int, ...]  # bytes, by process
    threads: int
    descriptors: int
    gpu_bytes: int = 0


def take_sample(requests, pid, gpu_bytes=0):
    """Samples a server's processes. Memory leaves out mapped files, which vary with what else the machine is doing."""
    root = psutil.Process(pid)
    processes = [root, *sorted(root.children(recursive=True), key=lambda process: process.pid)]
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return Sample(
        requests,
        tuple(sum(map(int, _HELD.findall(status))) * 1024 for status in statuses),
        sum(process.num_threads() for process in processes),
        sum(process.num_fds() for process in processes),
        gpu_bytes,
    )


def growth(samples, clients):
    """What has grown since the warm-up. Each client may or may not have a connection open at a sample."""
    samples = [sample for sample in samples if sample.requests >= samples[-1].requests * WARM_UP_SHARE]
    warm, last = samples[0], samples[-1]
    # A rank's heap swings by several MiB with the request in hand, so memory is the least of a few samples.
    memory, few = [sum(sample.memory) for sample in samples], (len(samples) + 1) // 3
    limits = {
        "processes": (len(warm.memory), len(last.memory), 0),
        "bytes of memory": (min(memory[:few]), min(memory[-few:]), SPARE_BYTES),
        "threads": (warm.threads, last.threads, SPARE_THREADS),
        "file descriptors": (warm.descriptors, last.descriptors, clients),
        "bytes of GPU memory": (warm.gpu_bytes, last.gpu_bytes, 0),
    }
    return [
        f"{before:,} to {after:,} {what}" for what, (before, after, spare) in limits.items() if after - before > spare
    ]


def table_row(sample):
    by_process = " + ".join(f"{nbytes / MIB:.1f}" for nbytes in sample.memory)
    on_gpu = f", {sample.gpu_bytes / MIB:.0f} MiB on the GPU" if sample.gpu_bytes else ""
    return (
        f"{sample.requests:5} requests: {sum(sample.memory) / MIB:.1f} MiB ({by_process}), "
        f"{sample.threads} threads, {sample.descriptors} descriptors{on_gpu}"
    )
