"""What the quick checks say of a machine whose driver, torch or cards are at fault."""

import pynvml
import pytest
import torch

from tests.checks.doctor.fake_nvml import FUNCTIONS, GIB, bus_id
from v41.checks.doctor.findings import Status
from v41.checks.doctor.gpus import check_gpus


def faults(ranks=None, measure=False):
    found = [each for each in check_gpus(ranks, measure) if each.status in (Status.WARNING, Status.FAILED)]
    assert all(each.remedy for each in found)
    return found


def assert_only(check, status, *phrases):
    (finding,) = faults()
    assert (finding.check, finding.status) == (check, status)
    assert [phrase for phrase in phrases if phrase not in str(finding)] == []


def plug_in_v100(root, open_module=False, count=1):
    v100s = [(f"1{number}", "0x10de", "0x1db5") for number in range(count)]
    for slot, vendor, device in (*v100s, ("1b", "0x8086", "0x1db5"), ("1c", "0x10de", "0x2204")):
        (folder := root / f"sys/bus/pci/devices/0000:{slot}:00.0").mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "device").write_text(f"{device}\n")
    (root / "proc/driver/nvidia").mkdir(parents=True)
    kind = "Open Kernel Module for x86_64" if open_module else "x86_64 Kernel Module"
    (root / "proc/driver/nvidia/version").write_text(f"NVRM version: NVIDIA UNIX {kind}  580.65.06\n")


def test_the_reference_box_is_sound(box, root):
    plug_in_v100(root, count=4)
    findings = {finding.check: finding for finding in check_gpus(None, measure=False)}
    assert list(findings) == ["driver", "torch", "cards", "free VRAM", "ECC", "power", "NVLink", "PCIe link"]
    assert {finding.status for finding in findings.values()} == {Status.OK}
    assert findings["cards"].detail == "4 x Tesla V100-SXM2-32GB (32 GiB)"
    assert findings["driver"].detail == "580.65.06, for CUDA 13.0"


