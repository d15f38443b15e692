"""vLLM's message queues and NCCL's buffers lie in /dev/shm, which a container keeps small by default."""

import shutil

from v41.errors import FaultError
from v41.settings.machine import MIB

_FOLDER = "/dev/shm"
_QUEUE_BYTES = 256 * MIB  # vLLM wants this much free for each queue, and makes the last only after the model has loaded
_NCCL_BYTES_PER_RANK = 32 * MIB  # roughly; NCCL has taken them by then


def shared_memory_bytes(ranks: int, device: str) -> int:
    if ranks == 1:
        return 0
    return _QUEUE_BYTES + (ranks * _NCCL_BYTES_PER_RANK if device == "cuda" else 0)


def check_shared_memory(ranks: int, device: str) -> None:
    needed = shared_memory_bytes(ranks, device)
    if needed and (free := shutil.disk_usage(_FOLDER).free) < needed:
        users = "vLLM's queues" + (f" and NCCL's {_NCCL_BYTES_PER_RANK // MIB} MiB a rank" if device == "cuda" else "")
        raise FaultError(
            f"{_FOLDER} has {free // MIB} MiB free, and {ranks} ranks need {needed // MIB} MiB for {users}. "
            "Start the container with --shm-size 1g or --ipc=host"
        )
