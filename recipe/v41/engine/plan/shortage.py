"""Turns an allocation that the host has refused into a message that names the settings which size it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from v41.engine.plan.planner import Plan
from v41.errors import FaultError
from v41.memory.host_buffer import HostMemoryError
from v41.settings.machine import GIB

_SETTING_OF_ITEM = {
    "prefix cache": "--cache-ram",
    "Engram table": "--engram-ram",
    "KV pool": "--max-model-len",
    "KV": "--max-model-len",
    "offloaded experts": "--offload",
    "drafter": "--draft",
    "vision": "--mmproj",
    "workspace": "--chunk",
}


@contextmanager
def naming_settings(plan: Plan) -> Iterator[None]:
    """Lists all that can be made smaller, largest first, since the allocation that fails may be a small one."""
    try:
        yield
    except Exception as error:
        if not _is_shortage(error):
            raise
        items = sorted(plan.host_bytes.keys() & _SETTING_OF_ITEM.keys(), key=lambda item: -plan.host_bytes[item])
        sizes = ", ".join(
            f"{_SETTING_OF_ITEM[item]} ({item}, {plan.host_bytes[item] / GIB:.2f} GiB)"
            for item in items
            if plan.host_bytes[item]
        )
        cause = (str(error) or "an allocation failed").partition("\n")[0].rstrip(".")
        raise FaultError(
            f"Too little host memory: {cause}. These settings size what the server takes: {sizes}"
        ) from None


def _is_shortage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # torch has no class of its own for this on a CPU.
    return isinstance(error, HostMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
