"""What the batcher asks of every rank in one step."""

from collections.abc import Mapping, Sequence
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
    # Unless a reply ends, the next step is another round of the same slots. Its pages come with this step, so the ranks
    # may launch it before they answer.
    ahead: bool = False


def fit_drafts(drafts: Mapping[int, Sequence[int]], lengths: Mapping[int, int], context: int) -> dict[int, list[int]]:
    """The drafts that a round takes, of sequences with so many tokens. The batcher and the ranks both work this out.

    The longest lose some, until the rows are a multiple of the sequences, as in the graphs.
    """
    fitted = {slot: list(own[: max(context - lengths[slot] - 1, 0)]) for slot, own in drafts.items()}
    for _ in range(sum(map(len, fitted.values())) % len(fitted)):
        max(fitted.values(), key=len).pop()
    return fitted
