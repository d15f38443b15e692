"""One rank's peaks of memory, each beside the items of the plan that it should add up to."""

import resource
from dataclasses import dataclass

import psutil
import torch

from v41.engine.plan.planner import CONTEXT_ITEM, Plan
from v41.errors import FaultError
from v41.settings.machine import GIB

_NOT_HELD = ("peer buffers", "margin")
_BESIDE_TORCH = (CONTEXT_ITEM, "page tables")
_PROCESSES, _SERVER = "rank processes", "vLLM and NCCL"
_SHARED = ("KV pool", "prefix cache", "drafts from the context")  # rank 0 holds all of these
_KIB = 1024


@dataclass(frozen=True)
class Peak:
    measured_bytes: int
    planned_bytes: dict[str, int]

    @property
    def excess(self) -> float:
        """How far the peak is over the plan, as a share of the plan."""
        return self.measured_bytes / sum(self.planned_bytes.values()) - 1


def left_out(plan: Plan) -> dict[str, int]:
    """The plan's items for a card that the rehearsal does not hold."""
    return {item: nbytes for item, nbytes in plan.gpu_bytes.items() if item in _NOT_HELD}


class HostWatch:
    """Tracks peak host memory. Make it just before the engine, when the libraries and the CUDA context exist."""

    def __init__(self, plan: Plan) -> None:
        self._before = psutil.Process().memory_info().rss
        self._sampled = self._before
        self._held = {item: nbytes // len(plan.ranks) for item, nbytes in plan.host_bytes.items() if item != _SERVER}
        self._held |= {item: plan.host_bytes[item] for item in _SHARED}
        self._process = self._held.pop(_PROCESSES)

    def sample(self) -> None:
        self._sampled = max(self._sampled, psutil.Process().memory_info().rss)

    def peaks(self) -> dict[str, Peak]:
        # Samples can miss a short peak, and some sandboxes keep no high-water mark.
        peak = max(self._sampled, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _KIB)
        return {
            "host": Peak(peak, self._held | {"process": self._process}),
            "host_growth": Peak(peak - self._before, self._held),
        }


class CardWatch:
    """Tracks peak GPU memory, and caps torch at `card_bytes`. Nothing else may be running on the card."""

    def __init__(self, plan: Plan, device: torch.device, card_bytes: int) -> None:
        self._device = device
        self._held = {item: nbytes for item, nbytes in plan.gpu_bytes.items() if item not in _NOT_HELD}
        self._beside_torch = 0
        free, total = torch.cuda.mem_get_info(device)
        if free < (needed := sum(self._held.values()) - self._held[CONTEXT_ITEM]):
            raise FaultError(f"the rehearsal needs {needed / GIB:.1f} GiB of the GPU, and {free / GIB:.1f} are free")
        torch.cuda.set_per_process_memory_fraction(min(1.0, card_bytes / total), device)

    def sample(self) -> None:
        """Samples the memory outside torch's allocator. The driver keeps no peak of it, but it changes slowly."""
        free, total = torch.cuda.mem_get_info(self._device)
        self._beside_torch = max(self._beside_torch, total - free - torch.cuda.memory_reserved(self._device))

    def peaks(self) -> dict[str, Peak]:
        tensors = {item: nbytes for item, nbytes in self._held.items() if item not in _BESIDE_TORCH}
        return {
            "gpu_driver": Peak(self._beside_torch + torch.cuda.max_memory_reserved(self._device), self._held),
            "gpu_torch": Peak(torch.cuda.max_memory_allocated(self._device), tensors),
        }
