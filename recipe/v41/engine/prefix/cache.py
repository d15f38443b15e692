"""Takes one request at a time through the cache. It runs beside the scheduler; the ranks only follow its commands.

A request is `begin`, then `before_step` and `after_step` round each step, then `end` and a last `after_step`.
"""

import heapq
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from v41.checkpoint.geometry import Geometry
from v41.engine.prefix.commands import SCRATCH_PAGE, CacheCommands, Save
from v41.engine.prefix.disk import Disk, DiskOptions
from v41.engine.prefix.index import Index
from v41.engine.prefix.reuse import Reuse, best_reuse
from v41.engine.prefix.tree import TOKEN_BYTES, Entry, Kind, pack, root_name
from v41.engine.prefix.usage import Conversation, Usage
from v41.memory.kv.pages import PAGE_TOKENS, PoolPlan, Resume, pages_for
from v41.model.step import decoder_start

logger = logging.getLogger(__name__)

_LISTED_CONVERSATIONS = 20


@dataclass(frozen=True)
class Prompt:
    root: bytes
    tokens: bytes  # all but the last, which is always computed

    @staticmethod
    def of(tokens: Sequence[int], salt: str | None) -> "Prompt":
        return Prompt(root_name(salt), pack(tokens[:-1]))

    @property
    def logits_from(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


@dataclass(frozen=True)
class Lookup:
    cached_tokens: int
    reason: str
    from_disk: bool = False  # whether any of what it reuses had to be read from the disk


@dataclass
class _Sequence:
    prompt: Prompt
    resume: Resume  # its snapshot's pages are held until the first step is over
    pages: list[int]  # the request holds a reference to each
    computed: int  # where the last step ended, with its drafts
    last_snapshot: int
    steps: int = 0
    ended: bool = False
    partial: Entry | None = None  # its latest snapshot between chunks
    # Snapshots that the current step saves, each with its tokens. Their pages are held.
    saving: list[tuple[Kind, bytes, Save]] = field(default_factory=list)

    @property
    def saves(self) -> tuple[Save, ...]:
        return tuple(save for _, _, save in self.saving)


class PrefixCache:
    def __init__(self, geometry: Geometry, plan: PoolPlan, pool: np.ndarray, disk: DiskOptions | None) -> None:
        """`pool` is uint8 [pages, page bytes]."""
        self._geometry, self._plan, self._pool = geometry, plan, pool
        self._index = Index(range(SCRATCH_PAGE + 1, plan.pages))
        # A request holds its rows, the snapshot that it resumes from, and for a moment the page that it copies.
        if self._index.capacity < plan.sequence_pages + plan.snapshot_pages + 1:
            raise ValueError(f"{plan} has too few pages for a prefix cache")
        # A replay costs about as much as prefilling this many tokens, so closer snapshots would gain nothing.
        self._snapshot_interval = (geometry.window - 1) * geometry.layers // 2
        self._sequence: _Sequence | None = None
        self._disk = None if disk is None else self._open_disk(disk)

    def begin(self, prompt: Prompt, *, reuse: bool = True) -> Lookup:
        assert self._sequence is None
        chosen, from_disk = self._bring_to_ram(prompt if reuse else Prompt(prompt.root, b""))
        snapshot = chosen.snapshot.pages if chosen.snapshot else ()
        pages = [block.pages[0] for block in chosen.blocks]
        self._index.hold([*pages, *snapshot])
        resume = Resume(chosen.start, chosen.rows, snapshot)
        self._sequence = _Sequence(prompt, resume, pages, chosen.start, chosen.start)
        if chosen.rows % PAGE_TOKENS:  # copy on write: other conversations may have rows in this page
            shared, (pages[-1],) = pages[-1], self._take(1, {*pages, *snapshot})
            self._pool[pages[-1]] = self._pool[shared]
            self._index.release([shared])
        reason = chosen.explain(from_disk=from_disk) if reuse else "prompt log-probabilities need every token"
        return Lookup(chosen.start, reason, from_disk)

    def before_step(self, stop: int, following: Prompt | None = None) -> CacheCommands:
        """The commands for a step that computes up to position `stop`. `following` is the next queued request."""
        sequence = self._running
        missing = max(pages_for(stop) - len(sequence.pages), 0)
        if missing:
            self._pages_to_reuse(following)
            sequence.pages += self._take(missing, self._held_pages())
        if sequence.computed > sequence.prompt.logits_from:
            self._order_save(Kind.SNAPSHOT, sequence.prompt.tokens, following)
        elif sequence.computed >= sequence.last_snapshot + self._snapshot_interval:
            self._order_partial_save(following)
        sequence.computed = stop
        first = not sequence.steps
        pages = tuple(sequence.pages) if missing or first else None
        return CacheCommands(sequence.saves, pages, sequence.resume if first else None)

    def end(self, tokens: Sequence[int], following: Prompt | None = None, *, sound: bool = True) -> CacheCommands:
        """Ends the request, and returns commands that need a step of their own.

        `tokens` are the prompt and the kept part of the reply. Without `sound`, the model has produced NaN, and the
        cached entries that may have caused it are dropped.
        """
        sequence = self._running
        sequence.ended = True
        if not sound:
            self._index.drop_unproven(self._index.tree.match(sequence.prompt.root, sequence.prompt.tokens))
            return CacheCommands()
        if not sequence.steps:
            return CacheCommands()
        kept = pack(tokens[: min(sequence.computed, len(tokens) - 1)])
        self._keep(kept)
        if sequence.computed > sequence.prompt.logits_from:
            self._order_save(Kind.SNAPSHOT, sequence.prompt.tokens, following)  # if the first step was also the last
            self._order_save(Kind.SNAPSHOT, kept, following)
        else:
            self._order_partial_save(following)
        return CacheCommands(sequence.saves)

    def after_step(self) -> None:
        sequence = self._running
        if not sequence.steps:
            self._index.release(sequence.resume.snapshot)
        sequence.steps += 1
        for kind, tokens, save in sequence.saving:
            self._keep(tokens, (kind, save.pages))
            self._index.release(save.pages)
        sequence.saving.clear()
        if sequence.ended:
            self._index.release(sequence.pages)
            self._sequence = None

    def usage(self) -> Usage:
        tips = self._index.tree.tips
        latest = heapq.nlargest(_LISTED_CONVERSATIONS, tips, key=lambda tip: tip.used)
        return Usage(
            ram_bytes=(self._index.capacity - self._index.free_pages) * self._plan.page_bytes,
            ram_limit_bytes=self._index.capacity * self._plan.page_bytes,
            disk_bytes=self._disk.used_bytes if self._disk else 0,
            disk_limit_bytes=self._disk.limit_bytes if self._disk else 0,
            conversation_count=len(tips),
            conversations=[
                Conversation(tokens=tip.end, in_ram=bool(tip.pages), on_disk=tip.on_disk, last_used=tip.used)
                for tip in latest
            ],
        )

    def refresh(self) -> None:
        """Brings `usage` in line with the disk, where writes may have ended or files been deleted."""
        self._catch_up(thorough=True)

    def close(self) -> None:
        """Waits for pending writes to the disk."""
        if self._disk is not None:
            self._disk.close()

    @property
    def _running(self) -> _Sequence:
        assert self._sequence is not None
        return self._sequence

    def _open_disk(self, options: DiskOptions) -> Disk | None:
        try:
            return Disk(options, self._index, self._pool, self._plan.snapshot_pages)
        except OSError as error:
            logger.warning("Snapshots stay in RAM only, as %s cannot be used: %s.", options.folder, error.strerror)
            return None

    def _bring_to_ram(self, prompt: Prompt) -> tuple[Reuse, bool]:
        """Chooses what to reuse and loads it into RAM. Also returns whether the disk was read.

        A damaged file drops out of the index, and the choice is made again.
        """
        self._catch_up(thorough=False)
        loaded: set[Entry] = set()
        while True:
            match = self._index.tree.match(prompt.root, prompt.tokens)
            chosen = best_reuse(self._geometry, match, prompt.logits_from)
            absent = [entry for entry in chosen.entries if not entry.pages]
            if absent and self._disk is not None and self._disk.is_busy:
                self._await_writes()  # this may change the index
                continue
            loaded.update(absent)
            if not absent or self._load(absent, chosen.entries):
                break
        self._index.outdate(snapshot for snapshot in match.snapshots if snapshot.end < chosen.start)
        self._index.touch(chosen.entries)
        if self._disk is not None:
            self._disk.store(chosen.entries)
        return chosen, not loaded.isdisjoint(chosen.entries)

    def _load(self, absent: list[Entry], wanted: list[Entry]) -> bool:
        assert self._disk is not None
        self._index.touch(wanted)
        pinned = {page for entry in wanted for page in entry.pages}
        for entry in absent:
            pages = self._take(1 if entry.kind is Kind.BLOCK else self._plan.snapshot_pages, pinned)
            self._index.place(entry, pages)
            self._index.release(pages)
            pinned.update(pages)
        sound = self._disk.load(absent)
        self._index.touch(wanted)
        return sound

    def _order_partial_save(self, following: Prompt | None) -> None:
        """Schedules a snapshot of the prefill so far, if its windows are complete and a retry could start there."""
        sequence = self._running
        if sequence.resume.rows <= sequence.computed <= decoder_start(self._geometry, sequence.prompt.logits_from):
            tokens = sequence.prompt.tokens[: sequence.computed * TOKEN_BYTES]
            self._order_save(Kind.PARTIAL_SNAPSHOT, tokens, following)

    def _order_save(self, kind: Kind, tokens: bytes, following: Prompt | None) -> None:
        """Schedules a snapshot, unless it exists or would evict what the next request will resume from."""
        sequence = self._running
        if len(tokens) // TOKEN_BYTES <= sequence.last_snapshot:
            return
        sequence.last_snapshot = len(tokens) // TOKEN_BYTES
        pinned = self._held_pages() | self._pages_to_reuse(following)
        if self._index.capacity - len(pinned) < self._plan.snapshot_pages:
            return
        self._index.outdate([sequence.partial] if sequence.partial else [])
        save = Save(sequence.last_snapshot, self._take(self._plan.snapshot_pages, pinned))
        sequence.saving.append((kind, tokens, save))

    def _pages_to_reuse(self, prompt: Prompt | None) -> set[int]:
        """The pages that `prompt` would reuse. They become the last to be evicted."""
        if prompt is None:
            return set()
        match = self._index.tree.match(prompt.root, prompt.tokens)
        entries = best_reuse(self._geometry, match, prompt.logits_from).entries
        self._index.touch(entries)
        return {page for entry in entries for page in entry.pages}

    def _held_pages(self) -> set[int]:
        sequence = self._running
        restoring = () if sequence.steps else sequence.resume.snapshot
        return {*sequence.pages, *restoring, *(page for save in sequence.saves for page in save.pages)}

    def _keep(self, tokens: bytes, snapshot: tuple[Kind, Sequence[int]] | None = None) -> None:
        """Adds the running request's rows for `tokens` to the index and the disk, and any snapshot at their end."""
        if not tokens:
            return
        sequence = self._running
        self._catch_up(thorough=False)
        entries = self._index.add_rows(sequence.prompt.root, tokens, sequence.pages)
        if snapshot is not None:
            entries.append(self._index.add_snapshot(entries, snapshot[0], tokens, snapshot[1]))
            sequence.partial = entries[-1] if snapshot[0] is Kind.PARTIAL_SNAPSHOT else None
        self._index.touch(entries)
        if self._disk is not None:
            self._disk.store(entries)

    def _take(self, count: int, pinned: Collection[int]) -> tuple[int, ...]:
        """Allocates `count` pages, evicting as needed. At least that many must lie outside `pinned`."""
        while self._index.free_pages < count:
            victim = self._index.next_to_evict(pinned)
            if self._disk is not None and self._disk.is_busy and (victim is None or self._disk.is_writing(victim)):
                self._await_writes()
                continue
            assert victim is not None
            self._index.evict(victim)
        return self._index.take(count)

    def _catch_up(self, *, thorough: bool) -> None:
        if self._disk is not None:
            self._disk.settle(wait=False)
            self._disk.notice_deletions(thorough=thorough)

    def _await_writes(self) -> None:
        if self._disk is not None:
            self._disk.settle(wait=True)
