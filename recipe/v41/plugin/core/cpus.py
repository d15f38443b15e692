"""A rank's share of the CPUs."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from vllm.utils.torch_utils import startup_omp_num_threads

logger = logging.getLogger(__name__)

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_BUSY_THREADS = 3  # for each rank: its main thread and its lane, which spin, and its Engram reader


def renew_thread_pool() -> None:
    """Recreates torch's thread pool. Call it in each process that vLLM forks, before any work on CPU tensors.

    After a fork, torch replaces its thread pool at the pool's next use, without a lock. Every new thread uses the pool
    in its first op, so OpenMP's threads would race to replace it, and the losers raise "Invalid thread pool!".
    """
    torch.set_num_threads(torch.get_num_threads())


def share_cpus(device: torch.device, world_size: int) -> None:
    """Divide the threads among the ranks, and keep a GPU's rank, and so its host memory, on that GPU's socket."""
    if "OMP_NUM_THREADS" not in os.environ:  # the user's, or vLLM's where it starts several ranks
        torch.set_num_threads(startup_omp_num_threads(world_size))
    if device.type != "cuda":
        return
    card: Any = torch.cuda.get_device_properties(device)  # torch's type stubs lack the PCI fields
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    allowed = os.sched_getaffinity(0)
    near = cpus_near(_PCI_DEVICES / address, allowed)
    # All cards may be on one socket, and a lane that waits for a CPU stalls every card, so it must have room for all.
    if len(near) >= _BUSY_THREADS * world_size and near != allowed:
        os.sched_setaffinity(0, near)
        logger.info("The rank on %s runs on the %d CPUs next to it.", device, len(near))


def cpus_near(pci_device: Path, allowed: set[int]) -> set[int]:
    """The `allowed` CPUs that are local to a PCI device. None if the kernel does not say, as in some containers."""
    try:
        mask = int((pci_device / "local_cpus").read_text().replace(",", ""), 16)
    except OSError:
        return set()
    return {cpu for cpu in allowed if mask >> cpu & 1}
