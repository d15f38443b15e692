"""Finds the GPUs through NVML. Asking CUDA would initialise it, and workers forked after that could not use it."""

from dataclasses import dataclass

import pynvml

from v41.errors import FaultError
from v41.settings.environment import visible_devices

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Gpus:
    count: int
    evidence: str  # for messages: "4 GPUs are visible", or why none is


def find_gpus() -> Gpus:
    """The GPUs that CUDA will offer this process."""
    try:
        uuids = _installed_uuids()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return Gpus(0, "no NVIDIA driver is loaded")
        raise FaultError(f"the NVIDIA driver cannot list its GPUs: {error}. Mend it, or pass --device cpu.") from None
    if not uuids:
        return Gpus(0, "the NVIDIA driver finds no GPU")
    selection = visible_devices()
    if selection is None:
        return Gpus(len(uuids), f"the NVIDIA driver finds {_in_words(len(uuids))}")
    count = _count_selected(selection, uuids)
    return Gpus(count, f"CUDA_VISIBLE_DEVICES={selection!r} selects {count} of {_in_words(len(uuids))}")


def _installed_uuids() -> list[str]:
    pynvml.nvmlInit()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    finally:
        pynvml.nvmlShutdown()


def _count_selected(selection: str, uuids: list[str]) -> int:
    """CUDA's rules: the list ends at its first entry that names no one GPU, and a repeat voids all of it."""
    if selection.startswith("MIG-"):
        return 1  # A process gets one instance, however many are listed.
    selected: set[int] = set()
    for entry in selection.split(","):
        index = _index_of(entry.strip(), uuids)
        if index is None:
            break
        if index in selected:
            return 0
        selected.add(index)
    return len(selected)


def _index_of(entry: str, uuids: list[str]) -> int | None:
    if entry.isdecimal():
        return int(entry) if int(entry) < len(uuids) else None
    matches = [index for index, uuid in enumerate(uuids) if entry.startswith("GPU-") and uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _in_words(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
