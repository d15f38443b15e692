"""Where the tokens of a case stand."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    count: int
    start: int
    slot: int

    def positions(self, changed: bool = False) -> range:
        """The run's positions. `changed` moves them by one, which swaps odd and even and stays within the context."""
        start = abs(self.start - 1) if changed else self.start
        return range(start, start + self.count)


@dataclass(frozen=True)
class Tokens:
    """The sequences of a pass. In a name, `6@100` is six tokens from position 100, and `6@100/2` those in slot 2."""

    runs: tuple[Run, ...]

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.runs + other.runs)

    def __len__(self) -> int:
        return sum(run.count for run in self.runs)

    def __str__(self) -> str:
        return ",".join(f"{run.count}@{run.start}" + (f"/{run.slot}" if run.slot else "") for run in self.runs)

    @property
    def slot_count(self) -> int:
        return max(run.slot for run in self.runs) + 1

    @property
    def max_seq_len(self) -> int:
        return max(run.positions(changed).stop for run in self.runs for changed in (False, True))


def at(start: int, count: int, slot: int = 0) -> Tokens:
    return Tokens((Run(count, start, slot),))


def ending(length: int, count: int, slot: int = 0) -> Tokens:
    """The last `count` tokens of a sequence of `length`."""
    return at(length - count, count, slot)
