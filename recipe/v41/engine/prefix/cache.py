"""Takes the running requests through the cache. It runs beside the scheduler; the ranks only follow its commands.

A request is `begin`, then `before_step` and `after_step` round each chunk or round, then `end` and a last `after_step`.
"""

import heapq
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from v41.checkpoint.geometry import Geometry
from v41.engine.prefix.commands import SCRATCH_PAGE, CacheCommands, Save
from v41.engine.prefix.disk import Disk, DiskOptions
from v41.engine.prefix.index import Index
from v41.engine.prefix.reuse import WORTH_SHARING, Prompt, Reuse, best_reuse
from v41.engine.prefix.tree import TOKEN_BYTES, Entry, Kind, pack, shared_tokens
from v41.engine.prefix.usage import Conversation, Usage
from v41.memory.kv.pages import PAGE_TOKENS, PoolPlan, Resume, pages_for
from v41.model.step import decoder_start

logger = logging.getLogger(__name__)

_LISTED_CONVERSATIONS = 20


@dataclass(frozen=True)
class Lookup:
    slot: int
    cached_tokens: int
    reason: str
    from_disk: bool = False  # whether any of what it reuses had to be read from the disk
    forks: tuple[int, ...] = ()  # where its prefill must stop, for a snapshot


@dataclass(eq=False)
class _Sequence:
    prompt: Prompt
    resume: Resume  # its snapshot's pages are held until the first step is over
    forks: tuple[int, ...]
    pages: list[int]  # the request holds a reference to each
    computed: int  # where the last step ends, with its drafts
    last_snapshot: int
    step_start: int = 0  # where the last step began
    published: int = 0  # as far as this, others can expect no more of it in the index
    steps: int = 0
    ended: bool = False
    partial: Entry | None = None  # its latest snapshot between chunks
    blocks: list[Entry] = field(default_factory=list)  # the whole ones that held its rows when it last added some
    # Snapshots that the current step saves, each with its tokens. Their pages are held.
    saving: list[tuple[Kind, bytes, Save]] = field(default_factory=list)

    @property
    def saves(self) -> tuple[Save, ...]:
        return tuple(save for _, _, save in self.saving)


@dataclass(frozen=True)
class Overlap:
    """A running request that is about to cache the first `tokens` of a waiting one."""

    sequence: _Sequence
    tokens: int

    def is_pending(self) -> bool:
        return not self.sequence.ended and self.sequence.published < self.tokens


