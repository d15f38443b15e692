"""What NVML and the kernel say of the driver and the cards. A value is None where they will not say.

Nothing here initialises CUDA.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from v41.ops.toolchain.targets import VOLTA
from v41.settings.gpus import nvml
from v41.settings.machine import GIB

BUSY_BYTES = 2 * GIB
"""A card with less free memory is left alone: a second context could take what a running server counts on."""

_NVIDIA_VENDOR = 0x10DE
_GV100_DEVICES = range(0x1D80, 0x1E00)
_SLOWDOWNS = {
    pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "the power supply's brake",
}
_MILLIWATTS = 1000


@dataclass(frozen=True)
class Link:
    """A card's PCIe link. An idle card may lower both its width and its generation."""

    width: int | None
    generation: int | None


@dataclass(frozen=True)
class Card:
    number: int  # as CUDA counts the visible cards
    uuid: str
    name: str | None
    bus_id: str | None
    capability: tuple[int, int] | None
    total_bytes: int | None
    free_bytes: int | None
    process_ids: tuple[int, ...] | None
    shareable: bool | None  # whether two processes may use it at once
    ecc_enabled: bool | None
    recent_ecc_errors: int | None  # uncorrected, since the driver was loaded
    lifetime_ecc_errors: int | None
    retired_pages: int | None  # unlike the counts of errors, a seller cannot clear these
    retirement_pending: bool | None
    power_limit_watts: float | None
    default_power_watts: float | None
    slowed_by: tuple[str, ...] | None
    link: Link
    nvlink_ends: tuple[str | None, ...] | None  # the bus id at the far end of each active link

    def __str__(self) -> str:
        return f"GPU {self.number}"

    @property
    def is_volta(self) -> bool:
        return self.capability == VOLTA

    @property
    def smi_option(self) -> str:
        """The option that selects this card for nvidia-smi, which also counts the cards that are hidden from CUDA."""
        return f"-i {self.bus_id or self.uuid}"


@dataclass(frozen=True)
class Driver:
    version: str | None
    cuda_version: tuple[int, int] | None  # the newest that it runs
    card_names: tuple[str | None, ...]  # of all its cards, visible or not
    bus_ids: tuple[str | None, ...]  # of the same cards
    volta_cards: int | None  # how many of those are Volta

    @property
    def branch(self) -> int | None:
        major = (self.version or "").partition(".")[0]
        return int(major) if major.isdecimal() else None


def read_driver() -> Driver:
    with nvml():
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
        capabilities = [_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle) for handle in handles]
        places = [_ask(pynvml.nvmlDeviceGetPciInfo, handle) for handle in handles]
        cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
        return Driver(
            version=_ask(pynvml.nvmlSystemGetDriverVersion),
            cuda_version=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
            card_names=tuple(_ask(pynvml.nvmlDeviceGetName, handle) for handle in handles),
            bus_ids=tuple(map(_bus_id, places)),
            volta_cards=None if None in capabilities else capabilities.count(VOLTA),
        )


def read_card(number: int, uuid: str) -> Card:
    with nvml():
        handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)

        def ask(query: Callable[..., Any], *arguments: object, then: Callable[[Any], Any] = lambda value: value) -> Any:
            answer = _ask(query, handle, *arguments)
            return None if answer is None else then(answer)

        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return Card(
            number=number,
            uuid=uuid,
            name=ask(pynvml.nvmlDeviceGetName),
            bus_id=_bus_id(ask(pynvml.nvmlDeviceGetPciInfo)),
            capability=ask(pynvml.nvmlDeviceGetCudaComputeCapability),
            total_bytes=ask(pynvml.nvmlDeviceGetMemoryInfo, then=lambda memory: memory.total),
            free_bytes=ask(pynvml.nvmlDeviceGetMemoryInfo, then=lambda memory: memory.free),
            process_ids=ask(pynvml.nvmlDeviceGetComputeRunningProcesses, then=_process_ids),
            shareable=ask(pynvml.nvmlDeviceGetComputeMode, then=lambda mode: mode == pynvml.NVML_COMPUTEMODE_DEFAULT),
            ecc_enabled=ask(pynvml.nvmlDeviceGetEccMode, then=lambda now_and_pending: bool(now_and_pending[0])),
            recent_ecc_errors=ask(pynvml.nvmlDeviceGetTotalEccErrors, uncorrected, pynvml.NVML_VOLATILE_ECC),
            lifetime_ecc_errors=ask(pynvml.nvmlDeviceGetTotalEccErrors, uncorrected, pynvml.NVML_AGGREGATE_ECC),
            retired_pages=_retired_pages(handle),
            retirement_pending=ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, then=bool),
            power_limit_watts=ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, then=_watts),
            default_power_watts=ask(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, then=_watts),
            slowed_by=ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, then=_slowdowns),
            link=_link(handle),
            nvlink_ends=_nvlink_ends(handle),
        )


def read_link(card: Card) -> Link:
    """The card's PCIe link at this moment."""
    with nvml():
        return _link(_ask(pynvml.nvmlDeviceGetHandleByUUID, card.uuid))


def volta_cards_on_bus(root: Path) -> int:
    """Counts Volta cards on the PCI bus. A driver that cannot drive them does not list them."""
    found = 0
    for device in (root / "sys/bus/pci/devices").glob("*"):
        with suppress(OSError, ValueError):
            vendor, model = (int((device / name).read_text(), base=16) for name in ("vendor", "device"))
            found += vendor == _NVIDIA_VENDOR and model in _GV100_DEVICES
    return found


def has_open_kernel_module(root: Path) -> bool:
    try:
        return "Open Kernel Module" in (root / "proc/driver/nvidia/version").read_text(errors="replace")
    except OSError:
        return False


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    if any(argument is None for argument in arguments):  # a handle that NVML would not give
        return None
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _link(handle: object) -> Link:
    # Some virtual machines answer 0.
    width = _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle) or None
    return Link(width, _ask(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle) or None)


def _nvlink_ends(handle: object) -> tuple[str | None, ...] | None:
    """The bus id at the far end of each active NVLink. For a link that the card lacks, NVML gives an error."""
    states = [_ask(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS)]
    if all(state is None for state in states):
        return None
    ends = [_ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link) for link, up in enumerate(states) if up]
    return tuple(map(_bus_id, ends))


def _retired_pages(handle: object) -> int | None:
    causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    pages = [_ask(pynvml.nvmlDeviceGetRetiredPages, handle, cause) for cause in causes]
    return None if None in pages else sum(map(len, pages))


def _bus_id(pci: Any) -> str | None:
    return None if pci is None else str(pci.busId).upper()


def _process_ids(processes: list[Any]) -> tuple[int, ...]:
    return tuple(process.pid for process in processes)


def _watts(milliwatts: int) -> float:
    return milliwatts / _MILLIWATTS


def _slowdowns(reasons: int) -> tuple[str, ...]:
    return tuple(cause for mask, cause in _SLOWDOWNS.items() if reasons & mask)
