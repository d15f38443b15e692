"""RAM, the cgroup, the disk and the compilers."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from v41.checkpoint.files import open_checkpoint
from v41.checks.doctor import disk
from v41.checks.doctor.findings import guarded, ok
from v41.checks.doctor.host import check_ram
from v41.checks.doctor.software import check_compilers
from v41.memory.engram.row_file import RowFile
from v41.settings.machine import GIB


@pytest.mark.parametrize(
    ("total", "available", "limit", "ram", "cgroup", "phrase"),
    [
        (62, 60, None, "ok", "ok", "no memory limit"),
        (62, 60, 54, "ok", "ok", "a limit of 54.0 GiB"),
        (62, 60, 32, "ok", "failed", "32.0 GiB is below the plan's 50.5 GiB. Raise it: Docker's --memory 51g"),
        (62, 30, None, "warning", "ok", "Stop what holds the rest"),
        (32, 30, 64, "failed", "ok", "Add 18.5 GiB of RAM"),
    ],
)
def test_ram_and_the_cgroup_against_the_plan(monkeypatch, total, available, limit, ram, cgroup, phrase):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total * GIB, available=available * GIB))
    monkeypatch.setattr("v41.checks.doctor.host.memory_limit", lambda: limit and limit * GIB)
    findings = list(check_ram(SimpleNamespace(host_bytes={"experts": 50 * GIB, "processes": GIB // 2})))
    assert {finding.check: finding.status for finding in findings} == {"RAM": ram, "cgroup": cgroup}
    assert phrase in " ".join(map(str, findings))


@pytest.fixture
def disk_that_reads(monkeypatch):
    """Real reads, on a clock that each row advances as on a disk of that many reads a second."""

    def install(rate, mounts=()):
        table = [SimpleNamespace(mountpoint=str(point), fstype=kind) for point, kind in (("/", "ext4"), *mounts)]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
        clock, gather = SimpleNamespace(now=0.0), RowFile.gather

        def timed_gather(self, offsets):
            before = self.counts.disk_reads
            gather(self, offsets)
            clock.now += (self.counts.disk_reads - before) / rate

        monkeypatch.setattr(RowFile, "gather", timed_gather)
        monkeypatch.setattr(disk, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        monkeypatch.setattr(disk, "SECONDS", 500 / rate)
        monkeypatch.setattr(disk, "SCRATCH_BYTES", 1 << 20)

    return install


@pytest.mark.parametrize(
    ("rate", "status", "tokens"), [(210_000, "ok", "10,000"), (26_250, "ok", "1,250"), (147, "warning", "7")]
)
def test_a_disk_is_judged_by_the_prompt_speed_that_it_allows(disk_that_reads, tmp_path, rate, status, tokens):
    disk_that_reads(rate)
    finding = disk.check_scratch_reads(tmp_path / "not yet made", readers=8)
    assert f"{rate:,} random reads a second" in finding.detail and f"for {tokens} prompt tokens" in finding.detail
    assert finding.status == status or "page cache" in finding.detail  # where the tests' own disk is of that kind
    assert list(tmp_path.iterdir()) == []


def test_a_slow_disk_is_told_with_its_cost(disk_that_reads, tmp_path):
    disk_that_reads(10_752)
    finding = disk.check_scratch_reads(tmp_path, readers=8)
    assert finding.status == "warning" and "an estimated 256 s for 128K tokens" in finding.detail
    assert "NVMe" in finding.remedy


def test_a_fast_result_on_zfs_is_not_believed(disk_that_reads, synth_dir, tmp_path):
    table = open_checkpoint(synth_dir).engram_table
    (link := tmp_path / "link").symlink_to(table.path)
    disk_that_reads(480_000, mounts=[(synth_dir, "xfs"), (synth_dir, "zfs"), (str(tmp_path)[:-1], "zfs")])
    finding = disk.check_table_reads(SimpleNamespace(path=link), readers=8)
    assert finding.status == "warning" and "on ZFS" in finding.detail and "ext4 or XFS" in finding.remedy
    assert "ZFS" not in disk.check_scratch_reads(tmp_path, readers=8).detail


def test_ram_is_not_timed_as_a_disk(disk_that_reads, tmp_path):
    disk_that_reads(480_000, mounts=[(tmp_path, "tmpfs")])
    finding = disk.check_scratch_reads(tmp_path / "cache", readers=8)
    assert finding.status == "unknown" and "tmpfs" in finding.detail and "--disk" in finding.detail


def test_a_file_system_without_direct_reads(disk_that_reads, synth_dir, monkeypatch):
    def open_buffered(path, flags, real_open=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags)

    disk_that_reads(480_000)
    table = open_checkpoint(synth_dir).engram_table
    disk.check_table_reads(table, readers=8)  # builds the reader, which opens files too
    monkeypatch.setattr(os, "open", open_buffered)
    finding = disk.check_table_reads(table, readers=8)
    assert finding.status == "warning" and "refuses O_DIRECT" in finding.detail and str(table.path) in finding.detail


def test_a_table_that_cannot_be_read(tmp_path):
    finding = disk.check_table_reads(SimpleNamespace(path=tmp_path / "gone"), readers=8)
    assert finding.status == "failed" and "No such file" in finding.detail


def test_a_folder_that_takes_no_scratch_file_gives_an_unknown():
    finding = disk.check_scratch_reads(Path("/proc"), readers=8)
    assert finding.status == "unknown" and "--disk" in finding.detail


def test_a_compiler_that_is_missing_or_broken(monkeypatch, tmp_path):
    monkeypatch.setenv("V41_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    (broken,) = check_compilers(on_gpus=False, build=True)
    assert broken.status == "failed" and "needs C++17" in broken.detail and "Install g++" in broken.remedy
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    (missing,) = check_compilers(on_gpus=True, build=False)
    assert missing.status == "failed" and "no C++ compiler" in missing.detail and "Install g++" in missing.remedy


def test_kernels_that_cannot_be_built(monkeypatch, tmp_path):
    monkeypatch.setenv("V41_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr("v41.ops.toolchain.compiler.PTXAS_FLAGS", ("--no-such-option",))
    _, kernels = check_compilers(on_gpus=True, build=True)
    assert (kernels.check, kernels.status) == ("kernel build", "failed")


def test_a_check_that_raises_keeps_what_it_found():
    def findings():
        yield ok("first", "fine")
        raise PermissionError("closed to us")

    assert list(map(str, guarded("all", findings))) == [
        "first: fine",
        "all: could not tell: PermissionError: closed to us",
    ]
