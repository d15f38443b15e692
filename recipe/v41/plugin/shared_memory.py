"""vLLM's message queues between ranks lie in /dev/shm, which a container keeps small by default."""

import shutil

from v41.errors import FaultError
from v41.settings.machine import MIB

_FOLDER = "/dev/shm"
_QUEUE_BYTES = 256 * MIB  # vLLM wants this much free for each queue, and makes the last only after the model has loaded


def check_shared_memory(ranks: int) -> None:
    if ranks > 1 and (free := shutil.disk_usage(_FOLDER).free) < _QUEUE_BYTES:
        raise FaultError(
            f"{_FOLDER} has {free // MIB} MiB free, and {ranks} ranks need {_QUEUE_BYTES // MIB} MiB. "
            "Start the container with --shm-size 1g or --ipc=host"
        )