class PrefixCache:
    def __init__(
        self, geometry: Geometry, plan: PoolPlan, pool: np.ndarray, disk: DiskOptions | None, slots: int = 1
    ) -> None:
        """`pool` is uint8 [pages, page bytes]."""
        self._geometry, self._plan, self._pool = geometry, plan, pool
        self._index = Index(range(SCRATCH_PAGE + 1, plan.pages))
        # A request holds its rows, the snapshot that it resumes from, and for a moment the page that it copies. The
        # two that it saves at its end give way to its own rows, but not to those that another request takes next.
        snapshots = 1 if slots == 1 else 3
        if self._index.capacity < slots * (plan.sequence_pages + snapshots * plan.snapshot_pages + 1):
            raise ValueError(f"{plan} has too few pages for a prefix cache")
        # A replay costs about as much as prefilling this many tokens, so closer snapshots would gain nothing.
        self._snapshot_interval = (geometry.window - 1) * geometry.layers // 2
        self._sequences: dict[int, _Sequence] = {}  # by slot
        # By slot: the `pages` of the blocks whose rows its last request left on the cards. A block that gets other
        # bytes also gets a new tuple, so these are compared by identity.
        self._on_cards: list[list[tuple[int, ...]]] = [[] for _ in range(slots)]
        self._disk = None if disk is None else self._open_disk(disk)

    def preview(self, prompt: Prompt, short_tokens: int) -> tuple[int, Overlap | None]:
        """How many tokens of `prompt` are cached now, and the running request that will be the first to cache more.

        A prompt with up to `short_tokens` new tokens ignores requests with more: it is read before their chunk ends.
        """
        reuse = best_reuse(self._geometry, self._index.tree, prompt)
        is_short = prompt.logits_from - reuse.start <= short_tokens
        overlaps = []
        for other in self._sequences.values():
            if is_short and other.prompt.logits_from - max(other.step_start, other.resume.start) > short_tokens:
                continue
            if prompt.reuse and other.prompt.root == prompt.root:
                shared = shared_tokens(other.prompt.tokens, prompt.tokens)
                if shared - reuse.shared >= WORTH_SHARING or other.prompt.tokens == prompt.tokens:
                    overlaps += [Overlap(other, shared)] * (shared > reuse.start)
                overlaps += [
                    Overlap(other, fork) for fork in other.forks if reuse.start + WORTH_SHARING <= fork <= shared
                ]
        pending = (overlap for overlap in overlaps if overlap.is_pending())
        return reuse.start, min(pending, key=lambda overlap: overlap.tokens, default=None)

    def begin(self, prompt: Prompt, free_slots: Sequence[int] = (0,)) -> Lookup:
        """Starts a request in the one of `free_slots` that has the most of it on the cards, and the least else."""
        chosen, from_disk = self._bring_to_ram(prompt)
        kept = {slot: _common_blocks(self._on_cards[slot], chosen.blocks) for slot in free_slots}
        slot = max(free_slots, key=lambda slot: 2 * kept[slot] - len(self._on_cards[slot]))
        assert slot not in self._sequences
        self._on_cards[slot] = []
        snapshot = chosen.snapshot.pages if chosen.snapshot else ()
        pages = [block.pages[0] for block in chosen.blocks]
        self._index.hold([*pages, *snapshot])
        resume = Resume(chosen.start, chosen.rows, snapshot, min(kept[slot], chosen.rows // PAGE_TOKENS) * PAGE_TOKENS)
        self._sequences[slot] = _Sequence(prompt, resume, chosen.forks, pages, chosen.start, chosen.start)
        if chosen.rows % PAGE_TOKENS:  # copy on write: other conversations may have rows in this page
            shared, (pages[-1],) = pages[-1], self._take(1, self._held_pages())
            self._pool[pages[-1]] = self._pool[shared]
            self._index.release([shared])
        reason = chosen.explain(from_disk=from_disk) if prompt.reuse else "prompt log-probabilities need every token"
        return Lookup(slot, chosen.start, reason, from_disk, chosen.forks)

    def before_step(self, slot: int, stop: int, following: Prompt | None = None, ahead: int = 0) -> CacheCommands:
        """The commands for a chunk or round that computes up to `stop`, with pages for `ahead` positions more.

        `following` is the next queued request.
        """
        sequence = self._sequences[slot]
        missing = max(min(pages_for(stop + ahead), self._plan.sequence_pages) - len(sequence.pages), 0)
        if missing:
            self._pages_to_reuse(following)
            sequence.pages += self._take(missing, self._held_pages())
        if sequence.computed > sequence.prompt.logits_from:
            self._order_save(sequence, Kind.SNAPSHOT, sequence.prompt.tokens, following)
        else:
            self._order_prefill_save(sequence, following, least_gain=self._snapshot_interval)
        sequence.step_start, sequence.computed = sequence.computed, stop
        first = not sequence.steps
        pages = tuple(sequence.pages) if missing or first else None
        return CacheCommands(sequence.saves, pages, sequence.resume if first else None)

    def end(
        self,
        slot: int,
        tokens: Sequence[int],
        following: Prompt | None = None,
        *,
        sound: bool = True,
        within_chunk: bool = False,
    ) -> CacheCommands:
        """Ends a request, and returns commands that need a step of their own.

        `tokens` are the prompt and the kept part of the reply. Without `sound`, the model has produced NaN, and the
        cached entries that may have caused it are dropped. `within_chunk` says that its last chunk has layers left.
        """
        sequence = self._sequences[slot]
        sequence.ended = True
        if not sound:
            self._index.drop_unproven(self._index.tree.match(sequence.prompt.root, sequence.prompt.tokens))
            sequence.blocks = []
            return CacheCommands()
        if not sequence.steps:
            return CacheCommands()
        count = min(sequence.step_start if within_chunk else sequence.computed, len(tokens) - 1)
        kept = sequence.prompt.first(count) + pack(tokens[sequence.prompt.logits_from : count])
        self._keep(sequence, kept)
        if sequence.computed > sequence.prompt.logits_from:
            self._order_save(sequence, Kind.SNAPSHOT, sequence.prompt.tokens, following)  # if it had only one round
            self._order_save(sequence, Kind.SNAPSHOT, kept, following)
        elif not within_chunk:  # or some layers' windows would be a chunk ahead of the others
            self._order_prefill_save(sequence, following, least_gain=0)
        return CacheCommands(sequence.saves)

    def after_step(self, slot: int) -> None:
        """Call once the ranks have followed a slot's commands, even if its chunk has only paused."""
        sequence = self._sequences[slot]
        if not sequence.steps:
            self._index.release(sequence.resume.snapshot)
        sequence.steps += 1
        for kind, tokens, save in sequence.saving:
            self._keep(sequence, tokens, (kind, save.pages))
            self._index.release(save.pages)
        sequence.saving.clear()
        sequence.published = sequence.last_snapshot
        if sequence.ended:
            own = takewhile(
                lambda pair: pair[0].pages == (pair[1],), zip(sequence.blocks, sequence.pages, strict=False)
            )
            self._on_cards[slot] = [block.pages for block, _ in own]
            self._index.release(sequence.pages)
            del self._sequences[slot]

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
            chosen = best_reuse(self._geometry, self._index.tree, prompt)
            absent = [entry for entry in chosen.entries if not entry.pages]
            if absent and self._disk is not None and self._disk.is_busy:
                self._await_writes()  # this may change the index
                continue
            loaded.update(absent)
            if not absent or self._load(absent, chosen.entries):
                break
        self._index.outdate(chosen.passed)
        self._index.touch(chosen.entries)
        if self._disk is not None:
            self._disk.store(chosen.entries)
        return chosen, not loaded.isdisjoint(chosen.entries)

    def _load(self, absent: list[Entry], wanted: list[Entry]) -> bool:
        assert self._disk is not None
        self._index.touch(wanted)
        pinned = self._held_pages() | {page for entry in wanted for page in entry.pages}
        for entry in absent:
            pages = self._take(1 if entry.kind is Kind.BLOCK else self._plan.snapshot_pages, pinned)
            self._index.place(entry, pages)
            self._index.release(pages)
            pinned.update(pages)
        sound = self._disk.load(absent)
        self._index.touch(wanted)
        return sound

    def _order_prefill_save(self, sequence: _Sequence, following: Prompt | None, least_gain: int) -> None:
        """Schedules a snapshot at a fork, or else a partial one if its windows are whole and a retry can use it."""
        computed, prompt = sequence.computed, sequence.prompt
        if computed in sequence.forks:
            self._order_save(sequence, Kind.SNAPSHOT, prompt.first(computed), following)
            return
        end = next((fork for fork in sequence.forks if fork > computed), prompt.logits_from)
        if (
            max(sequence.resume.rows, sequence.last_snapshot + least_gain)
            <= computed
            <= decoder_start(self._geometry, end)
        ):
            self._order_save(sequence, Kind.PARTIAL_SNAPSHOT, prompt.first(computed), following)

    def _order_save(self, sequence: _Sequence, kind: Kind, tokens: bytes, following: Prompt | None) -> None:
        """Schedules a snapshot, unless it exists or would evict what the next request will resume from."""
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
        entries = best_reuse(self._geometry, self._index.tree, prompt).entries
        self._index.touch(entries)
        return {page for entry in entries for page in entry.pages}

    def _held_pages(self) -> set[int]:
        held: set[int] = set()
        for sequence in self._sequences.values():
            held.update(sequence.pages, () if sequence.steps else sequence.resume.snapshot)
            held.update(page for save in sequence.saves for page in save.pages)
        return held

    def _keep(self, sequence: _Sequence, tokens: bytes, snapshot: tuple[Kind, Sequence[int]] | None = None) -> None:
        """Adds a request's rows for `tokens` to the index and the disk, and any snapshot at their end."""
        if not tokens:
            return
        self._catch_up(thorough=False)
        entries = self._index.add_rows(sequence.prompt.root, tokens, sequence.pages)
        sequence.blocks = entries[: len(tokens) // TOKEN_BYTES // PAGE_TOKENS]
        if snapshot is not None:
            entries.append(saved := self._index.add_snapshot(entries, snapshot[0], tokens, snapshot[1]))
            saved.at_fork |= saved.end in sequence.forks
            sequence.partial = saved if saved.kind is Kind.PARTIAL_SNAPSHOT else None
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


def _common_blocks(on_cards: Sequence[tuple[int, ...]], blocks: Sequence[Entry]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] is pair[1].pages, zip(on_cards, blocks, strict=False)))
