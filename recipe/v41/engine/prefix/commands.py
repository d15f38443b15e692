"""What the cache asks of every rank ahead of a step."""

from dataclasses import dataclass

from v41.memory.kv.pages import Resume

SCRATCH_PAGE = 0
"""Never cached. For a pass outside any request, which would otherwise write into a conversation."""


@dataclass(frozen=True)
class Save:
    length: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class CacheCommands:
    saves: tuple[Save, ...] = ()  # of the state that the last step left
    pages: tuple[int, ...] | None = None  # the sequence's, if they have changed
    resume: Resume | None = None


SCRATCH_COMMANDS = CacheCommands(pages=(SCRATCH_PAGE,), resume=Resume())
