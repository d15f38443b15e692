"""The engine on a GPU."""

import numpy as np
import pytest
import torch

from tests.conformance_rule import FP16, OUTLIER, PROMPTS, assert_conforms, position_errors
from tests.engine.engines import (
    decode_logits,
    golden_run,
    plan_for,
    poison_kv,
    prompt_logits,
    random_tokens,
    reference_engine,
)
from tests.memory.experts.test_offload import PLACEMENTS
from tests.memory.kv.runs import FP16_KV, long_run
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import release_shapes, write_checkpoint
from v41.comm.group import LoopbackGroup, ProcessGroup
from v41.engine.engine import Engine
from v41.errors import FaultError
from v41.memory.experts.slots import largest_offload
from v41.settings.switches import Switches

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def gpu_engine(checkpoint, group=None, chunk=301, length=2048, offload=0, **switches):
    group, switches = group or LoopbackGroup(GPU), Switches(**switches)
    engine = Engine.load(
        checkpoint, group, plan_for(checkpoint, group, True, chunk, length, offload, switches), switches
    )
    engine.warm_up()
    return poison_kv(engine)


@pytest.fixture(scope="module")
def tiny_engine(tiny):
    return gpu_engine(tiny)


@pytest.mark.parametrize("name", PROMPTS)
def test_the_goldens_are_met(tiny_engine, goldens, name):
    assert_conforms(goldens[name], *golden_run(tiny_engine, goldens[name], chunk=301), FP16)


@pytest.mark.parametrize("rows", [2, 5, 6])
def test_neither_graphs_nor_the_rows_in_a_step_change_a_bit(tiny, tiny_engine, goldens, rows):
    _, eager = golden_run(gpu_engine(tiny, cuda_graphs=False), goldens["p333"], chunk=301)
    assert np.array_equal(golden_run(tiny_engine, goldens["p333"], chunk=301, rows=rows)[1], eager)


@pytest.mark.parametrize(("offload", "switches"), PLACEMENTS, ids=str)
def test_where_an_expert_lies_changes_no_bit(tiny, tiny_engine, goldens, offload, switches):
    engine = gpu_engine(tiny, offload=offload or largest_offload(tiny.geometry), **switches)
    for ours, resident in zip(
        *(golden_run(each, goldens["p333"], 301, rows=2) for each in (engine, tiny_engine)), strict=True
    ):
        assert np.array_equal(ours, resident)
    assert engine.counters()["expert_misses"] > 0


def test_where_kv_lies_changes_no_bit(tiny):
    tokens, options = random_tokens(tiny, 9000), {"chunk": 1111, "length": 9000}
    plain = long_run(gpu_engine(tiny, window_ring=False, **FP16_KV, **options), tokens, 1111)
    for hot in (256, 777, 32768):
        engine = gpu_engine(tiny, kv_hot_positions=hot, **options)
        assert np.array_equal(long_run(engine, tokens, 1111), plain)
        assert (engine.counters()["kv_misses"] > 0) == (hot < 9000)


def test_a_stalled_lane_fails_the_step_instead_of_hanging(tiny, monkeypatch):
    monkeypatch.setattr("v41.memory.experts.lane.TIMEOUT_SECONDS", 1)
    engine = gpu_engine(tiny, offload=largest_offload(tiny.geometry))
    engine.experts.lane.stop()
    for _ in range(2):
        with pytest.raises(FaultError, match="did not answer"):
            engine.decode([5], 0)


def test_a_decode_step_launches_nothing_from_python_and_no_pass_allocates(tiny, goldens):
    tiny_engine = gpu_engine(tiny, offload=0.4)
    tokens, launched = goldens["p333"]["tokens"].tolist(), tiny_engine.model.ops.launcher.launched
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    prompt_logits(tiny_engine, tokens[:320], 301)
    before = launched.total()
    decode_logits(tiny_engine, tokens, 320, rows=4)
    assert launched.total() == before
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_nccl_collectives_are_captured(tiny, tiny_engine, goldens, tmp_path):
    """NCCL takes only one rank on a card, but even then the graph has to hold its calls."""
    group = ProcessGroup(f"file://{tmp_path}/rendezvous", 0, 1, GPU, nccl=True)
    engine = gpu_engine(tiny, group)
    try:
        ours = golden_run(engine, goldens["p7"], chunk=301)[1]
    finally:
        engine.close()
        group.close()
    assert np.array_equal(ours, golden_run(tiny_engine, goldens["p7"], chunk=301)[1])


@pytest.fixture(scope="module")
def release_layers(tmp_path_factory):
    """Five layers of the release's shapes, one in each role: 18 GB."""
    return open_checkpoint(write_checkpoint(tmp_path_factory.mktemp("release"), release_shapes()))


@pytest.mark.parametrize(("world_size", "length"), [(1, 1500), (4, 17_000)])
def test_layers_of_the_release_shapes_agree_with_the_reference(release_layers, world_size, length):
    """One rank's share. Past 16,384 tokens the candidates leave rows out."""
    group, chunk = LoopbackGroup(GPU, 0, world_size), 8191
    embedded = release_layers.geometry.vocab_size // world_size
    tokens = [token % embedded for token in random_tokens(release_layers, length + 36)]

    def run(engine):
        return prompt_logits(engine, tokens[:length], chunk, length - 200), decode_logits(
            engine, tokens, length, rows=6
        )

    ours = run(gpu_engine(release_layers, group, chunk, length=len(tokens), offload=0.2))
    reference = run(reference_engine(release_layers, chunk, group=group, length=len(tokens)))
    for path, errors in zip(("prefill", "decode"), map(position_errors, ours, reference), strict=True):
        print(f"{path}: median {np.median(errors):.4f}, {np.mean(errors > OUTLIER):.0%} above {OUTLIER}")
        assert np.median(errors) <= FP16.median
        assert np.mean(errors > OUTLIER) <= FP16.outlier_share
