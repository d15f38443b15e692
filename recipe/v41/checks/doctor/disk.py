"""Random reads through the Engram reader's native code: on the table itself, or on a scratch file."""

import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from v41.checkpoint.engram import EngramTable
from v41.checks.doctor.findings import Finding, failed, ok, unknown, warning
from v41.errors import FaultError
from v41.memory.engram.row_file import RowFile

SECONDS = 1.5
SCRATCH_BYTES = 256 << 20
_ROW_BYTES = 144  # in the release
_READS_A_TOKEN = 21  # of real text: a token has 48 rows, but a row that recurs is read only once
_LONG_PROMPT_TOKENS = 128 << 10
LEAST_TOKENS_PER_SECOND = 1200  # 128K tokens in 110 s, as 1Cat-vLLM #1277 reports for four V100s
_LEAST_BATCH, _MOST_BATCH = 64, 16_384
_WRITE_BYTES = 1 << 20
_FILE_SYSTEMS_IN_RAM = ("tmpfs", "ramfs")


def check_table_reads(table: EngramTable, readers: int) -> Finding:
    try:
        return _check_reads(table.path, str(table.path), readers)
    except FaultError as error:
        return failed("disk", str(error), "Run `v41 verify`, and look for disk errors in `sudo dmesg`")


def check_scratch_reads(folder: Path, readers: int) -> Finding:
    """Times reads of a scratch file on `folder`'s disk. A drive's own cache may flatter so small a file."""
    folder = next(path for path in (folder, *folder.parents) if path.is_dir())
    if (file_system := _file_system_of(folder)) in _FILE_SYSTEMS_IN_RAM:
        return unknown("disk", f"{folder} is on {file_system}, which is RAM and no disk. --disk names another folder")
    try:
        with tempfile.NamedTemporaryFile(prefix=".v41-doctor-", dir=folder) as scratch:
            for _ in range(SCRATCH_BYTES // _WRITE_BYTES):
                scratch.write(os.urandom(_WRITE_BYTES))  # random, so that no file system can compress it
            scratch.flush()
            os.fsync(scratch.fileno())
            os.posix_fadvise(scratch.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return _check_reads(Path(scratch.name), f"a scratch file in {folder}", readers)
    except OSError as error:
        return unknown(
            "disk", f"cannot write a scratch file in {folder}: {error.strerror}. --disk names another folder"
        )


def _check_reads(path: Path, subject: str, readers: int) -> Finding:
    with closing(RowFile(path, _ROW_BYTES, depth=readers, cache_bytes=0, max_rows=_MOST_BATCH)) as file:
        rate = _reads_per_second(file, rows=path.stat().st_size // _ROW_BYTES)
    tokens = rate / _READS_A_TOKEN
    detail = f"{rate:,.0f} random reads a second from {subject}, enough for {tokens:,.0f} prompt tokens a second"
    faults = []  # each with its remedy
    if tokens < LEAST_TOKENS_PER_SECOND:
        cost = (
            f"long prompts will wait for the disk: an estimated {_LONG_PROMPT_TOKENS / tokens:,.0f} s for 128K tokens "
            f"of real text, at {_READS_A_TOKEN} reads a token"
        )
        faults.append((cost, "Keep the Engram file on a local NVMe disk; a link to it beside the shards will do"))
    if _file_system_of(path) == "zfs":
        doubt = "the file is on ZFS, whose own cache can answer these reads, so the disk may be far slower than this"
        remedy = "Move the Engram file to ext4 or XFS, as ZFS reads a whole record, 128 KiB by default, for each row"
        faults.append((doubt, remedy))
    elif file.refusal:
        remedy = "Keep the Engram file on ext4 or XFS; in a container, allow io_setup and raise fs.aio-max-nr"
        faults.append((f"the reads go through the page cache, as {file.refusal}", remedy))
    if not faults:
        return ok("disk", detail)
    causes, remedies = zip(*faults, strict=True)
    return warning("disk", "; ".join((detail, *causes)), ". ".join(remedies))


def _file_system_of(path: Path) -> str | None:
    """The type of the innermost mount over the file itself, which may be a link's target."""
    target = path.resolve()
    # Of two mounts on one point the later hides the earlier, here as in the kernel.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[point] for point in (target, *target.parents) if point in types), None)


def _reads_per_second(file: RowFile, rows: int) -> float:
    """Times random reads. Batches start small, so that even a spinning disk is done in about SECONDS."""
    random, batch, spent = np.random.default_rng(), _LEAST_BATCH, 0.0
    while spent < SECONDS:
        offsets = random.integers(rows, size=batch) * _ROW_BYTES
        began = time.perf_counter()
        file.gather(offsets)
        spent += time.perf_counter() - began
        batch = min(2 * batch, _MOST_BATCH)
    return int(file.counts.disk_reads) / spent
