"""A stand-in for the engine that computes nothing, but notices any row or snapshot that is not the sequence's own.

A position's row is a hash of the tokens up to it. A snapshot is that of its last position, and whether it is whole.
"""

import random
from itertools import accumulate

import numpy as np

from tests.engine.prefix.driver import MAKER, serve
from v41.checkpoint.synth import TINY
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
PLENTY = 1 << 40


def text(seed, count):
    return np.random.default_rng(seed).integers(1, 1000, count).tolist()


def _hashes(tokens):
    return np.array(list(accumulate(tokens, lambda total, token: (total * 1_000_003 + token) % 4_294_967_291)))


class Ledger:
    chunk = 301
    apply = Engine.apply

    def __init__(self, pool):
        self.engine = self
        self._rows = pool.view("<u4")

    def begin(self, prompt):
        self._tokens, self._logits_from, self.drafts = list(prompt), len(prompt) - 1, []

    def map_pages(self, pages):
        assert len(set(pages)) == len(pages) and SCRATCH_PAGE not in pages
        self._pages = np.array(pages)

    def resume(self, resume):
        self._resume, self._kept = resume, resume.start
        assert resume.start <= resume.rows <= self._logits_from
        assert resume.rows % 2 == 0 or (resume.snapshot and resume.rows == resume.start)
        if not resume.snapshot:
            assert resume.start == replay_start(TINY, resume.rows, self._logits_from)
            return
        found = self._rows[list(resume.snapshot)]
        assert (found[:, 1:] == _hashes(self._tokens[: resume.start])[-1] ^ np.arange(SNAPSHOT_PAGES)[:, None]).all()
        assert found[0, 0] or resume.start <= decoder_start(TINY, self._logits_from)

    def save_snapshot(self, length, pages):
        assert max(self._kept - 6, self._resume.rows) <= length <= self._kept
        self._rows[list(pages)] = _hashes(self._tokens[:length])[-1] ^ np.arange(SNAPSHOT_PAGES)[:, None]
        self._rows[pages[0], 0] = self._kept > self._logits_from

    def step(self, start, stop):
        assert start == self._kept
        positions = np.arange(max(stop, self._resume.rows))
        cells = self._pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS
        expected = _hashes(self._tokens + self.drafts)[: len(positions)]
        first = max(start, self._resume.rows)
        self._rows[cells[0][first:], cells[1][first:]] = expected[first:]
        assert (self._rows[cells] == expected).all()
        if stop <= self._logits_from:
            self._kept = stop
            return []
        draw = random.Random(int(expected[-1]))
        new = [*self.drafts[: draw.randint(0, len(self.drafts))], draw.randrange(1000, 1004)]
        self._tokens += new
        self._kept = len(self._tokens) - 1
        self.drafts = [draw.randrange(4) for _ in range(draw.randint(0, 5))]
        return new


class Rig:
    """A cache with a ledger behind it."""

    def __init__(self, folder=None, pages=400, limit=PLENTY, maker=MAKER, unrecorded=None):
        self.plan = PoolPlan(PAGE_BYTES, pages, pages_for(MAX_LENGTH), SNAPSHOT_PAGES, "ledger")
        self.disk = folder and DiskOptions(folder, limit, maker, unrecorded)
        self._start()

    def serve(self, prompt, reply_tokens=1, **options):
        return serve(self.cache, self.ledger, prompt, reply_tokens, **options)

    def restart(self):
        self.cache.close()
        self._start()

    def _start(self):
        pool = np.full((self.plan.pages, PAGE_BYTES), 0xEE, np.uint8)
        self.cache, self.ledger = PrefixCache(TINY, self.plan, pool, self.disk), Ledger(pool)
