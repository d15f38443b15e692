"""Four processes on one pool, which only rank 0 writes. On GPUs they share a card if there are too few."""

import time
from contextlib import closing
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from tests.engine.engines import CPU, engine_on, plan_for, poison_kv, random_tokens
from tests.memory.kv.runs import FP16_KV, SMALL_RING, long_run
from v41.checkpoint.files import open_checkpoint
from v41.comm.group import LoopbackGroup
from v41.comm.spawn import run_ranks
from v41.engine.backend import choose_ops
from v41.memory.host_buffer import shared_pool
from v41.memory.kv.pages import Resume, map_pool, pages_for
from v41.memory.kv.snapshots import Snapshots
from v41.settings.switches import Switches

RANKS = 4
LENGTHS = {"cpu": 1301, "cuda": 4501}
CHUNK = 587  # odd, no multiple of the ranks, and longer than the hot ring
DECODED = 9
USED_PAGES = 32
PLAIN, PACKED = Switches(window_ring=False, **FP16_KV), Switches(**SMALL_RING)
LATE_SECONDS = 0.5


def late(work):
    def delayed(*arguments):
        time.sleep(LATE_SECONDS)
        work(*arguments)

    return delayed


def round_before_and_after_a_restore(engine, group, pool, tokens, snapshot):
    """A round's logits before and after a restore. Saving and restoring run late, and the pages are reused at once."""
    length = len(tokens)
    before = engine.decode([*tokens, 5, 6], length).cpu().numpy().copy()
    restore = late(Snapshots.restore) if group.rank == RANKS - 1 else Snapshots.restore
    with patch.multiple(Snapshots, save=late(Snapshots.save), restore=restore):
        engine.save_snapshot(length, snapshot)
        poison_kv(engine).resume(Resume(length, length, snapshot))
    if group.rank == 0:
        pool[list(snapshot)] = 0xFF
    return before, engine.decode([*tokens, 5, 6], length).cpu().numpy().copy()


def findings_of_rank(folder, pool_path, group):
    checkpoint = open_checkpoint(folder)
    tokens, ops = random_tokens(checkpoint, LENGTHS[group.device.type]), choose_ops(checkpoint.geometry, group, PACKED)

    def started(switches):
        engine = engine_on(ops, checkpoint, group, CHUNK, len(tokens) + 2, 0, switches, pool=pool_path)
        engine.warm_up()
        return closing(poison_kv(engine))

    with started(PLAIN) as engine:
        plain = long_run(engine, tokens, CHUNK, DECODED)
    with started(PACKED) as engine:
        plan = engine.plan.pool
        shuffled = np.random.default_rng(0).permutation(USED_PAGES).tolist()
        engine.map_pages(shuffled[: pages_for(len(tokens) + 2)])
        packed = long_run(engine, tokens, CHUNK, DECODED)
        snapshot = tuple(shuffled[-plan.snapshot_pages :])
        rounds = round_before_and_after_a_restore(engine, group, map_pool(pool_path, plan), tokens, snapshot)
        return {"plain": plain, "packed": packed, "rounds": rounds, "counts": engine.counters()}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, synth, synth_dir):
    plan = plan_for(synth, LoopbackGroup(CPU, 0, RANKS), False, CHUNK, LENGTHS[request.param] + 2, 0, PACKED).pool
    with shared_pool(plan.nbytes) as path:
        map_pool(path, plan)[:USED_PAGES].fill_(0xFF)
        return run_ranks(RANKS, request.param, partial(findings_of_rank, synth_dir, path), seconds=900)


def test_packing_and_rings_change_no_bit_on_any_rank(ranks):
    assert np.isfinite(ranks[0]["plain"]).all()
    for rank in ranks:
        assert np.array_equal(rank["packed"], ranks[0]["plain"])


def test_all_ranks_read_what_one_has_written(ranks):
    assert all(rank["counts"]["kv_misses"] > 0 for rank in ranks)
    assert [rank["counts"]["kv_mirrored_bytes"] > 0 for rank in ranks] == [True, False, False, False]


def test_a_restore_waits_for_the_writer_and_for_the_slowest_reader(ranks):
    for rank in ranks:
        assert np.array_equal(*rank["rounds"])
