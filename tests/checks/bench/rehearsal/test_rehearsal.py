"""The rehearsal at a tiny geometry: on the CPU, and on a GPU where there is one."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.engine.engines import CPU, plan_for
from tests.shim.launcher import ShimLauncher
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.reader import RankReader
from v41.checkpoint.release import release_checkpoint
from v41.checkpoint.synth import TINY, write_checkpoint
from v41.checks.bench.cache.routing import RoutingSource
from v41.checks.bench.kv import time_kv
from v41.checks.bench.rehearsal.conversation import Text
from v41.checks.bench.rehearsal.memory import CardWatch, left_out
from v41.checks.bench.rehearsal.run import rehearse
from v41.checks.bench.rehearsal.timeline import Overlap, read_overlap
from v41.checks.bench.rehearsal.top_k import checking_top_k
from v41.checks.dummy.routing import Script, scripted_ops
from v41.checks.dummy.weights import RepeatedWeights, engram_stand_in, with_engram_stand_in
from v41.cli.bench import kv as bench_kv
from v41.cli.bench.rehearsal import as_json, as_text
from v41.comm.group import LoopbackGroup
from v41.engine.engine import Engine
from v41.errors import FaultError, InputError
from v41.memory.experts.trace import TraceWriter, read_trace
from v41.ops.operands import Rows
from v41.ops.reference.backend import ReferenceOps
from v41.settings.switches import Switches

GEOMETRY = replace(TINY, experts=24)
CHUNK, LENGTH, GIB = 16, 256, 1 << 30


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_checkpoint(tmp_path_factory.mktemp("rehearsal"), GEOMETRY, drafter=True))


def rank_plan(checkpoint, kernels, drafter=None):
    return plan_for(checkpoint, LoopbackGroup(CPU, 0, 4), kernels, CHUNK, LENGTH, 0.4, Switches(), drafter)


@pytest.fixture(scope="module")
def gpu_plan(checkpoint):
    return rank_plan(checkpoint, kernels=True)


def test_a_prompt_has_about_as_many_new_engram_rows_as_real_text():
    rows = release_checkpoint().engram_hash.rows(Text(range(32_320), seed=0).passage(2048), 0, 2048)
    assert 21 < len(np.unique(rows)) / 2048 < 26  # the row cache finds a few more in a small table


def test_a_ranks_engram_stand_in_has_rows_in_its_own_columns(checkpoint, tmp_path):
    with engram_stand_in(checkpoint, tmp_path, 100, range(6, 12)) as path:
        stand_in = with_engram_stand_in(checkpoint, path, 100)
        rows = np.fromfile(path, np.uint8).reshape(stand_in.engram_table.rows, -1).any(axis=1)
    primes = stand_in.engram_hash.primes
    own = np.broadcast_to(np.isin(range(primes.shape[1]), range(6, 12)), primes.shape)
    assert np.array_equal(rows, own.repeat(primes.ravel()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_rehearsal_runs_and_reports(checkpoint, device, tmp_path, monkeypatch):
    monkeypatch.setattr("v41.checks.dummy.routing.EARLIER_ROUNDS", 20)
    device, timeline = torch.device(device), tmp_path / "timeline.json"
    on_gpu = device.type == "cuda"
    monkeypatch.setattr("v41.checks.bench.rehearsal.run.SHALLOW_TOKENS", 4)
    monkeypatch.setattr("v41.checks.bench.rehearsal.run.WARM_ROUNDS", 1)
    drafter = open_drafter(find_drafter(checkpoint.path), GEOMETRY, checkpoint.vocabulary)
    plan = rank_plan(checkpoint, on_gpu, drafter)
    options = {"card_bytes": 1024 * GIB, "tokens": 20, "rounds": 3, "timeline": timeline, "engram_buckets": 1000}
    result = rehearse(checkpoint, plan, Switches(), device, drafter=drafter, **options)

    assert result.prefill.misses == 0 < result.prefill.expert_bytes_in
    assert result.decode.misses > 0
    assert result.warm_round_ms.keys() == {4, 20}
    assert result.top_k.wrong == 0 < result.top_k.choices
    assert result.decode.expert_bytes_in >= result.decode.misses * min(plan.ranks[0].store.expert_bytes)
    rows_a_token = GEOMETRY.engram_columns * len(GEOMETRY.engram_layers) // 4
    assert 0 < result.prefill.engram_reads <= 20 * rows_a_token
    assert result.peaks["host"].measured_bytes > plan.ranks[0].store.host_bytes
    assert result.within_card is (True if on_gpu else None)
    assert (result.overlap is not None) == on_gpu
    assert json.loads(timeline.read_text())["traceEvents"]
    assert json.loads(as_json(result))["decode"]["misses"] == result.decode.misses
    assert "SYNTHETIC" in as_text(result)
    too_large = as_text(replace(result, within_card=False, overlap=Overlap(10, 4, 0.25)))
    assert "EXCEEDED" in too_large
    assert "25.0% of 4 ms" in too_large


def test_a_run_longer_than_the_context_is_refused(checkpoint, gpu_plan):
    with pytest.raises(InputError, match="257 tokens"):
        rehearse(checkpoint, gpu_plan, Switches(), CPU, card_bytes=GIB, tokens=5, rounds=1)


def test_the_top_k_check_sees_a_tie_broken_the_wrong_way():
    class PrefersLater(ReferenceOps):
        def select_rows(self, scores, rows, ratio, candidates, out):
            super().select_rows(scores + 1e-6 * torch.arange(scores.shape[1]), rows, ratio, candidates, out)

    ops, position = PrefersLater(GEOMETRY, CPU), torch.tensor([999], dtype=torch.int32)
    scores, out = 2000 - torch.arange(1000.0)[None] / 100, torch.empty(1, 16, dtype=torch.int32)
    with checking_top_k(ops, CPU) as check:
        ops.select_rows(scores, Rows(position, position * 0, 1000), 1, None, out)
    assert (check.choices, check.wrong) == (2, 1)


def test_the_kv_benchmark_moves_every_row():
    timings = time_kv(ReferenceOps(GEOMETRY, CPU), GEOMETRY, CPU, 1000, 1, Switches(kv_hot_positions=256))
    rows = sum(1000 // GEOMETRY.compress_ratios[layer] for layer in GEOMETRY.kv_source_layers)
    assert timings.row_bytes == rows * (288 + 68)
    assert timings.restored_bytes > rows * 68 + 2 * GEOMETRY.layers * 127 * 1024
    assert json.loads(bench_kv.as_json(timings, "CPU"))["inward_ratio"] > 0
    assert "1,000 tokens" in bench_kv.as_text(timings, "CPU")


@pytest.mark.parametrize("shard_tokens", [0, 8])
def test_the_kernels_route_as_the_script_says(checkpoint, gpu_plan, shard_tokens, tmp_path):
    shape = GEOMETRY.layers, GEOMETRY.experts, GEOMETRY.experts_per_token
    picks, script = RoutingSource(*shape, seed=0).conversation(0, 10), Script(GEOMETRY, CHUNK, CPU)
    ops = scripted_ops(script, GEOMETRY, CPU, ShimLauncher(), Switches())
    weights = RepeatedWeights.of_model(checkpoint, 0, 4, down_rows=True)
    engine = Engine(checkpoint, weights, LoopbackGroup(CPU, 0, 4), ops, gpu_plan, Switches(shard_tokens=shard_tokens))
    engine.experts.recorder = recorder = TraceWriter(tmp_path / "trace", *shape)
    script.write(picks[:, :8])
    engine.prefill(range(8), 0, 8, logits_from=7)
    script.write(picks[:, 8:])
    logits = engine.decode(range(10), 8)
    engine.close()
    recorder.close()

    prompt, decoded = read_trace(tmp_path / "trace").events
    assert logits.isfinite().all()
    assert logits.std() > 0
    np.testing.assert_array_equal(decoded.picks, np.sort(picks[:, 8:]))
    assert len(prompt.tail[-1]) < len(prompt.tail[0])
    for layer, tail in enumerate(prompt.tail):
        np.testing.assert_array_equal(tail, np.sort(picks[layer, 8 - len(tail) : 8]))


@pytest.mark.parametrize("down_rows", [True, False])
def test_repeated_weights_have_the_shape_and_size_of_stored_ones(checkpoint, down_rows):
    made = RepeatedWeights.of_model(checkpoint, 1, 4, down_rows)
    with RankReader(checkpoint, 1, 4, down_rows=down_rows) as stored:
        for name in (name for name in made.slices if not name.startswith("blk.") or name.startswith("blk.1.")):
            ours, theirs = (
                source.experts(name, range(3)).floats() if "_exps" in name else source.floats(name)
                for source in (made, stored)
            )
            assert ours.shape == theirs.shape, name
            assert 0.2 < np.linalg.norm(ours) / np.linalg.norm(theirs) < 5, name


def test_overlap_is_the_share_of_inward_copy_time_beside_any_kernel(tmp_path):
    def event(category, name, start, stop):
        return {"cat": category, "name": name, "ts": 1000 * start, "dur": 1000 * (stop - start)}

    kernels = [event("kernel", "a", 0, 4), event("kernel", "b", 1, 2), event("kernel", "c", 9, 20)]
    copies = [event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", *span) for span in ((2, 7), (6, 10))]
    others = [event("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 10, 30), {"name": "process_name", "ph": "M"}]
    path = tmp_path / "timeline.json"
    path.write_text(json.dumps({"traceEvents": kernels + copies + others}))
    assert read_overlap(path) == Overlap(kernel_ms=15, copy_ms=8, hidden_share=3 / 8)
    path.write_text(json.dumps({"traceEvents": kernels + others}))
    assert read_overlap(path) is None


def test_the_card_is_compared_with_the_items_that_are_held(gpu_plan, monkeypatch):
    card, caps = {"free": 70 * GIB, "reserved": 6 * GIB}, []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card["free"], 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: card["reserved"])
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: 9 * GIB)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 8 * GIB)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, device: caps.append(share))
    watch = CardWatch(gpu_plan, CPU, 20 * GIB)
    watch.sample()
    card["reserved"] += GIB
    watch.sample()

    driver, tensors = watch.peaks().values()
    assert (driver.measured_bytes, tensors.measured_bytes, caps) == (13 * GIB, 8 * GIB, [0.25])
    assert driver.planned_bytes | left_out(gpu_plan) == gpu_plan.gpu_bytes
    assert "margin" not in driver.planned_bytes
    assert driver.planned_bytes.keys() - tensors.planned_bytes.keys() == {"context, NCCL and graphs", "page tables"}
    card["free"] = 1
    with pytest.raises(FaultError, match="are free"):
        CardWatch(gpu_plan, CPU, 20 * GIB)
