"""The checks that run in children, with files and sums in the place of CUDA."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.checks.doctor.fake_copies import FakeCopies
from tests.comm.fakes import Buggy, Crashing, FileSharing, Hanging, LosingWrites, Refusing
from v41.checks.doctor import peers, uplink
from v41.checks.doctor.cards import Link, read_card
from v41.checks.doctor.gpus import check_gpus
from v41.checks.doctor.peers import check_peers
from v41.checks.doctor.uplink import check_uplink
from v41.settings.gpus import find_gpus
from v41.settings.paths import host_compiler


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def small_transfers(monkeypatch):
    monkeypatch.setattr(peers, "TRANSFER_BYTES", 1 << 16)
    monkeypatch.setattr(peers, "_SLOW_SHARE", 0)  # copies between files are too short to time


def uplink_findings(cards, **options):
    """The last finding of each uplink check. `options` apply to the last card's copies."""
    findings = check_uplink(cards, lambda card: FakeCopies(**options if card is cards[-1] else {}), lambda card: None)
    return {finding.check: finding for finding in findings}


def test_a_sound_uplink(cards):
    findings = uplink_findings(cards[:2])
    assert list(findings) == ["CUDA", "locked memory", "PCIe link", "uplink", "mapped memory"]
    assert {finding.status for finding in findings.values()} == {"ok"}
    assert findings["uplink"].detail == "12.0 GB/s from the host to all cards at once; alone: 6.0, 6.0"


def test_a_x4_link_fails_and_its_speed_is_told(box, cards):
    box.cards[1].width = 4
    findings = uplink_findings(cards[:2], gb_per_s=3.0)
    assert findings["PCIe link"].status == "failed"
    assert "GPU 1 is linked at x4 Gen3 under load" in findings["PCIe link"].detail
    assert findings["uplink"].status == "warning" and "alone: 6.0, 3.0" in findings["uplink"].detail


def test_a_link_is_judged_while_it_is_busy(cards, monkeypatch, tmp_path):
    busy = tmp_path / "busy"

    def read_link(card):
        if not busy.exists():
            return Link(1, 1)
        busy.unlink()
        return Link(16, 2)

    monkeypatch.setattr(uplink, "read_link", read_link)
    monkeypatch.setattr(uplink, "COPY_SECONDS", 30)  # of the fake's clock, and at most of the real one
    finding = uplink_findings(cards[:1], busy_file=busy)["PCIe link"]
    assert (finding.status, finding.detail) == ("warning", "GPU 0 is linked at x16 Gen2 under load, not Gen3")


@pytest.mark.parametrize(
    ("fault", "check", "phrase"),
    [
        ("start", "CUDA", "does not start on GPU 0: cuInit failed"),
        ("crash", "CUDA", "its probe died"),
        ("hang", "CUDA", "had not answered"),
        ("lock", "locked memory", "ulimit -l unlimited"),
        ("copy", "uplink", "ECC_UNCORRECTABLE"),
        ("kernel", "mapped memory", "a kernel on GPU 0 cannot use locked host memory: cuCtxSynchronize failed"),
    ],
)
def test_a_card_that_fails_in_the_probe(cards, monkeypatch, fault, check, phrase):
    if fault == "hang":
        monkeypatch.setattr(uplink, "START_SECONDS", 0.5)
    finding = list(uplink_findings(cards[:1], fault=fault).values())[-1]
    assert (finding.check, finding.status) == (check, "failed") and phrase in str(finding)


def test_kernels_that_read_the_host_far_slower_than_copies_get_a_warning(cards):
    finding = uplink_findings(cards[:1], fault="slow kernel")["mapped memory"]
    assert finding.status == "warning" and "3.0 GB/s from the host, where copies reach 6.0" in finding.detail


@pytest.mark.parametrize(("ram", "status"), [(8 << 30, "failed"), (4 << 30, "ok")])
def test_a_kernel_that_locks_no_large_block_fails_if_there_is_ram_to_try(cards, monkeypatch, ram, status):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=ram))
    monkeypatch.setattr(uplink, "find_host_bytes", lambda: 54 << 30)
    finding = uplink_findings(cards[:1], fault="large")["locked memory"]
    assert (finding.status, "6.11" in (finding.remedy or "")) == (status, status == "failed")


def test_the_real_probe_reports_that_cuda_does_not_start_on_a_card_that_is_not_there(box):
    del box.cards[1:]
    last = list(check_gpus(None, measure=True))[-1]
    assert (last.check, last.status) == ("CUDA", "failed")


