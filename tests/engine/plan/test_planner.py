"""The release's plan. Making it walks the real passes on tensors without memory, so every launch is checked too."""

import re
from dataclasses import replace

import pytest

from v41.checkpoint.drafter.release import release_drafter
from v41.checkpoint.release import release_checkpoint
from v41.checkpoint.synth import TINY
from v41.engine.plan.allowances import CONTEXT_BYTES, GRAPH_BYTES
from v41.engine.plan.planner import CONTEXT_ITEM, Plan, Planner, make_plan, replan
from v41.errors import InputError
from v41.ops.cuda.backend import check_geometry
from v41.settings.machine import GIB, MIB, Machine
from v41.settings.switches import Switches

BOX = Machine(gpu_bytes=int(31.7 * GIB), host_bytes=54 * GIB)
ROUTED_EXPERT_BYTES = 59_454_259_200 + 49_049_763_840 + 23_569_367_040
DRAFTER_FILE_BYTES = 7_976_914_240


def plan_of(checkpoint=None, machine=BOX, world_size=4, length=524_288, chunk=8192, offload=None, **switches):
    return make_plan(
        checkpoint or release_checkpoint(),
        machine,
        world_size=world_size,
        max_model_len=length,
        chunk=chunk,
        offload=offload,
        switches=Switches(**switches),
        drafter=None if checkpoint else release_drafter(),
    )


@pytest.fixture(scope="module")
def plan():
    return plan_of()


def test_with_one_slot_the_reference_box_keeps_85_percent_resident(plan):
    assert plan.fits
    assert plan.resident_expert_fraction >= 0.85
    assert plan.gpu_bytes["resident experts"] == pytest.approx(plan.resident_expert_fraction * ROUTED_EXPERT_BYTES / 4)
    assert plan.gpu_bytes["drafter"] >= DRAFTER_FILE_BYTES / 4
    assert plan.gpu_bytes["KV"] < 170 * 524_288 + 64 * MIB
    assert plan.host_bytes["KV pool"] > 890 * 524_288 < plan.host_bytes["prefix cache"]
    assert plan.gpu_bytes["margin"] >= 256 * MIB
    assert BOX.gpu_bytes - GIB / 10 < sum(plan.gpu_bytes.values()) <= BOX.gpu_bytes
    assert sum(plan.host_bytes.values()) <= BOX.host_bytes
    assert len(plan.ranks[0].store.size_classes) == 8


def test_a_million_tokens_fit_and_the_prefix_cache_leaves_the_system_2_gib():
    longest = plan_of(machine=Machine(BOX.gpu_bytes, 44 * GIB), length=1_048_576, chunk=128)
    assert longest.fits
    assert 0 <= 42 * GIB - sum(longest.host_bytes.values()) < longest.pool.page_bytes


