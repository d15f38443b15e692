"""Where passes spend the GPU's time, by kernel."""

import re
from collections import Counter, defaultdict
from time import perf_counter

from v41.checks.bench.rehearsal.conversation import Pass
from v41.checks.bench.rehearsal.rank import LoneRank
from v41.checks.bench.rehearsal.timeline import read_activity, record_timeline
from v41.checks.bench.speed.result import MS_PER_SECOND, US_PER_SECOND, KernelTime


class Breakdown:
    """Sums GPU time by kernel. Each pass gets its own timeline, as a long prompt's would overflow the profiler."""

    def __init__(self, rank: LoneRank) -> None:
        self.wall_seconds = 0.0
        self._rank = rank
        self._busy_seconds = 0.0
        self._launches: Counter[str] = Counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def run(self, work: Pass) -> None:
        def timed() -> None:
            began = perf_counter()
            work()
            self.wall_seconds += perf_counter() - began

        path = self._rank.folder / "pass.json"
        record_timeline(timed, self._rank.engine.device, path)
        activity = read_activity(path)
        self._busy_seconds += activity.busy_ms / MS_PER_SECOND
        for name, (start, stop) in activity.work:
            self._launches[name] += 1
            self._seconds[name] += (stop - start) / US_PER_SECOND

    @property
    def gpu_seconds(self) -> float | None:
        """The time during which any kernel ran, or None if the profiler saw none."""
        return self._busy_seconds or None

    def kernels(self, repeats: int = 1) -> list[KernelTime]:
        """Each kernel's launches and time for one of `repeats`, the costliest first."""
        merged: dict[str, KernelTime] = {}
        for symbol, seconds in self._seconds.items():
            name = short_name(symbol)
            kernel = merged.setdefault(name, KernelTime(name=name, launches=0, ms=0))
            kernel.launches += self._launches[symbol] / repeats
            kernel.ms += MS_PER_SECOND * seconds / repeats
        return sorted(merged.values(), key=lambda kernel: -kernel.ms)


def short_name(symbol: str) -> str:
    """A kernel's name without its return type, namespaces, template arguments and parameters."""
    bare = re.split(r"[<(]", symbol.removeprefix("void ").replace("(anonymous namespace)::", ""))[0].strip()
    return ("torch " if bare.startswith("at::") else "") + bare.rpartition("::")[2]
