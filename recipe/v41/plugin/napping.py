"""vLLM's processes spin while they wait for each other. A model that runs on the CPU needs those cores itself."""

import time
from functools import partial

from vllm.distributed.device_communicators import shm_broadcast

_NAP_SECONDS = 0.002  # a step on a CPU takes a hundred milliseconds


def nap_instead_of_spinning() -> None:
    """Can go when vLLM has a setting for how long the readers of its queues spin."""
    vars(shm_broadcast)["sched_yield"] = partial(time.sleep, _NAP_SECONDS)
