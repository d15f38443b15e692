"""What a refused plan tells its user to change. Each piece of advice has been planned with, and fits."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel, ConfigDict

from v41.settings.machine import GIB, Machine

_TENTHS = 10


class Advice(BaseModel):
    """One way to fit: flags to pass, or memory to add."""

    model_config = ConfigDict(frozen=True)

    text: str
    flags: dict[str, str] = {}
    more_gpu_bytes: int = 0  # for each rank
    more_host_bytes: int = 0

    @classmethod
    def of(cls, flags: dict[str, str]) -> "Advice":
        return cls(text=" ".join(f"{flag} {value}" for flag, value in flags.items()), flags=flags)

    def applied_to(self, machine: Machine) -> Machine:
        return replace(
            machine,
            gpu_bytes=None if machine.gpu_bytes is None else machine.gpu_bytes + self.more_gpu_bytes,
            host_bytes=machine.host_bytes + self.more_host_bytes,
        )


def more_memory(gpu_bytes: int, host_bytes: int) -> Advice:
    """Both amounts are rounded up to a tenth of a GiB, so that the figures as printed are enough."""
    gpu, host = (-(-nbytes * _TENTHS // GIB) / _TENTHS for nbytes in (gpu_bytes, host_bytes))
    parts = [f"{gib:.1f} GiB more {what}" for gib, what in ((gpu, "GPU memory for each rank"), (host, "RAM")) if gib]
    return Advice(text=" and ".join(parts), more_gpu_bytes=math.ceil(gpu * GIB), more_host_bytes=math.ceil(host * GIB))


def in_words(advice: Sequence[Advice]) -> str:
    """A sentence that follows another, or nothing."""
    return f" It would fit with {'; or with '.join(each.text for each in advice)}." if advice else ""
