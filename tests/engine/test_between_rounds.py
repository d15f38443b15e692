"""Between two rounds the host writes and reads pinned memory, and leaves the device alone."""

import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.engine.engines import CPU, reference_engine
from tests.engine.sampling.replies import reply_steps, runner_with
from tests.engine.test_on_gpu import gpu_engine
from tests.shim.launcher import ShimLauncher
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.formats import row_bytes
from v41.checkpoint.synth import TINY
from v41.engine.inputs import RoundPart, StepInputs
from v41.engine.runner import Request
from v41.engine.sampling.options import SamplingOptions
from v41.errors import FaultError
from v41.memory.engram.chunk import fill
from v41.memory.engram.row_file import RowFile
from v41.memory.kv.windows import Span
from v41.memory.transfers import copy_now
from v41.model.step import run_to_end
from v41.ops.cuda.backend import CudaOps
from v41.ops.reference.backend import ReferenceOps
from v41.ops.workspace import HeapWorkspace

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
SLOT = 2
ENGINES = {"reference": reference_engine, "gpu": gpu_engine}


@pytest.mark.parametrize("table_type", [Type.IQ4_NL, Type.Q8_0, Type.F16, Type.Q5_K], ids=lambda each: each.name)
def test_what_a_round_fetches_is_what_a_prefill_would_write(synth, table_type):
    geometry, columns, tokens = replace(synth.geometry, engram_head_dim=256), range(3), list(range(100, 120))
    checkpoint = replace(synth, geometry=geometry, engram_table=replace(synth.engram_table, type=table_type))
    posted, written = (StepInputs(checkpoint, columns, 6, CPU) for _ in range(2))
    for count in (6, 1, 5):
        shape = len(geometry.engram_layers), count, len(columns) * row_bytes(table_type, 256)
        blocks, positions = np.random.default_rng(count).integers(256, size=shape, dtype=np.uint8), range(9, 9 + count)
        posted.post([RoundPart(SLOT, tokens[: positions.stop], positions.start)])
        for index, of_layer in enumerate(blocks):
            posted.round_engram.take(index, of_layer)
        ops = ReferenceOps(geometry, CPU)
        ours, fetches = posted.round_step(ops, count, 20)
        copy_now(fetches)
        theirs = written.chunk_step(ops, Span(SLOT, positions), tokens, (), count)
        for rows, of_layer in zip(theirs.engram_rows.values(), blocks, strict=True):
            fill(rows, of_layer)
        for layer, rows in ours.engram_rows.items():
            ours.fetch_engram(layer, rows)
        assert ours.tokens.tolist() == tokens[9 : 9 + count]
        assert (ours.rows.positions.tolist(), ours.rows.slots.tolist()) == (list(positions), [SLOT] * count)
        for our, their in zip(ours.engram_rows.values(), theirs.engram_rows.values(), strict=True):
            assert all(map(torch.equal, our.layout.planes(our.data), their.layout.planes(their.data)))


def after(seconds, work):
    def delayed(*arguments):
        time.sleep(seconds)
        return work(*arguments)

    return delayed


@pytest.mark.parametrize("backend", ["reference", "shim"])
def test_a_copy_takes_what_is_there_once_it_is_ready(backend):
    ops = ReferenceOps(TINY, CPU) if backend == "reference" else CudaOps(TINY, ShimLauncher(), HeapWorkspace(CPU))
    target, source, ready = (torch.zeros(words, dtype=torch.int32) for words in (1500, 1500, 1))
    waited = torch.zeros(1, dtype=torch.int64)
    ops.copy_when_ready(target, source, ready + 1, 0, waited)  # loads the kernel
    threading.Timer(0.3, lambda: (source.fill_(7), ready.fill_(1))).start()
    ops.copy_when_ready(target, source, ready, 60 * 10**9, waited)
    assert target.tolist() == [7] * 1500
    assert waited > 0


