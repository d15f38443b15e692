"""Which build of the kernels a GPU runs."""

from enum import StrEnum

import pynvml

from v41.errors import FaultError

VOLTA = (7, 0)
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


class Target(StrEnum):
    SM_70 = "sm_70"  # machine code for a V100
    COMPUTE_70 = "compute_70"  # PTX, which the driver translates for any newer card


def target_for(capability: tuple[int, int], card: str = "this GPU") -> Target:
    if capability < VOLTA:
        major, minor = capability
        raise FaultError(f"{card} has compute capability {major}.{minor}; v41 needs 7.0 (Volta) or newer")
    return Target.SM_70 if capability == VOLTA else Target.COMPUTE_70


def visible_targets() -> set[Target]:
    """The targets of this machine's GPUs, none without a driver. It asks NVML, so the caller may still fork.

    NVML also lists cards hidden from CUDA, such as an old one that drives a display. So a card that is too old is
    refused here only if there is no other, and otherwise by the rank that is given it.
    """
    cards = _cards()
    usable = [(capability, name) for capability, name in cards if capability >= VOLTA]
    return {target_for(capability, name) for capability, name in usable or cards}


def _cards() -> list[tuple[tuple[int, int], str]]:
    try:
        pynvml.nvmlInit()
        try:
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            return [(pynvml.nvmlDeviceGetCudaComputeCapability(h), pynvml.nvmlDeviceGetName(h)) for h in handles]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return []
        raise FaultError(f"NVML cannot list the GPUs: {error}") from error
