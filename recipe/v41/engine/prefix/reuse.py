"""Chooses where in a prompt computing starts, and says why."""

from dataclasses import dataclass

from v41.checkpoint.geometry import Geometry
from v41.engine.prefix.tree import Entry, Kind, Match
from v41.memory.kv.pages import pages_for
from v41.model.step import decoder_start, replay_start


@dataclass(frozen=True)
class Reuse:
    shared: int  # tokens in common with a cached conversation
    start: int
    rows: int
    blocks: list[Entry]  # the blocks that hold the reused rows
    snapshot: Entry | None

    @property
    def entries(self) -> list[Entry]:
        return [*self.blocks, self.snapshot] if self.snapshot else self.blocks

    def explain(self, *, from_disk: bool) -> str:
        place = "on disk" if from_disk else "in RAM"
        if not self.shared:
            return "no cached conversation begins like it"
        common = f"matches a conversation {place} up to token {self.shared:,}"
        if self.snapshot is None and not self.start:
            return f"{common}, too few to skip any without a snapshot"
        if self.snapshot is None:
            return f"{common}; no snapshot is near, so {self.rows - self.start:,} are replayed"
        if self.start < self.shared:
            return f"{common}, with a snapshot {self.shared - self.start:,} earlier"
        return f"{common}, with a snapshot there"


def best_reuse(geometry: Geometry, match: Match, logits_from: int) -> Reuse:
    """The latest start that the cache allows. `match` is for the prompt's tokens before `logits_from`."""
    rows = match.length - match.length % 2  # a row of the compressing layers stands for a pair of tokens
    start = replay_start(geometry, rows, logits_from)
    partial_limit = decoder_start(geometry, logits_from)
    usable = [
        snapshot
        for snapshot in match.snapshots
        if snapshot.end >= start and (snapshot.kind is Kind.SNAPSHOT or snapshot.end <= partial_limit)
    ]
    snapshot = max(usable, key=lambda each: (each.end, bool(each.pages)), default=None)
    if snapshot is not None:
        start, rows = snapshot.end, max(rows, snapshot.end)
    return Reuse(match.length, start, rows, match.blocks[: pages_for(rows)], snapshot)
