"""What several ranks need of /dev/shm, which a container keeps small by default."""

import shutil

from v41.comm.nccl import all_to_all_shared_bytes
from v41.settings.machine import MIB

SHM = "/dev/shm"
QUEUE_BYTES = 256 * MIB  # vLLM wants this much free for each queue, and makes the last only after the model has loaded
RING_BYTES_PER_RANK = 32 * MIB  # roughly; NCCL has taken them by then


def free_shared_bytes() -> int:
    return shutil.disk_usage(SHM).free


def least_shared_bytes(ranks: int, device: str) -> int:
    """What a server needs to start: vLLM's message queues, and the buffers of NCCL's rings."""
    if ranks == 1:
        return 0
    return QUEUE_BYTES + (ranks * RING_BYTES_PER_RANK if device == "cuda" else 0)


def ample_shared_bytes(ranks: int) -> int:
    """What lets a server on GPUs use NCCL's all-to-all too."""
    return least_shared_bytes(ranks, "cuda") + all_to_all_shared_bytes(ranks)
