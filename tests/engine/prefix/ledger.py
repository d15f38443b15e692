"""A stand-in for the engine that computes nothing, but notices any row or snapshot that is not the sequence's own.

A position's row is a hash of the tokens up to it. A snapshot is that of its last position, and whether it is whole.
"""

import random
from itertools import accumulate

import numpy as np

from tests.engine.prefix.driver import MAKER, serve, serve_all
from v41.checkpoint.synth import TINY
from v41.engine.batching.step import fit_drafts
from v41.engine.engine import Engine
from v41.engine.prefix.cache import PrefixCache
from v41.engine.prefix.commands import SCRATCH_PAGE
from v41.engine.prefix.disk import DiskOptions
from v41.memory.kv.pages import PAGE_TOKENS, PoolPlan, pages_for
from v41.model.step import decoder_start, replay_start

MAX_LENGTH = 3072
SNAPSHOT_PAGES = 3
PAGE_BYTES = 4 * PAGE_TOKENS
LEAST_PAGES = pages_for(MAX_LENGTH) + SNAPSHOT_PAGES + 2
PAGES_A_SLOT = pages_for(MAX_LENGTH) + 3 * SNAPSHOT_PAGES + 1  # the least, if there are several
PLENTY = 1 << 40


def text(seed, count):
    return np.random.default_rng(seed).integers(1, 1000, count).tolist()


def _hashes(tokens):
    return np.array(list(accumulate(tokens, lambda total, token: (total * 1_000_003 + token) % 4_294_967_291)))


class _Sequence:
    def __init__(self, prompt):
        self.tokens, self.logits_from = list(prompt), len(prompt) - 1
        self.end = None  # of the part of the prompt that its last chunk belongs to
        self.paused = False


class Ledger:
    chunk = 301
    overtaking = 100
    context = MAX_LENGTH
    apply = Engine.apply

    def __init__(self, pool, pauses=0):
        """`pauses` is the chance that a chunk pauses, each time that it runs."""
        self.engine = self
        self.computed_tokens = self.resident_tokens = 0
        self._rows, self._pauses, self._draw = pool.view("<u4"), pauses, random.Random(0)
        self._sequences, self._on_card, self._open_chunks = {}, {}, []
        self._ahead = None  # the drafts of a round that has run ahead. Only the end of a request may waste it

    def add(self, slot, prompt):
        assert slot not in self._sequences and self._ahead is None
        self._sequences[slot] = _Sequence(prompt)

    def remove(self, slot):
        del self._sequences[slot]
        self._ahead = None
        self._open_chunks = [chunk for chunk in self._open_chunks if chunk.slot != slot]

    def map_pages(self, pages, slot):
        assert len(set(pages)) == len(pages) and SCRATCH_PAGE not in pages
        self._sequences[slot].pages = np.array(pages)

    def resume(self, resume, slot):
        own = self._sequences[slot]
        own.resume, own.kept, own.is_whole = resume, resume.start, True
        assert resume.start <= resume.rows <= own.logits_from and resume.resident <= resume.rows
        assert resume.rows % 2 == 0 or (resume.snapshot and resume.rows == resume.start)
        assert np.array_equal(self._on_card.get(slot, [])[: resume.resident], _hashes(own.tokens[: resume.resident]))
        self.resident_tokens += resume.resident
        if resume.snapshot:
            found = self._rows[list(resume.snapshot)]
            assert (found[:, 1:] == _hashes(own.tokens[: resume.start])[-1] ^ np.arange(SNAPSHOT_PAGES)[:, None]).all()
            own.is_whole = found[0, 0]

    def save_snapshot(self, length, pages, slot):
        own = self._sequences[slot]
        assert max(own.kept - 6, own.resume.rows) <= length <= own.kept and not own.paused
        self._rows[list(pages)] = _hashes(own.tokens[:length])[-1] ^ np.arange(SNAPSHOT_PAGES)[:, None]
        self._rows[pages[0], 0] = own.kept > own.logits_from or own.kept == own.end

    def prefill(self, chunk):
        own = self._sequences[chunk.slot]
        assert self._ahead is None
        if not own.paused:
            assert len(chunk) <= self.chunk and chunk.start == own.kept
            assert not self._open_chunks or (len(self._open_chunks) == 1 and len(chunk) <= self.overtaking)
            self._open_chunks.append(chunk)
            self._compute(chunk.slot, chunk.stop, chunk.end, [])
            self.computed_tokens += len(chunk)
        assert self._open_chunks[-1] == chunk
        own.paused = self._draw.random() < self._pauses
        if not own.paused:
            own.kept = self._open_chunks.pop().stop
        return own.paused

    def decode(self, drafts, ahead):
        assert sum(map(len, drafts.values())) % len(drafts) == 0 and self._ahead in (None, drafts)
        results, self._ahead = {slot: self._round(slot, own) for slot, own in drafts.items()}, None
        if ahead:
            lengths = {slot: len(self._sequences[slot].tokens) for slot in drafts}
            self._ahead = fit_drafts({slot: own for slot, (_, own) in results.items()}, lengths, self.context)
            for slot, own in self._ahead.items():
                self._compute(slot, lengths[slot] + len(own), self._sequences[slot].logits_from, own)
        return results

    def _round(self, slot, drafts):
        own = self._sequences[slot]
        assert own.kept == len(own.tokens) - 1
        draw = random.Random(int(self._compute(slot, len(own.tokens) + len(drafts), own.logits_from, drafts)))
        new = [*drafts[: draw.randint(0, len(drafts))], draw.randrange(1000, 1004)]
        own.tokens += new
        own.kept = len(own.tokens) - 1
        return new, [draw.randrange(4) for _ in range(draw.randint(0, 5))]

    def _compute(self, slot, stop, end, drafts):
        """Writes the rows up to `stop`, checks all of the sequence's, and returns the last."""
        own = self._sequences[slot]
        if own.end is None:  # its first pass, which must find the windows that it needs or rebuild them
            assert own.resume.snapshot or own.resume.start == replay_start(TINY, own.resume.rows, end)
            assert own.is_whole or own.resume.start <= decoder_start(TINY, end)
        own.end = end
        positions = np.arange(max(stop, own.resume.rows))
        cells = own.pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS
        expected = self._on_card[slot] = _hashes(own.tokens + drafts)[: len(positions)]
        first = max(own.kept, own.resume.rows)
        self._rows[cells[0][first:], cells[1][first:]] = expected[first:]
        assert (self._rows[cells] == expected).all()
        return expected[-1]


class Rig:
    """A cache with a ledger behind it."""

    def __init__(self, folder=None, pages=400, limit=PLENTY, maker=MAKER, unrecorded=None, slots=1, pauses=0):
        self._slots, self._pauses = slots, pauses
        self.plan = PoolPlan(PAGE_BYTES, pages, pages_for(MAX_LENGTH), SNAPSHOT_PAGES, "ledger")
        self.disk = folder and DiskOptions(folder, limit, maker, unrecorded)
        self._start()

    def serve(self, prompt, reply_tokens=1, **options):
        return serve(self.cache, self.ledger, prompt, reply_tokens, **options)

    def serve_all(self, asks, **options):
        return serve_all(self.cache, self.ledger, asks, self._slots, **options)

    def restart(self):
        self.cache.close()
        self._start()

    def _start(self):
        pool = np.full((self.plan.pages, PAGE_BYTES), 0xEE, np.uint8)
        self.cache, self.ledger = PrefixCache(TINY, self.plan, pool, self.disk, self._slots), Ledger(pool, self._pauses)
