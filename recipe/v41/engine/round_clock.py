"""Splits a reply's time into its rounds on the device, and the host's work between them."""

from enum import StrEnum
from time import perf_counter


class GapPart(StrEnum):
    """The timed parts of the gap between two rounds, by their counters' names. The rest is the engine's own work."""

    RANKS = "round_gap_ranks_seconds"
    SCHEDULING = "round_gap_scheduling_seconds"


class RoundClock:
    """Times rounds and the gaps between them. Only gaps within a reply count, so idle time never does."""

    def __init__(self) -> None:
        self._continuing = range(0)  # the positions at which a round would continue the last one
        self._edge = self._mark = 0.0  # when a round last started or stopped; when the last part ended
        self._parts: dict[GapPart, float] = {}  # seconds of each part of the current gap
        names = "rounds", "round_seconds", "round_gaps", "round_gap_seconds", *(part.value for part in GapPart)
        self._totals = dict.fromkeys(names, 0.0)

    def interrupt(self) -> None:
        self._continuing = range(0)

    def mark(self, ended: GapPart | None = None) -> None:
        """Adds a time mark. The time since the last mark is attributed to the part `ended`, if given."""
        before, self._mark = self._mark, perf_counter()
        if ended is not None:
            self._parts[ended] = self._mark - before

    def start(self, positions: range) -> None:
        gap = self._lap()
        if positions.start in self._continuing:
            self._totals["round_gaps"] += 1
            self._totals["round_gap_seconds"] += gap
            for part, seconds in self._parts.items():
                self._totals[part] += seconds
        self._parts.clear()
        self._continuing = range(positions.start + 1, positions.stop + 1)

    def stop(self) -> None:
        self._totals["rounds"] += 1
        self._totals["round_seconds"] += self._lap()

    def counters(self) -> dict[str, float]:
        return dict(self._totals)

    def _lap(self) -> float:
        before = self._edge
        self._edge = self._mark = perf_counter()
        return self._edge - before
