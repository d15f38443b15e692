"""What the cache asks of every rank ahead of a step."""

from dataclasses import dataclass

from v41.memory.kv.pages import Resume

SCRATCH_PAGE = 0
"""A page that is never cached. A pass outside any request writes here, and so into no conversation."""


@dataclass(frozen=True)
class Save:
    length: int
    pages: tuple[int, ...]


@dataclass(frozen=True)
class CacheCommands:
    saves: tuple[Save, ...] = ()  # snapshots of the state that the last step left
    pages: tuple[int, ...] | None = None  # the sequence's block table, if it has changed
    resume: Resume | None = None


SCRATCH_COMMANDS = CacheCommands(pages=(SCRATCH_PAGE,), resume=Resume())