def test_the_real_probes_measure_cards_that_are_made_of_host_memory(box, small_transfers, monkeypatch, tmp_path):
    """No stand-in but the driver's library and NVML's."""
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([host_compiler(), *flags, Path(__file__).with_name("host_libcuda.cpp")], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(uplink, "COPY_SECONDS", 0.01)
    details = {finding.check: finding.detail for finding in check_gpus(2, measure=True)}
    assert details["locked memory"].startswith("each card locked")
    assert "to all cards at once" in details["uplink"]
    assert details["mapped memory"].startswith("kernels read")
    assert re.fullmatch(r"GB/s from card to card: 0>1 \S+ 1>0 \S+", details["peer access"])


def test_every_ordered_pair_is_timed(cards, small_transfers, tmp_path):
    (finding,) = check_peers(cards[:3], lambda card: FileSharing(tmp_path))
    assert finding.status == "ok"
    assert [word for word in finding.detail.split() if ">" in word] == ["0>1", "0>2", "1>0", "1>2", "2>0", "2>1"]


@pytest.mark.parametrize(
    ("faulty", "status", "detail"),
    [
        (Hanging, "failed", "GPU 0 cannot write to GPU 1: its probe had not answered after 2 s"),
        (LosingWrites, "failed", "GPU 0 cannot write to GPU 1: the data arrived wrong"),
        (Refusing, "warning", "the driver does not let GPU 0 write to GPU 1: too many peers"),
        (Crashing, "failed", "the trial from GPU 0 to GPU 1 broke off: its probe died with status 1"),
        (Buggy, "failed", "the trial from GPU 0 to GPU 1 broke off: KeyError: 'a slip'"),
    ],
)
def test_a_peer_that_fails_is_named_and_the_other_pairs_go_on(
    cards, small_transfers, monkeypatch, tmp_path, faulty, status, detail
):
    if faulty is Hanging:
        monkeypatch.setattr(peers, "TRANSFER_SECONDS", 2)
    failure, rest = check_peers(cards[:2], lambda card: (FileSharing if card.number else faulty)(tmp_path))
    assert (failure.status, failure.detail) == (status, detail)
    assert ("VLLM_V41_PEER_COMM=0" in failure.remedy) == (status == "failed")
    assert ("NCCL_P2P_DISABLE" in failure.remedy) == (faulty in (Hanging, LosingWrites))
    assert rest.status == "ok" and "1>0" in rest.detail


def test_pairs_without_peer_access_are_one_warning_and_the_rest_are_timed(cards, small_transfers, tmp_path):
    def on_boards_of_two(card):
        return FileSharing(tmp_path, card.number, out_of_reach=[2, 3] if card.number < 2 else [0, 1])

    apart, rest = check_peers(cards, on_boards_of_two)
    assert apart.status == "warning" and apart.detail.endswith("no peer access between the GPUs 0-2, 0-3, 1-2, 1-3")
    assert "NCCL_P2P_DISABLE" not in apart.remedy
    assert (rest.status, [word for word in rest.detail.split() if ">" in word]) == ("ok", ["0>1", "1>0", "2>3", "3>2"])


def test_it_gives_up_after_three_failures(cards, small_transfers, tmp_path):
    findings = list(check_peers(cards, lambda card: LosingWrites(tmp_path)))
    assert [finding.status for finding in findings] == ["failed"] * 3 + ["skipped"]
    assert "the other 9 pairs" in findings[-1].detail


def test_a_pair_at_half_speed_is_named(cards, monkeypatch):
    def transfer(self, sender, receiver, seed):
        return 21e9 if {sender.number, receiver.number} == {1, 3} else 42e9

    monkeypatch.setattr(peers._Probes, "transfer", transfer)
    (finding,) = check_peers(cards)
    assert finding.status == "warning" and finding.detail.endswith("Far below the rest: 1>3, 3>1")


@pytest.mark.gpu
def test_the_real_probes_on_one_card():
    card = read_card(0, find_gpus().uuids[0])
    twice = [card, replace(card, name="the same card again")]
    findings = {finding.check: finding for finding in (*check_uplink(twice), *check_peers(twice))}
    print(*findings.values(), sep="\n")
    assert [findings[check].status for check in ("CUDA", "locked memory", "peer access")] == ["ok"] * 3
    assert float(findings["uplink"].detail.split()[0]) > 1
    assert findings["mapped memory"].detail.startswith("kernels read")
