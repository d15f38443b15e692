import pynvml
import pytest

from v41.errors import FaultError, InputError
from v41.settings.choices import gather
from v41.settings.fit import fit_to_machine, fit_to_model
from v41.settings.gpus import find_gpus

CONTEXT = 100_000


def check_tp(ranks):
    if ranks not in (1, 2, 4):
        raise InputError(f"cannot be split over {ranks} ranks")


def fitted(**flags):
    choices = fit_to_model(fit_to_machine(gather(flags)), CONTEXT, check_tp)
    return {name: choice.value for name, choice in choices.items()}


@pytest.mark.parametrize(
    ("selection", "count"),
    [
        ("", 0),
        ("-1", 0),
        ("2", 1),
        ("3, 0", 2),
        ("0,1,7,2", 2),
        ("0,1,0", 0),
        ("GPU-a1,GPU-a3-0000", 2),
        ("GPU-a", 0),
        ("MIG-1,MIG-2", 1),
    ],
)
def test_cuda_visible_devices(driver, monkeypatch, selection, count):
    driver(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert find_gpus().count == count


@pytest.mark.parametrize(
    ("gpus", "device", "tp"), [(0, "cpu", 1), (1, "cuda", 1), (3, "cuda", 2), (4, "cuda", 4), (8, "cuda", 4)]
)
def test_defaults_use_as_many_gpus_as_the_model_allows(driver, gpus, device, tp):
    driver(gpus)
    values = fitted()
    assert (values["device"], values["tp"]) == (device, tp)


def test_auto_says_what_it_chose_and_why(driver, caplog):
    driver(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    with caplog.at_level("INFO", logger="v41"):
        fitted()
    assert caplog.messages == ["chose --device cpu: no NVIDIA driver is loaded"]


def test_cuda_without_a_gpu_is_refused(driver, monkeypatch):
    driver(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="--device is cuda, but CUDA_VISIBLE_DEVICES='' selects 0 of 4 GPUs"):
        fitted(device="cuda")


def test_a_broken_driver_is_not_taken_for_a_machine_without_gpus(driver):
    driver(error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    with pytest.raises(FaultError, match="version mismatch"):
        fitted()
    assert fitted(device="cpu")["tp"] == 1


def test_more_ranks_than_gpus_get_a_warning(driver, caplog):
    driver(1)
    assert fitted(device="cuda", tp="4")["tp"] == 4
    assert "4 ranks will share cards" in caplog.text


def test_a_chosen_tp_is_never_changed(driver):
    driver(4)
    with pytest.raises(InputError, match="3 ranks"):
        fitted(tp="3")


def test_a_phase_is_cut_to_the_model_but_a_chosen_length_is_refused():
    assert fitted(device="cpu", phase="3")["max_model_len"] == CONTEXT
    assert fitted(device="cpu", phase="2")["max_model_len"] == 16_384
    assert fitted(device="cpu", phase="2", max_model_len=CONTEXT)["max_model_len"] == CONTEXT
    with pytest.raises(InputError, match="--max-model-len is 100,001; this model's context allows 1 to 100,000"):
        fitted(device="cpu", max_model_len=CONTEXT + 1)
