"""The release's plan. Making it walks the real passes on tensors without memory, so every launch is checked too."""

import re
from dataclasses import replace

import pytest
import torch

from v41.checkpoint.drafter.release import release_drafter
from v41.checkpoint.release import release_checkpoint
from v41.checkpoint.synth import TINY
from v41.engine.plan import Plan, make_plan
from v41.engine.room import check_room
from v41.errors import FaultError, InputError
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


def test_a_context_too_large_for_the_margin_is_refused_with_an_offload_that_fits(plan, monkeypatch):
    def check(plan, context_mib):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (BOX.gpu_bytes - context_mib * MIB, 0))
        check_room(plan, 3, torch.device("cuda", 3))

    check(plan, 1000)
    with pytest.raises(FaultError, match=r"cuda:3 has \d+ MiB too little free") as refusal:
        check(plan, 1500)
    check(plan_of(offload=float(str(refusal.value).rpartition("--offload ")[2])), 1700)


def test_the_reference_box_keeps_82_percent_resident(plan):
    assert plan.fits
    assert plan.resident_expert_fraction >= 0.82
    assert plan.gpu_bytes["resident experts"] == pytest.approx(plan.resident_expert_fraction * ROUTED_EXPERT_BYTES / 4)
    assert plan.gpu_bytes["drafter"] >= DRAFTER_FILE_BYTES / 4
    assert plan.gpu_bytes["KV"] < 170 * 524_288 + 64 * MIB
    assert plan.host_bytes["KV pool"] > 890 * 524_288 < plan.host_bytes["prefix cache"]
    assert plan.gpu_bytes["margin"] >= 256 * MIB
    assert BOX.gpu_bytes - GIB / 10 < sum(plan.gpu_bytes.values()) <= BOX.gpu_bytes
    assert sum(plan.host_bytes.values()) <= BOX.host_bytes
    assert len(plan.ranks[0].store.pools) == 8


def test_a_million_tokens_fit_and_the_prefix_cache_takes_only_what_is_left():
    longest = plan_of(machine=Machine(BOX.gpu_bytes, 42 * GIB), length=1_048_576, chunk=128)
    assert longest.fits
    assert 0 <= 42 * GIB - sum(longest.host_bytes.values()) < longest.pool.page_bytes


def test_a_short_prompt_borrows_little(plan):
    footprint = plan.ranks[0].footprint
    assert footprint.workspace_for(100) < footprint.workspace_for(8192) / 10


def test_a_plan_survives_json(plan):
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


def test_without_lending_the_longest_chunk_costs_residency(plan):
    kept = plan_of(chunk=16_384, lend_workspace=False)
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
    least = float(re.search(r"--offload ([\d.]+) or auto would fit", refused.problem)[1])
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
