from types import SimpleNamespace

import pynvml
import pytest

from tests.checks.doctor.fake_nvml import FakeNvml
from tests.cli.conftest import v41  # noqa: F401
from v41.checks.doctor.cards import read_card


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A folder that stands in for the root of the machine's /sys and /proc."""
    monkeypatch.setattr("v41.checks.doctor.gpus.ROOT", tmp_path / "root")
    return tmp_path / "root"


@pytest.fixture
def cpus(monkeypatch):
    """The host's CPUs and its cgroup's quota, for a test to cut."""
    host = SimpleNamespace(count=16, quota=None)
    monkeypatch.setattr("v41.settings.cpus.os", SimpleNamespace(sched_getaffinity=lambda _: range(host.count)))
    monkeypatch.setattr("v41.settings.cpus.cpu_quota", lambda: host.quota)
    return host


@pytest.fixture
def box(v41, root, cpus, monkeypatch):  # noqa: F811
    """Four sound V100s, for a test to damage."""
    library = FakeNvml()
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return library


@pytest.fixture
def cards(box):
    return [read_card(number, card.uuid) for number, card in enumerate(box.cards)]
