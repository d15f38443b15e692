from types import SimpleNamespace

import psutil
import pynvml
import pytest

from v41.errors import FaultError, InputError
from v41.settings.machine import GIB, find_host_bytes, find_machine, parse_cards, parse_host_ram


@pytest.fixture
def four_cards(driver, monkeypatch):
    driver(4)
    free = {f"GPU-a{card}-0000": size for card, size in enumerate([3000, 2800, 1200, 3100])} | {"MIG-1": 500}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(free=free[handle]))


@pytest.mark.parametrize(
    ("selection", "ranks", "share"),
    [
        (None, 4, 1200),
        (None, 2, 2800),
        (None, 8, 600),
        ("3,0", 1, 3100),
        ("3", 4, 775),
        ("0,1,3", 4, 1500),
        ("MIG-1,MIG-2", 2, 250),
    ],
)
def test_a_rank_gets_its_share_of_the_fullest_card_in_use(four_cards, monkeypatch, selection, ranks, share):
    if selection is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert find_machine("cuda", ranks).gpu_bytes == share


def test_a_card_that_does_not_answer_is_a_fault(four_cards, monkeypatch):
    def lost(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lost)
    with pytest.raises(FaultError, match="free memory of GPU-a0-0000: GPU is lost"):
        find_machine("cuda", 1)
    assert find_machine("cpu", 1).gpu_bytes is None


@pytest.mark.parametrize(("limit", "usable"), [(None, 62), (54, 54), (2**63, 62)])
def test_ram_is_the_lesser_of_the_machines_and_the_limit(monkeypatch, limit, usable):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=62))
    monkeypatch.setattr("v41.settings.machine.memory_limit", lambda: limit)
    assert find_host_bytes() == usable


@pytest.mark.parametrize(("available", "free"), [(40, 40), (60, 54)], ids=["other programs", "the cgroup"])
def test_free_ram_is_the_lesser_of_what_is_available_and_the_limit(monkeypatch, available, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=62, available=available))
    monkeypatch.setattr("v41.settings.machine.memory_limit", lambda: 54)
    machine = find_machine("cpu", 1)
    assert (machine.host_bytes, machine.free_bytes) == (54, free)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 54 * GIB) for text in ("54GiB", "54 gib", "54G", "54Gi", " 55296MiB ")),
        ("54 GB", 54_000_000_000),
        ("0.5TiB", 512 * GIB),
    ],
)
def test_spellings_of_ram(text, size):
    assert parse_host_ram(text) == size


@pytest.mark.parametrize("text", ["54", "", "0GiB", "-1GiB", "54 gigs", "1,5GB", "9" * 400 + "G"], ids=lambda t: t[:9])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError, match=r"--host-ram is .*such as 54GiB"):
        parse_host_ram(text)


@pytest.mark.parametrize(
    ("text", "count"), [("4x32GiB", 4), ("4 X 32 GB", 4), ("2×32G", 2), ("1x32768MiB", 1), ("32GiB", 1)]
)
def test_a_card_sold_as_32_offers_31_7(text, count):
    assert [size / GIB for size in parse_cards(text)] == pytest.approx([31.7] * count)


@pytest.mark.parametrize("text", ["4", "", "4x", "4x32", "0x32GiB", "x32GiB", "4x100MiB", "4xV100", "2x2x32GiB"])
def test_what_describes_no_cards_is_refused(text):
    with pytest.raises(InputError, match=r"--gpus is .*such as 4x32GiB"):
        parse_cards(text)