@pytest.mark.parametrize("backend", ["reference", GPU])
def test_a_round_waits_for_late_engram_rows_and_fails_with_their_reader(synth, backend, monkeypatch):
    with closing(ENGINES[backend](synth, chunk=8)) as engine:
        engine.expect_round([RoundPart(0, [7], 0)])  # and another comes
        expected = engine.decode([5], 0).cpu().clone()
        engine.decode([6], 0)
        waited = engine.counters()["round_engram_wait_seconds"]
        monkeypatch.setattr(RowFile, "gather", after(0.5, RowFile.gather))
        assert torch.equal(engine.decode([5], 0).cpu(), expected)
        assert engine.counters()["round_engram_wait_seconds"] > waited

        def failing_gather(file, offsets):
            raise FaultError("the planted failure")

        monkeypatch.setattr(RowFile, "gather", failing_gather)
        with pytest.raises(FaultError, match="the planted failure"):
            engine.decode([5], 0)


@pytest.mark.parametrize("backend", ["reference", GPU])
def test_a_chunk_runs_up_to_its_late_engram_rows_and_fails_with_their_reader(synth, backend, monkeypatch):
    gather, allowed, tokens = RowFile.gather, threading.Semaphore(0), list(range(5, 13))
    with closing(ENGINES[backend](synth, chunk=8)) as engine:
        expected = engine.prefill(tokens, 0, 8, 0).cpu().clone()
        monkeypatch.setattr(RowFile, "gather", lambda *arguments: allowed.acquire(timeout=60) and gather(*arguments))
        chunk, before = engine.start_prefill(tokens, 0, 8, 0), engine.counters()["token_layers"]
        for layer in synth.geometry.engram_layers:
            while engine.counters()["token_layers"] - before < 8 * layer:
                next(chunk)
            assert [next(chunk), next(chunk)] == [True, True]
            allowed.release()
        assert torch.equal(run_to_end(chunk).cpu(), expected)

        def failing_gather(file, offsets):
            raise FaultError("the planted failure")

        monkeypatch.setattr(RowFile, "gather", failing_gather)
        with pytest.raises(FaultError, match="the planted failure"):
            engine.prefill(tokens, 0, 8, 0)


@pytest.mark.parametrize("backend", ["reference", GPU])
def test_a_silent_disk_fails_the_round_instead_of_hanging(synth, backend, monkeypatch):
    monkeypatch.setattr("v41.memory.engram.round.TIMEOUT_SECONDS", 0.5)
    answer = threading.Event()
    with closing(ENGINES[backend](synth, chunk=8)) as engine:
        monkeypatch.setattr(RowFile, "gather", lambda *_: answer.wait(timeout=60))
        with pytest.raises(FaultError, match=r"waited 0\.5 s for rows of the Engram table"):
            engine.decode([5], 0)
        answer.set()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


def test_torch_does_nothing_between_rounds(tiny, tiny_drafters, monkeypatch):
    drafter = open_drafter(tiny_drafters["gguf"], tiny.geometry, tiny.vocabulary)
    engine = reference_engine(tiny, 8, drafter=drafter, packed_kv=True, kv_hot_positions=256)
    run = engine.rounds.run

    def run_unseen(*shape):
        with _disable_current_modes():
            return run(*shape)

    monkeypatch.setattr(engine.rounds, "run", run_unseen)
    options = SamplingOptions(min_tokens=99, stop_tokens=(1,), allowed_tokens=tuple(range(1, 9)))
    runner = runner_with(engine, Request([5, 6, 7], options))
    reply_steps(runner, 1)
    with Operations() as operations:
        reply_steps(runner, 7, start=len(runner.tokens(0)) - 1, ahead=True)
        counters = engine.counters()
    assert operations.names == []
    assert set(runner.tokens(0)[3:]) <= set(range(2, 9))
    runner.remove(0)
    assert 0 < counters["kv_hits"] < engine.counters()["kv_hits"] == engine.model.kv.global_rows.lookups[0] > 0
