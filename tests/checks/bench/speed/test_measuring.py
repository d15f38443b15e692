"""The benchmark from end to end, with a tiny model."""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.engine.engines import CPU, plan_for
from tests.ops.rigs import KernelRig
from tests.shim.launcher import ShimLauncher
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY, write_checkpoint
from v41.checks.bench.rehearsal.rank import lone_rank
from v41.checks.bench.rehearsal.timeline import Activity
from v41.checks.bench.speed.launches import count_launches
from v41.checks.bench.speed.model import ModelRows, Sizes
from v41.checks.bench.speed.observing import observing
from v41.checks.bench.speed.result import Part, Result, read_results
from v41.checks.bench.speed.run import Benchmark
from v41.checks.bench.speed.tables import render, speed_blocks
from v41.checks.bench.speed.work import WorkCounter
from v41.checks.selftest.ops import gpu
from v41.comm.group import LoopbackGroup
from v41.memory.engram.reader import EngramReader
from v41.model.transformer import Transformer
from v41.ops.reference.backend import ReferenceOps
from v41.ops.toolchain.driver import DriverLauncher
from v41.ops.toolchain.launcher import DryLauncher
from v41.ops.workspace import StackWorkspace
from v41.settings.switches import Switches

GEOMETRY = replace(TINY, experts=24)
CHUNK = 16
SIZES = Sizes(8, 32, 48, (9,), turns=1, warm_up_rounds=2, rounds=2, fresh_rounds=2, profiled_rounds=1)
MODEL_PARTS = set(Part) - {Part.EXPERTS, Part.DENSE, Part.HOST}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path_factory.mktemp("speed"), GEOMETRY, drafter=True))
    drafter = open_drafter(find_drafter(checkpoint.path), GEOMETRY, checkpoint.vocabulary)

    def load(launcher=None):
        plan = plan_for(
            checkpoint, LoopbackGroup(CPU, 0, 4), launcher is not None, CHUNK, 256, 0.4, Switches(), drafter, slots=2
        )
        return lone_rank(checkpoint, plan, Switches(), launcher.device if launcher else CPU, launcher, drafter, 1000)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("v41.checks.dummy.routing.EARLIER_ROUNDS", 20)
        yield load


def check_model_rows(result, timeline):
    assert result.failed == {}
    targets = {row.name: row.target for row in result.rows if row.target}
    assert targets.items() >= {("round.warm", 5.2), ("prefill.gpu", 3.3), ("prefill.bytes", 80), ("launches", 20)}
    assert targets.keys() >= {"prefill.received", "prefill.overlapped", "miss", "longest.ratio", "batch.ratio"}
    for prefill, name, whole, scale in (
        (result.prefills[0], "follow_up.9", "follow_up.9", 1e3),
        (result.prefills[2], "prefill", "prefill.wall", 1),
    ):
        waits, rest = result.row(f"{name}.disk"), result.row(f"{name}.own")
        assert waits.median + rest.median == pytest.approx(result.row(whole).median)
        assert (waits.median, rest.median) == pytest.approx(
            (scale * prefill.disk_wait_seconds, scale * prefill.own_seconds)
        )
        assert waits.note.startswith(f"{prefill.engram_reads} reads")
    # The projection gets the bytes of the turn that the row reports, and not those of the later, profiled one.
    assert result.row("follow_up.9.bytes").median * 1e9 == pytest.approx(4 * result.prefills[0].inward_bytes)
    assert result.row("follow_up.9.bytes").median > 0
    assert result.round.fresh_misses > 0
    assert all(result.row(name).note.endswith(" 0 reads of the disk") for name in ("miss", "round.warm"))
    assert [prefill.tokens for prefill in result.prefills] == [9, 8, 32, 48]
    flops = [prefill.work.flops for prefill in result.prefills[1:]]
    assert flops == sorted(set(flops))
    names = Counter(event.get("name") for event in json.loads(timeline.read_text())["traceEvents"])
    assert all(names[f"layer {layer}"] >= 2 for layer in range(GEOMETRY.layers))
    assert min(names[name] for name in ("drafter layer 0", "attend", "tile_up", "sample", "all_reduce")) > 0


def test_every_row_of_the_model_is_measured_from_one_load(load, tmp_path, monkeypatch):
    one_kernel = Activity([("void at::native::fill<4>(int)", (0, 1500)), ("attend", (1000, 4000))], [])
    monkeypatch.setattr("v41.checks.bench.speed.breakdown.read_activity", lambda path: one_kernel)
    monkeypatch.setattr("v41.checks.bench.speed.breakdown.record_timeline", lambda work, device, path: work())
    counters = EngramReader.counters

    def with_a_wait_for_each_read(reader):  # whether a chunk really waits is a race
        counts = counters(reader)
        return counts | {"prefill_engram_wait_seconds": 1e-6 * counts["engram_reads"]}

    monkeypatch.setattr(EngramReader, "counters", with_a_wait_for_each_read)
    benchmark, timeline, unwrapped = Benchmark(print), tmp_path / "timeline.json", Transformer.run_layers
    benchmark.measure_card(KernelRig(DryLauncher()), load, MODEL_PARTS, timeline, SIZES)
    result = benchmark.result

    check_model_rows(result, timeline)
    assert Transformer.run_layers is unwrapped
    assert result.row("prefill.disk").median == pytest.approx(1e-6 * result.prefills[2].engram_reads)
    assert result.row("follow_up.9.disk").median > 0
    assert result.row("prefill.gpu").median == pytest.approx(2 * 4e-3)  # two chunks, whose kernels overlap
    assert result.row("longest.ratio").median == pytest.approx(3 / 2)
    kernels = [(each.name, each.launches, each.ms) for each in result.breakdowns["32 tokens prefill"]]
    assert kernels == [("attend", 2, pytest.approx(6)), ("torch fill", 2, pytest.approx(3))]
    (tmp_path / "speed.json").write_text(result.model_dump_json())
    assert read_results([tmp_path / "speed.json"]) == result


