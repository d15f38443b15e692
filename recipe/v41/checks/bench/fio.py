"""Runs fio's random reads, as the yardstick for the Engram reader."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from v41.errors import FaultError

_MS_PER_SECOND = 1000


@dataclass(frozen=True)
class RandomReads:
    path: Path
    extent: range  # of bytes
    block_bytes: int
    depth: int
    direct: bool


def engines(depth: int) -> dict[str, list[str]]:
    """fio's ways to keep `depth` reads in flight, with their options. Which is fastest depends on the machine."""
    batches = [f"--iodepth_batch_submit={depth}", f"--iodepth_batch_complete_max={depth}"]
    found = {}
    for name in ("io_uring", "libaio"):
        found[name] = [f"--ioengine={name}", f"--iodepth={depth}"]
        found[f"{name}, batched"] = [*found[name], *batches]
    return found | {"psync, threads": ["--ioengine=psync", f"--numjobs={depth}", "--thread"]}


def reads_per_second(job: RandomReads, engine: list[str], seconds: float) -> float:
    start = job.extent.start - job.extent.start % job.block_bytes
    filename = str(job.path.absolute()).replace(":", r"\:")  # a bare colon separates files
    command = [
        "fio",
        "--readonly",
        "--output-format=json",
        "--name=engram",
        f"--filename={filename}",
        f"--offset={start}",
        f"--size={job.extent.stop - start}",
        f"--bs={job.block_bytes}",
        f"--direct={int(job.direct)}",
        f"--runtime={max(round(seconds * _MS_PER_SECOND), 1)}ms",
        "--time_based",
        "--rw=randread",
        "--randrepeat=0",
        "--group_reporting",
        # Spare fio the bookkeeping that the reader does not do either.
        "--norandommap",
        "--gtod_reduce=1",
        *engine,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    _, brace, report = result.stdout.partition("{")  # notes may come first
    if result.returncode or not brace:
        complaint = (result.stderr or result.stdout).strip().partition("\n")[0]
        raise FaultError(complaint or f"fio exited with status {result.returncode}")
    return float(json.loads(brace + report)["jobs"][0]["read"]["iops"])
