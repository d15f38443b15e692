"""The cache, the disk and a real engine: whatever came before, logits and drafts are those of a cold run."""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.conformance_rule import position_errors
from tests.engine.engines import ALONE, CPU, decode_logits, engine_for, plan_for, poison_kv, reference_engine
from tests.engine.prefix.driver import MAKER, serve
from tests.memory.kv.runs import FEW_HEADS
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import write_checkpoint
from v41.engine.prefix.cache import PrefixCache
from v41.engine.prefix.disk import DiskOptions
from v41.engine.runner import Request, Runner
from v41.engine.sampling.options import SamplingOptions
from v41.memory.host_buffer import shared_pool
from v41.memory.kv.pages import map_pool
from v41.ops.reference.backend import ReferenceOps
from v41.settings.switches import Switches

GEOMETRY = FEW_HEADS  # its window is small, so that short prompts are many replays long
LENGTH, CHUNK = 768, 67  # longer than the hot ring, so that older rows are fetched from the pool
SWITCHES = Switches(session_prefix=True, packed_kv=True, kv_hot_positions=256)
# In FP64 no reordered sum tips a rounding, so the least stale row shows.
WIDE, TOLERANCE = torch.float64, 1e-6
ACTIONS = ("extend", "fork", "rewind", "repeat", "cancel", "evict", "restart")


class Model:
    """A real engine with random drafts, so that nearly every round leaves rejected rows behind.

    The runner cannot foresee those, nor the end of a reply, so it discards the rounds that it launches ahead.
    """

    chunk, overtaking, context = CHUNK, 0, LENGTH

    def __init__(self, engine, vocab_size, draw):
        self.engine, self._vocab_size, self._draw = engine, vocab_size, draw
        self.runner = Runner(engine, ALONE, adaptive_verify=False)
        self.remove = self.runner.remove
        start_round = engine.start_round
        engine.start_round = lambda batch, ahead=False: self._note(batch[0], start_round(batch, ahead))

    def add(self, slot, prompt):
        self.runner.add(slot, Request(prompt, SamplingOptions(temperature=0)))
        self.rows, self.first_round, self._logits = [], None, {}

    def prefill(self, chunk):
        while self.runner.prefill(chunk).paused:  # so that the count of steps does not depend on the clock
            pass
        return False

    def decode(self, drafts, ahead):
        start = len(self.runner.tokens(0)) - 1
        tokens = self.runner.decode(drafts, {}, ahead and self.engine.plan.pool.pages > 0)[0].tokens
        self.rows += list(self._logits[start][: len(tokens)])
        return {0: (tokens, [self._draw.randrange(self._vocab_size) for _ in range(self._draw.randint(0, 5))])}

    def _note(self, part, logits):
        self._logits[part.start] = logits.numpy().copy()
        self.first_round = self.first_round or self.engine.rounds.record.outcomes([1])[0]
        return logits


@contextmanager
def caching_engine(checkpoint, drafter):
    """An engine with the smallest KV pool that a plan allows."""
    plan = plan_for(checkpoint, ALONE, False, CHUNK, LENGTH, 0, SWITCHES, drafter)
    least = plan.pool.sequence_pages + 4 * plan.pool.snapshot_pages + 2
    plan = plan.model_copy(update={"pool": replace(plan.pool, pages=least)})
    with shared_pool(plan.pool.nbytes) as path:
        ops = ReferenceOps(checkpoint.geometry, CPU, WIDE)
        engine = engine_for(plan, ops, checkpoint, ALONE, SWITCHES, drafter, path)
        yield engine, map_pool(path, plan.pool).numpy()
        engine.close()


@pytest.mark.parametrize("seed", [1])
def test_any_history_agrees_with_a_cold_run(tmp_path, seed):
    checkpoint, draw = (
        open_checkpoint(write_checkpoint(tmp_path / "model", GEOMETRY, drafter=True)),
        random.Random(seed),
    )
    drafter = open_drafter(find_drafter(checkpoint.path), checkpoint.geometry, checkpoint.vocabulary)
    disk = DiskOptions(tmp_path / "snapshots", 1 << 30, MAKER)
    vocab_size = checkpoint.geometry.vocab_size
    plain = {"session_prefix": False, "packed_kv": False}
    cold = Model(reference_engine(checkpoint, LENGTH, WIDE, length=LENGTH, drafter=drafter, **plain), vocab_size, draw)
    cold.chunk, seen = LENGTH, Counter()

    def text(least, most):
        return [draw.randrange(vocab_size) for _ in range(draw.randint(least, most))]

    with caching_engine(checkpoint, drafter) as (engine, pool):

        def restart():
            poison_kv(engine)
            pool[:] = 0xFF
            return PrefixCache(checkpoint.geometry, engine.plan.pool, pool, disk)

        def ask(prompt):
            served = serve(cache, model, prompt, draw.randint(1, 4))
            serve(None, cold, prompt)
            expected = [*cold.rows, *decode_logits(cold.engine, served.tokens, len(prompt), rows=6)][:-1]
            errors = position_errors(model.rows[: len(expected)], expected)
            print(f"{action}: {served.cached} of {len(prompt)} cached ({served.reason}); error {errors.max():.1e}")
            assert np.max(errors) < TOLERANCE
            assert model.first_round.drafts == cold.first_round.drafts
            assert model.first_round.confidences == pytest.approx(cold.first_round.confidences, abs=1e-5)
            seen.update(way for way in ("on disk", "replayed", "snapshot there") if way in served.reason)
            seen[f"parity {served.cached % 2}"] += served.cached > 0
            histories.append(served.tokens)
            return served

        cache, model, histories, action = restart(), Model(engine, vocab_size, draw), [], "begin"
        ask(text(235, 255))
        for action in draw.sample(ACTIONS * 2, k=2 * len(ACTIONS)):
            history = draw.choice(histories[-3:])
            if action == "fork":
                ask(history[: draw.randint(len(history) - 100, len(history))] + text(1, 30))
            elif action == "rewind":
                ask(history[: -draw.randint(1, 20)])
            elif action == "repeat":
                ask(history[: -draw.randint(1, 4)])
            elif action == "cancel":
                prompt = history[: draw.randint(0, 30)] + text(230, 250)
                serve(cache, model, prompt, steps=draw.randint(1, 2))
                ask(prompt)
            else:
                if action == "restart":
                    cache.close()
                    cache = restart()
                for _ in range(3 if action == "evict" else 0):
                    serve(cache, model, text(2, 9))
                assert ask(history + text(1, 30)).cached == len(history) - 1
        cache.close()
        assert engine.counters()["kv_misses"] > 0 and engine.counters()["rounds_discarded"] > 0
    assert len(+seen) == 5, seen