@pytest.mark.gpu
def test_every_row_of_the_model_is_measured_on_a_gpu(load, tmp_path):
    benchmark, timeline, rig = Benchmark(print), tmp_path / "timeline.json", next(gpu.visible_rigs())
    benchmark.measure_card(rig, lambda: load(DriverLauncher(rig.device)), MODEL_PARTS, timeline, SIZES)
    check_model_rows(benchmark.result, timeline)
    seen = sum(kernel.launches for kernel in benchmark.result.breakdowns["a warm round"])
    assert seen - GEOMETRY.layers == pytest.approx(benchmark.result.launches.in_round, abs=10)


def test_launches_count_kernels_collectives_and_torchs_own(load, monkeypatch):
    launcher = ShimLauncher()
    with load(launcher) as rank:
        run = launcher._run  # only the lane's kernels, for which its thread waits
        monkeypatch.setattr(
            launcher, "_run", lambda kernel, *rest: kernel.unit.file_name == "lane.cu" and run(kernel, *rest)
        )
        conversation = rank.conversation(0)
        plain = count_launches(rank, next(conversation.rounds(1, eager=True)))
        route = type(rank.engine.model.ops).route

        def wasteful(ops, logits, *rest):
            return route(ops, logits.mul_(1).view(logits.shape), *rest)

        monkeypatch.setattr(type(rank.engine.model.ops), "route", wasteful)
        more = count_launches(rank, next(conversation.rounds(1, eager=True)))
    print(plain)
    assert more.by_layer == [count + 1 for count in plain.by_layer]
    assert len(plain.by_layer) == GEOMETRY.layers
    assert (plain.median_layer["all_reduce"], plain.median_layer["gather_columns"]) == (1, 2)
    assert (
        not {"torch scatter_", "torch copy_"} & plain.median_layer.keys()
    )  # neither the scripted routing's nor a gather's
    assert plain.in_round > sum(plain.by_layer) > 10 * GEOMETRY.layers


def test_the_long_prompt_is_also_profiled_without_cublas(tmp_path, monkeypatch):
    ops, seen = KernelRig(DryLauncher()).ops(GEOMETRY, StackWorkspace()), []
    ops.uses_cublas = True
    rank = Mock(folder=tmp_path, **{"engine.model.ops": ops, "engine.plan.ranks": range(4)})
    rank.conversation.return_value.chunks.return_value = [lambda: seen.append(ops.uses_cublas)] * 2
    monkeypatch.setattr("v41.checks.bench.speed.breakdown.read_activity", lambda _: Activity([("a", (0, 5e5))], []))
    monkeypatch.setattr("v41.checks.bench.speed.breakdown.record_timeline", lambda work, device, path: work())
    (row,) = ModelRows(rank, None, Result(), SIZES).prompt_without_cublas()
    assert (row.median, seen, ops.uses_cublas) == (1, [False, False], True)


def test_a_collective_is_overlapped_only_if_an_op_comes_before_its_wait():
    group, ops, counter = LoopbackGroup(CPU, 0, 4), ReferenceOps(GEOMETRY, CPU), WorkCounter(ranks=4)
    with observing(SimpleNamespace(ops=ops, group=group), counter):
        beside = group.start_reduce_scatter(torch.zeros(400, dtype=torch.uint8))
        group.all_reduce(torch.zeros(4, dtype=torch.uint8))
        ops.route(torch.zeros(1, GEOMETRY.experts), torch.zeros(GEOMETRY.experts))
        alone = group.start_reduce_scatter(torch.zeros(40, dtype=torch.uint8))
        beside()
        alone()
    assert (counter.work.received_bytes, counter.work.overlapped_bytes) == (336, 300)


def test_a_failing_part_loses_no_other(monkeypatch):
    def no_memory():
        raise torch.OutOfMemoryError("the card is full")

    monkeypatch.setattr("v41.checks.bench.speed.kernels.RoutedLayer", None)
    benchmark = Benchmark(print)
    benchmark.measure_card(KernelRig(DryLauncher()), no_memory, set(Part), None, SIZES)
    assert benchmark.result.failed.keys() == {"experts", "model"}
    assert len(benchmark.result.rows) == 4
    assert "FAILED model: OutOfMemoryError: the card is full" in render(speed_blocks(benchmark.result), markdown=True)