@pytest.mark.parametrize(
    ("changes", "check", "status", "phrases"),
    [
        ({"free": 20 * GIB, "processes": [41, 42]}, "free VRAM", "warning", ["20.0 of 32.0", "Stop process 41, 42"]),
        ({"compute_mode": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS}, "cards", "warning", ["-c DEFAULT"]),
        ({"volatile_errors": 2, "aggregate_errors": 5}, "ECC", "failed", ["2 uncorrected", "`sudo nvidia-smi -r`"]),
        ({"aggregate_errors": 5}, "ECC", "warning", ["5 uncorrected", "in its life"]),
        ({"retirement_pending": 1}, "ECC", "warning", ["bad page"]),
        ({"retired_pages": (45, 15)}, "ECC", "warning", ["retired 60 bad pages", "Replace"]),
        ({"ecc": 0}, "ECC", "warning", ["ECC off", f"-i {bus_id(2)} -e 1"]),
        ({"milliwatts": 150_000}, "power", "warning", ["150 of 300 W", "-pl 300"]),
        ({"slowdown": pynvml.nvmlClocksEventReasonHwThermalSlowdown}, "power", "warning", ["slowed by heat"]),
        ({"slowdown": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown}, "power", "warning", ["brake"]),
        ({"width": 4}, "PCIe link", "warning", ["x4 while idle", "reseat"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_faulty_card_is_named_with_its_remedy(box, changes, check, status, phrases):
    vars(box.cards[2]).update(changes)
    assert_only(check, status, "GPU 2", *phrases)
    assert faults(ranks=2) == []


@pytest.mark.parametrize(
    ("version", "cuda", "status", "phrase"),
    [
        ("590.44.01", 13010, "failed", "dropped Volta"),
        ("470.256.02", 11040, "failed", "too old for CUDA 12"),
        ("535.183.01", 12020, "warning", "for CUDA 12.2"),
    ],
)
def test_a_driver_of_the_wrong_branch(box, version, cuda, status, phrase):
    box.version, box.cuda = version, cuda
    assert_only("driver", status, version, phrase, "branch 580")


@pytest.mark.parametrize(
    ("version", "open_module", "phrase"), [("590.44.01", False, "dropped Volta"), ("580.65.06", True, "open kernel")]
)
def test_a_driver_that_lists_only_the_newer_card(box, root, version, open_module, phrase):
    box.version = version
    del box.cards[1:]
    box.cards[0].capability = (8, 6)
    assert faults() == []
    plug_in_v100(root, open_module)
    assert_only("driver", "failed", phrase)


def test_no_driver(box, root):
    box.start_status = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    assert_only("driver", "failed", "no NVIDIA driver", "--demo")
    plug_in_v100(root, open_module=True)
    assert_only("driver", "failed", "has 1 Volta card", "open kernel module is loaded")


def test_cards_that_the_driver_could_not_start(box, root):
    plug_in_v100(root, count=4)
    del box.cards[3]
    assert_only("cards", "warning", "4 Volta cards", "lists only 3", "Above 4G Decoding")
    box.cards.clear()
    assert_only("driver", "failed", "finds no GPU", "4 Volta", "Above 4G Decoding")


def test_a_driver_updated_without_a_reboot(box):
    box.start_status = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    assert_only("driver", "failed", "mismatch", "Reboot")


def test_hidden_cards(box, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert_only("cards", "failed", "selects 0 of 4", "Unset CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("flags", "capability", "lacks"),
    [
        ("sm_75 sm_80 sm_90 compute_120", (7, 0), "sm_70"),
        ("sm_70 sm_80", (9, 0), "sm_90"),
        ("sm_70 sm_80", (8, 6), None),
        ("sm_60 compute_60 sm_90a", (7, 0), None),
    ],
)
def test_a_torch_without_code_for_the_cards(box, monkeypatch, flags, capability, lacks):
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: flags)
    for card in box.cards:
        card.capability = capability
    if lacks:
        assert_only("torch", "failed", f"no code for {lacks}", flags, "pip install vllm")
    else:
        assert faults() == []


def test_a_display_card_beside_the_v100s(box, monkeypatch):
    vars(box.cards[3]).update(name="GeForce GT 1030", capability=(6, 1))
    assert "GPU 3 is older than Volta" in next(each.detail for each in faults() if each.check == "cards")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert_only("cards", "warning", "CUDA_DEVICE_ORDER=PCI_BUS_ID")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert faults() == []


def test_a_newer_display_card_that_would_take_a_rank(box, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as the command sets it
    vars(box.cards[0]).update(name="NVIDIA T400", capability=(7, 5), total=4 * GIB, free=4 * GIB)
    (finding,) = faults()
    others = "GPU-fake1,GPU-fake2,GPU-fake3"
    assert (finding.check, finding.status) == ("cards", "warning")
    assert finding.remedy.endswith(f"CUDA_VISIBLE_DEVICES={others}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", others)
    assert faults() == []


def test_nvlinks_that_are_down(box):
    def cut(*links):
        for card, link in links:
            box.cards[card].links[link] = None

    cut((0, 2), (3, 0))
    assert_only("NVLink", "warning", "5, 6, 6, 5; some are down")
    cut((0, 5), (3, 3))
    assert_only("NVLink", "warning", "no link joins the GPUs 0-3")
    cut(*((card, link) for card in range(4) for link in range(6)))
    assert_only("NVLink", "warning", "no link is active")


def test_two_cards_that_are_linked_only_to_others(box):
    for card, partner in zip(box.cards, (2, 3, 0, 1), strict=True):
        card.links = [bus_id(partner)] * 6
    (finding,) = faults(ranks=2)
    assert "no link joins the GPUs 0-1" in finding.detail


def test_cards_behind_a_switch_are_joined(box):
    for card in box.cards:
        card.links = ["00000000:C1:00.0"] * 6
    assert faults() == []


def test_a_busy_card_is_left_alone(box):
    box.cards[1].free = GIB // 4
    last = list(check_gpus(None, measure=True))[-1]
    assert (last.check, last.status) == ("transfers", "skipped") and "GPU 1 is in use" in last.detail


LISTING = {"nvmlInitWithFlags", "nvmlShutdown", "nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2"}
LISTING |= {"nvmlDeviceGetUUID"}


@pytest.mark.parametrize("function", sorted(set(FUNCTIONS) - LISTING))
def test_a_call_that_nvml_refuses_is_no_fault(box, function):
    box.unsupported = {function}
    assert faults() == []
    assert not any("Error" in finding.detail for finding in check_gpus(None, measure=False))


def test_a_sandbox_that_only_lists_the_cards_gives_unknowns(box):
    box.unsupported = set(FUNCTIONS) - LISTING
    unknown = [each for each in check_gpus(None, measure=False) if each.status == Status.UNKNOWN]
    assert [each.check for each in unknown] == ["driver", "free VRAM", "ECC", "power", "NVLink", "PCIe link"]
    assert all(each.detail.startswith("could not tell") for each in unknown)
