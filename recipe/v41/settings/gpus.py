"""Finds the GPUs through NVML. Asking CUDA would initialise it, and workers forked after that could not use it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pynvml

from v41.errors import FaultError
from v41.settings.environment import visible_devices

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Gpus:
    uuids: tuple[str, ...]  # in the order of CUDA's device numbers
    evidence: str  # for messages: "4 GPUs are visible", or why none is
    installed: int = 0  # all cards, including those that CUDA_VISIBLE_DEVICES hides

    @property
    def count(self) -> int:
        return len(self.uuids)


def find_gpus() -> Gpus:
    """The GPUs that CUDA will offer this process."""
    try:
        uuids = _installed_uuids()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return Gpus((), "no NVIDIA driver is loaded")
        raise FaultError(f"the NVIDIA driver cannot list its GPUs: {error}. Mend it, or pass --device cpu.") from None
    if not uuids:
        return Gpus((), "the NVIDIA driver finds no GPU")
    selection = visible_devices()
    if selection is None:
        return Gpus(uuids, f"the NVIDIA driver finds {_in_words(len(uuids))}", len(uuids))
    selected = _selected(selection, uuids)
    evidence = f"CUDA_VISIBLE_DEVICES={selection!r} selects {len(selected)} of {_in_words(len(uuids))}"
    return Gpus(selected, evidence, len(uuids))


def free_bytes(uuids: Sequence[str]) -> list[int]:
    try:
        with nvml():
            return [pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free for uuid in uuids]
    except pynvml.NVMLError as error:
        raise FaultError(f"the NVIDIA driver cannot tell the free memory of {', '.join(uuids)}: {error}") from None


def card_names(uuids: Sequence[str]) -> list[str]:
    try:
        with nvml():
            return [pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByUUID(uuid)) for uuid in uuids]
    except pynvml.NVMLError as error:
        raise FaultError(f"the NVIDIA driver cannot tell the names of {', '.join(uuids)}: {error}") from None


@contextmanager
def nvml() -> Iterator[None]:
    """A context in which NVML is initialised. NVML counts its starts, so these can nest."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _installed_uuids() -> tuple[str, ...]:
    with nvml():
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return tuple(pynvml.nvmlDeviceGetUUID(handle) for handle in handles)


def _selected(selection: str, uuids: Sequence[str]) -> tuple[str, ...]:
    """Parses CUDA_VISIBLE_DEVICES as CUDA does: it ends at the first bad entry, and a repeat voids all of it."""
    entries = [entry.strip() for entry in selection.split(",")]
    if selection.startswith("MIG-"):
        return (entries[0],)  # A process gets one instance, however many are listed.
    selected: list[str] = []
    for entry in entries:
        index = _index_of(entry, uuids)
        if index is None:
            break
        if uuids[index] in selected:
            return ()
        selected.append(uuids[index])
    return tuple(selected)


def _index_of(entry: str, uuids: Sequence[str]) -> int | None:
    if entry.isdecimal():
        return int(entry) if int(entry) < len(uuids) else None
    matches = [index for index, uuid in enumerate(uuids) if entry.startswith("GPU-") and uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _in_words(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
