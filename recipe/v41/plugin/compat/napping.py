"""vLLM's processes spin while they wait for each other. A model on the CPU, or a small host, needs those cores."""

import time
from functools import partial

from vllm.distributed.device_communicators import shm_broadcast

_CPU_NAP_SECONDS = 0.002  # a step on a CPU takes a hundred milliseconds
_GPU_NAP_SECONDS = 1e-4


def nap_instead_of_spinning(on_gpus: bool) -> None:
    """Can go when vLLM has a setting for how long the readers of its queues spin."""
    vars(shm_broadcast)["sched_yield"] = partial(time.sleep, _GPU_NAP_SECONDS if on_gpus else _CPU_NAP_SECONDS)