def test_the_prefix_cache_is_sized_from_the_ram_that_is_free(synth):
    def host_bytes(free):
        return plan_of(synth, Machine(None, 64 * GIB, free), world_size=1, length=4096).host_bytes

    roomy = host_bytes(64 * GIB)
    needed = sum(roomy.values()) - roomy["prefix cache"]
    assert 0 < host_bytes(needed + 2 * GIB + roomy["prefix cache"] // 2)["prefix cache"] <= roomy["prefix cache"] // 2
    assert host_bytes(needed + GIB)["prefix cache"] == 0


@pytest.mark.parametrize(("gib", "cache_gib", "engram"), [(64, 9, 0), (128, 24, 0.525), (256, 29, 1)])
def test_a_surplus_of_ram_goes_to_the_prefix_cache_and_the_engram_table(plan, gib, cache_gib, engram):
    inputs = replace(plan.inputs, machine=Machine(BOX.gpu_bytes, gib * GIB), engram_bytes=None)
    planner = Planner(release_checkpoint(), inputs, [rank.footprint for rank in plan.ranks])
    roomy = planner.final()
    assert roomy.host_bytes["prefix cache"] > cache_gib * GIB
    assert roomy.engram_share == pytest.approx(engram, abs=0.03 if 0 < engram < 1 else 0)
    assert roomy.host_bytes["Engram table"] == pytest.approx(roomy.engram_share * 110.6e9, rel=1e-3)
    assert sum(roomy.host_bytes.values()) <= (0.95 * gib - 2) * GIB + 1
    assert sum(roomy.gpu_bytes.values()) <= BOX.gpu_bytes
    assert roomy.resident_expert_fraction > plan.resident_expert_fraction - 0.003
    on_fuller_cards = replan(roomy, release_checkpoint(), free_after_connecting(roomy) - 100 * MIB)
    assert on_fuller_cards.pool == roomy.pool
    assert on_fuller_cards.engram_share == pytest.approx(roomy.engram_share, abs=0.01)


def test_page_tables_are_planned_for_all_that_a_rank_pins(plan):
    pinned = plan.ranks[0].store.host_bytes + plan.ranks[0].footprint.embedding_bytes + plan.pool.nbytes
    assert pinned / 512 <= plan.gpu_bytes["page tables"] < 2 * pinned / 512


def free_after_connecting(plan):
    return BOX.gpu_bytes - CONTEXT_BYTES - plan.gpu_bytes["peer buffers"]


@pytest.mark.parametrize("taken_mib", [-400, 0, 600, 1500])
def test_auto_follows_what_the_cards_really_have_free(plan, taken_mib):
    fitted = replan(plan, release_checkpoint(), free_after_connecting(plan) - taken_mib * MIB)
    assert fitted.fits
    lost = plan.gpu_bytes["resident experts"] - fitted.gpu_bytes["resident experts"]
    assert lost == pytest.approx(taken_mib * MIB, abs=50 * MIB)
    assert sum(fitted.gpu_bytes.values()) <= BOX.gpu_bytes - taken_mib * MIB
    assert sum(fitted.host_bytes.values()) <= BOX.host_bytes - 2 * GIB
    assert fitted.pool.pages <= plan.pool.pages


def test_nccls_buffers_on_eight_cards_are_counted_once_and_as_nccls():
    plan = plan_of(world_size=8, length=4096, chunk=128, peer_comm=False)
    estimate = plan.gpu_bytes[CONTEXT_ITEM] - GRAPH_BYTES
    assert (plan.gpu_bytes["peer buffers"], estimate) == (0, CONTEXT_BYTES + 96 * MIB)
    assert replan(plan, release_checkpoint(), BOX.gpu_bytes - estimate).inputs.machine == BOX


def test_a_given_offload_is_kept_or_refused_with_one_that_fits(plan):
    given, free = plan_of(offload=plan.offload), free_after_connecting(plan)
    assert replan(given, release_checkpoint(), free - 200 * MIB).ranks == given.ranks
    refused = replan(given, release_checkpoint(), free - 600 * MIB)
    advised = float(re.search(r"would fit with --offload ([\d.]+) or auto", refused.problem)[1])
    higher = given.model_copy(update={"inputs": replace(given.inputs, offload=advised)})
    assert replan(higher, release_checkpoint(), free - 600 * MIB).fits


def test_a_short_prompt_borrows_little(plan):
    footprint = plan.ranks[0].footprint
    assert footprint.workspace_for(100) < 100 * MIB < footprint.workspace_for(8192) / 5


def test_a_sharded_chunk_of_twice_the_length_borrows_little_more():
    sharded, whole = (
        plan_of(chunk=chunk, shard_tokens=fewest).ranks[0].footprint.largest_workspace_bytes
        for chunk, fewest in ((16_384, Switches().shard_tokens), (8192, 0))
    )
    assert sharded < 1.1 * whole


def test_a_plan_survives_json(plan):
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


def test_without_lending_the_longest_chunk_costs_residency(plan):
    kept = plan_of(chunk=16_384, lend_workspace=False, shard_tokens=0)
    assert kept.fits
    assert kept.gpu_bytes["workspace"] > 2 * GIB
    assert kept.resident_expert_fraction < plan.resident_expert_fraction - 0.06


def test_small_cards_are_refused_with_what_would_fit():
    machine = Machine(int(15.7 * GIB), BOX.host_bytes)
    refused = plan_of(machine=machine, chunk=128)
    assert not refused.fits
    assert "offloaded experts" in refused.problem
    assert "allows 54.00 GiB" in refused.problem
    more = float(re.search(r"with ([\d.]+) GiB more RAM", refused.problem)[1])
    assert plan_of(machine=Machine(machine.gpu_bytes, int((54.01 + more) * GIB)), chunk=128).fits


def test_an_offload_that_is_too_small_or_too_large(synth):
    whole = sum(plan_of(synth, world_size=1, length=256, offload=0).gpu_bytes.values())
    tight = Machine(whole - 200_000, BOX.host_bytes)
    refused = plan_of(synth, tight, world_size=1, length=256, offload=0)
    least = float(re.search(r"would fit with --offload ([\d.]+) or auto", refused.problem)[1])
    assert plan_of(synth, tight, world_size=1, length=256, offload=least).fits
    with pytest.raises(InputError, match=r"0 to 0\.833"):
        plan_of(synth, offload=0.9)


@pytest.mark.parametrize(
    ("changes", "down_parts", "cause"),
    [
        ({"head_dim": 256}, 1, "attention head size is 256, not 512"),
        ({"index_heads": 65}, 1, "index heads is 65, above 64"),
        ({"query_rank": 48}, 1, "query rank is 48, not a multiple of 32"),
        ({"expert_width": 96}, 8, "12 inputs of `down`"),
    ],
)
def test_shapes_that_the_kernels_do_not_cover_are_refused(changes, down_parts, cause):
    with pytest.raises(InputError, match=cause):
        check_geometry(replace(TINY, **changes), down_parts)
