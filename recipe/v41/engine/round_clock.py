"""Splits a reply's time into its rounds, and the gaps between them in which the device is idle."""

from enum import StrEnum
from time import perf_counter

_NANOSECONDS = 10**9


class GapPart(StrEnum):
    """The timed parts of the gap between two rounds, by their counters' names. The rest is the engine's own work."""

    RANKS = "round_gap_ranks_seconds"
    SCHEDULING = "round_gap_scheduling_seconds"


class RoundClock:
    """Times rounds and the gaps between them. Only gaps within a reply count, so a server without work has none.

    The gaps are taken from the device's clock, since the host may be elsewhere when a round ends.
    """

    def __init__(self) -> None:
        self._continuing = range(0)  # the positions at which a round would continue the last one
        self._continues = False
        self._launched = self._mark = self._away = 0.0
        self._ended = 0  # the last round, by the device's clock
        self._parts = dict.fromkeys(GapPart, 0.0)  # seconds of each part of the current gap
        names = "rounds", "round_seconds", "round_gaps", "round_gap_seconds", *(part.value for part in GapPart)
        self._totals = dict.fromkeys(names, 0.0)

    def interrupt(self) -> None:
        self._continuing = range(0)

    def mark(self, ended: GapPart | None = None) -> None:
        """Adds a time mark. The time since the last mark is attributed to the part `ended`, if given."""
        before, self._mark = self._mark, perf_counter()
        if ended is not None:
            self._parts[ended] += self._mark - before

    def start(self, positions: range) -> None:
        self._continues = positions.start in self._continuing
        self._continuing = range(positions.start + 1, positions.stop + 1)
        self._launched, self._away = perf_counter(), 0.0

    def come_back(self) -> None:
        """Says that the host, which left the round running to answer vLLM, only now begins to wait for it."""
        self._away = perf_counter() - self._launched

    def stop(self, began: int, ended: int) -> None:
        """Takes the times of the round's first and last kernels, in nanoseconds."""
        totals, self._mark = self._totals, perf_counter()
        late = max(self._away - (ended - began) / _NANOSECONDS, 0.0)
        totals["rounds"] += 1
        totals["round_seconds"] += self._mark - self._launched - late
        if self._continues:
            totals["round_gaps"] += 1
            totals["round_gap_seconds"] += max(began - self._ended, 0) / _NANOSECONDS  # that clock can be set back
            for part, seconds in self._parts.items():
                totals[part] += seconds
        self._ended, self._parts = ended, {GapPart.RANKS: 0.0, GapPart.SCHEDULING: late}

    def counters(self) -> dict[str, float]:
        return dict(self._totals)
