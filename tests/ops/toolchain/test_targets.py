import pynvml
import pytest

from v41.errors import FaultError
from v41.ops.toolchain.targets import target_for, visible_targets

V100, T4, H100, P100 = ("V100", (7, 0)), ("T4", (7, 5)), ("H100", (9, 0)), ("P100", (6, 0))


def install_cards(monkeypatch, cards):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", cards.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda card: card[0])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda card: card[1])


def break_nvml(monkeypatch, code):
    def refuse():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)


def test_only_a_v100_takes_the_cubin():
    assert [target_for(capability) for _, capability in (V100, T4, H100)] == ["sm_70", "compute_70", "compute_70"]


@pytest.mark.parametrize(
    ("cards", "targets"),
    [([], set()), ([V100] * 4, {"sm_70"}), ([V100, H100], {"sm_70", "compute_70"}), ([P100, V100], {"sm_70"})],
)
def test_visible_targets(monkeypatch, cards, targets):
    install_cards(monkeypatch, cards)
    assert visible_targets() == targets


def test_an_old_card_is_refused_by_name(monkeypatch):
    install_cards(monkeypatch, [P100])
    with pytest.raises(FaultError, match=r"P100 has compute capability 6\.0"):
        visible_targets()


def test_no_driver_means_no_targets_but_a_broken_one_is_a_fault(monkeypatch):
    break_nvml(monkeypatch, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert visible_targets() == set()
    break_nvml(monkeypatch, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    with pytest.raises(FaultError, match="mismatch"):
        visible_targets()
