"""The CPUs that this process may use, against what a server's spinning threads need."""

import os
from dataclasses import dataclass

from v41.settings.cgroup import cpu_quota

_SPINNING_THREADS = 2  # for each rank on a GPU: its main thread and its expert lane
_SERVER_THREADS = 2  # vLLM's engine core, which spins too, and the API server


@dataclass(frozen=True)
class Cpus:
    count: int  # in the affinity mask
    quota: float | None  # in CPUs, where a cgroup allows less time than the mask does

    def __str__(self) -> str:
        count = f"{self.count} CPU{'s' * (self.count != 1)}"
        return count if self.quota is None else f"{count} under a cgroup quota of {self.quota:.3g}"

    def shortage(self, ranks: int) -> str | None:
        """Why the waits of this many ranks on GPUs must not spin, if they must not."""
        if self.quota is not None and self.quota < quota_to_spin(ranks):
            return f"{self}, and spinning waits at TP {ranks} need a quota of {quota_to_spin(ranks)}"
        if self.count < cpus_to_spin(ranks):
            return f"{self}, and spinning waits at TP {ranks} need {cpus_to_spin(ranks)} CPUs"
        return None


def find_cpus() -> Cpus:
    count, quota = len(os.sched_getaffinity(0)), cpu_quota()
    return Cpus(count, quota if quota is not None and quota < count else None)


def cpus_to_spin(ranks: int) -> int:
    return _SPINNING_THREADS * ranks + _SERVER_THREADS


def quota_to_spin(ranks: int) -> int:
    """The CPU quota that spinning needs. It includes the Engram readers, as a spent quota stops every thread."""
    return cpus_to_spin(ranks) + ranks
