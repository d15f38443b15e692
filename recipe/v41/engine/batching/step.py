"""What the batcher asks of every rank in one step."""

from dataclasses import dataclass, field

from v41.engine.prefix.commands import CacheCommands


@dataclass(frozen=True)
class Chunk:
    """Positions `start` to `stop` of a slot's prompt."""

    slot: int
    start: int
    stop: int
    end: int  # where this part of the prompt ends: at a fork, or before the last token, which runs as a round

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class ScheduledStep:
    """The ranks follow the fields in order. A step has a chunk, a round, or requests that have ended."""

    admitted: dict[int, str] = field(default_factory=dict)  # request ids, by slot
    commands: dict[int, CacheCommands] = field(default_factory=dict)  # by slot
    ended: tuple[int, ...] = ()  # slots
    chunk: Chunk | None = None  # to begin, or to go on with
    round: dict[int, list[int]] = field(default_factory=dict)  # the drafts of each slot in it
