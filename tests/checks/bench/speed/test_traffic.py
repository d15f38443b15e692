"""The bytes that a 128K prompt moves on the reference box, counted by a dry run. `-s` prints them."""

from unittest.mock import patch

import numpy as np
import pytest

from v41.checkpoint.release import release_checkpoint
from v41.checks.bench.speed.observing import observing
from v41.checks.bench.speed.work import WorkCounter
from v41.checks.dummy.routing import earlier_profile, synthetic_picks
from v41.comm.group import LoopbackGroup
from v41.engine.plan import footprint
from v41.engine.plan.planner import make_plan
from v41.memory.experts.placement import NOWHERE, Placement
from v41.memory.experts.staging import cut_tiles, first_ring_slots, swept_layers, tile_picks
from v41.model.step import skipping_pass
from v41.settings.machine import GIB, Machine
from v41.settings.switches import Switches

RANKS, TOKENS, CONTEXT = 4, 128 << 10, 512 << 10
GB = 1e9


def even_tiles(experts, layer, routing, picks):
    """As if all experts were picked equally often. Other picks make the same bytes between the ranks."""
    starts = np.linspace(0, routing.experts.numel(), len(picks.starts), dtype=int)
    tiles = cut_tiles(starts, True, Switches().stage_slots, tile_picks(*routing.experts.shape))
    return ((tile, experts.layers[layer]) for tile in tiles if tile.rows)


def expert_bytes(plan, passes, borrowed_bytes):
    """What one rank stages and writes back, with the synthetic routing of `v41 bench speed`."""
    geometry, switches, own = release_checkpoint().geometry, plan.inputs.switches, plan.ranks[0]
    picks = synthetic_picks(geometry, switches.routed_prefill_max)
    placement = Placement(own.store, earlier_profile(geometry, plan, switches))
    while len(placement.start_background()):  # as at a server's start, spare RAM gets copies of the coldest experts
        placement.finish_background()
    moved = -placement.counters()["written_bytes"]
    for chunk, tails in passes.items():
        layer_tokens = [tail.full for tail in tails if tail.full]
        workspace = own.footprint.workspace_for(len(chunk)) + borrowed_bytes(chunk.stop)
        loan = own.store.loan_bytes(workspace, first_ring_slots(own.store, layer_tokens, switches))
        placement.lend(loan, idle_layer=len(layer_tokens))
        for layer, tokens in enumerate(layer_tokens):
            cold = placement.gpu_offsets[layer] == NOWHERE
            if layer >= swept_layers(layer_tokens, switches):
                cold = cold[np.unique(picks[layer, -tokens:])]
            moved += cold.sum() * own.store.expert_bytes[layer]
    return moved + placement.counters()["written_bytes"]


def traffic(chunk, offload, switches):
    """GB that a rank receives, the part of those beside kernels, and GB over the uplink for all ranks."""
    checkpoint, counter = release_checkpoint(), WorkCounter(RANKS)
    sizes = {"world_size": RANKS, "max_model_len": CONTEXT, "chunk": chunk, "offload": offload}
    plan = make_plan(checkpoint, Machine(32 * GIB, 54 * GIB), switches=switches, **sizes)
    assert plan.fits
    chunks = (range(start, start + chunk) for start in range(0, TOKENS, chunk))
    passes = {each: skipping_pass(checkpoint.geometry, each, TOKENS - 1) for each in chunks}

    rank = footprint.DryRank(checkpoint, None, LoopbackGroup(footprint.META, 0, RANKS), CONTEXT, switches, True)
    with patch.object(footprint._WorstCaseExperts, "tiles", even_tiles), observing(rank._model, counter):
        for each, tails in passes.items():
            rank.chunk_bytes(each, tails)
    kv = rank.kv.global_rows
    mirrored = sum(TOKENS // source.ratio * source.row_bytes for source in kv.sources.values())
    uplink = RANKS * (expert_bytes(plan, passes, kv.borrowed_bytes) + kv.loaded_bytes) + mirrored
    figures = counter.work.received_bytes / GB, counter.work.overlapped_bytes / GB, uplink / GB
    print("received {:.1f} GB, {:.1f} of them beside kernels; uplink {:.1f} GB".format(*figures))
    return figures


def test_sharded_chunks_meet_the_targets_with_85_percent_resident():
    received, overlapped, uplink = traffic(16_384, 0.15, Switches())
    assert received <= 170
    assert overlapped >= 2 / 3 * received
    assert uplink <= 80


def test_the_count_agrees_with_a_rank_that_ran_unsharded_chunks():
    """`v41 bench speed` on an H200, with 86.4 % of the experts resident."""
    assert traffic(8192, 0.136, Switches(shard_tokens=0)) == pytest.approx((231, 0, 131), rel=0.03)
