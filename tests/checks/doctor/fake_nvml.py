"""Stands in for libnvidia-ml, so that pynvml's real wrappers marshal every call. By default, the reference box."""

import ctypes
from dataclasses import dataclass, field

import pynvml
from pynvml import NVML_ERROR_INSUFFICIENT_SIZE, NVML_ERROR_INVALID_ARGUMENT, NVML_ERROR_NOT_SUPPORTED, NVML_SUCCESS

GIB = 1 << 30


def bus_id(number):
    return f"00000000:{0x1A + number:02X}:00.0"


@dataclass
class FakeCard:
    uuid: str
    bus_id: str
    links: list  # the bus id at the end of each, or None if it is down
    name: str = "Tesla V100-SXM2-32GB"
    capability: tuple = (7, 0)
    total: int = 32 * GIB
    free: int = int(31.7 * GIB)
    processes: list = field(default_factory=list)
    compute_mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    ecc: int = 1
    volatile_errors: int = 0
    aggregate_errors: int = 0
    retirement_pending: int = 0
    retired_pages: tuple = (2, 0)  # by cause
    milliwatts: int = 300_000
    slowdown: int = pynvml.nvmlClocksEventReasonGpuIdle
    width: int = 8
    generation: int = 3


class FakeNvml:
    def __init__(self, count=4):
        self.version, self.cuda = "580.65.06", 13000
        self.start_status = NVML_SUCCESS
        self.unsupported = set()  # names of functions
        self.cards = [
            FakeCard(f"GPU-fake{n}", bus_id(n), [bus_id(other) for other in range(count) if other != n] * 2)
            for n in range(count)
        ]

    def __getattr__(self, function):
        answer = getattr(FakeNvml, f"_{function}")

        def call(*arguments):
            if function in self.unsupported:
                return NVML_ERROR_NOT_SUPPORTED
            return answer(self, *map(self._unwrapped, arguments)) or NVML_SUCCESS

        return call

    def _unwrapped(self, argument):
        if isinstance(argument, pynvml.c_nvmlDevice_t):
            return self.cards[ctypes.cast(argument, ctypes.c_void_p).value - 1]
        return getattr(argument, "_obj", argument)

    def _nvmlInitWithFlags(self, flags):
        return self.start_status

    def _nvmlShutdown(self):
        pass

    def _nvmlSystemGetDriverVersion(self, text, size):
        text.value = self.version.encode()

    def _nvmlSystemGetCudaDriverVersion(self, out):
        out.value = self.cuda

    def _nvmlDeviceGetCount_v2(self, out):
        out.value = len(self.cards)

    def _nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.c_void_p.from_buffer(handle).value = index.value + 1

    def _nvmlDeviceGetHandleByUUID(self, uuid, handle):
        ctypes.c_void_p.from_buffer(handle).value = [card.uuid for card in self.cards].index(uuid.value.decode()) + 1

    def _nvmlDeviceGetUUID(self, card, text, size):
        text.value = card.uuid.encode()

    def _nvmlDeviceGetName(self, card, text, size):
        text.value = card.name.encode()

    def _nvmlDeviceGetPciInfo_v3(self, card, pci):
        pci.busId = card.bus_id

    def _nvmlDeviceGetCudaComputeCapability(self, card, major, minor):
        major.value, minor.value = card.capability

    def _nvmlDeviceGetMemoryInfo(self, card, memory):
        memory.total, memory.free = card.total, card.free

    def _nvmlDeviceGetComputeRunningProcesses_v3(self, card, count, processes):
        count.value = len(card.processes)
        if processes is None:
            return NVML_ERROR_INSUFFICIENT_SIZE if card.processes else NVML_SUCCESS
        for process, pid in zip(processes, card.processes, strict=False):
            process.pid = pid

    def _nvmlDeviceGetComputeMode(self, card, out):
        out.value = card.compute_mode

    def _nvmlDeviceGetEccMode(self, card, current, pending):
        current.value, pending.value = card.ecc, 1

    def _nvmlDeviceGetTotalEccErrors(self, card, kind, counter, out):
        if not card.ecc:
            return NVML_ERROR_NOT_SUPPORTED
        uncorrected = card.volatile_errors if counter.value == pynvml.NVML_VOLATILE_ECC else card.aggregate_errors
        out.value = uncorrected if kind.value == pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED else 17

    def _nvmlDeviceGetRetiredPagesPendingStatus(self, card, out):
        out.value = card.retirement_pending

    def _nvmlDeviceGetRetiredPages(self, card, cause, count, pages):
        count.value = card.retired_pages[cause.value]
        if pages is None and count.value:
            return NVML_ERROR_INSUFFICIENT_SIZE

    def _nvmlDeviceGetEnforcedPowerLimit(self, card, out):
        out.value = card.milliwatts

    def _nvmlDeviceGetPowerManagementDefaultLimit(self, card, out):
        out.value = 300_000

    def _nvmlDeviceGetCurrentClocksEventReasons(self, card, out):
        out.value = card.slowdown

    def _nvmlDeviceGetCurrPcieLinkWidth(self, card, out):
        out.value = card.width

    def _nvmlDeviceGetCurrPcieLinkGeneration(self, card, out):
        out.value = card.generation

    def _nvmlDeviceGetNvLinkState(self, card, link, out):
        if link >= len(card.links):
            return NVML_ERROR_INVALID_ARGUMENT
        out.value = card.links[link] is not None

    def _nvmlDeviceGetNvLinkRemotePciInfo_v2(self, card, link, pci):
        pci.busId = card.links[link]


FUNCTIONS = [name.removeprefix("_") for name in vars(FakeNvml) if name.startswith("_nvml")]
