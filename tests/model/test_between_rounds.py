"""Between two rounds the host writes and reads pinned memory, and leaves the device alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.model.engines import CPU, reference_engine
from tests.sampling.replies import reply_steps
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.formats import row_bytes
from v41.engine.inputs import StepInputs
from v41.engine.runner import Request, Runner
from v41.engine.sampling.options import SamplingOptions
from v41.memory.kv import SLOT, Span
from v41.memory.transfers import copy_now


@pytest.mark.parametrize("table_type", [Type.IQ4_NL, Type.Q8_0, Type.F16, Type.Q5_K], ids=lambda each: each.name)
def test_what_a_round_fetches_is_what_a_prefill_would_write(synth, table_type):
    geometry, columns, tokens = replace(synth.geometry, engram_head_dim=256), range(3), list(range(100, 120))
    checkpoint = replace(synth, geometry=geometry, engram_table=replace(synth.engram_table, type=table_type))
    posted, written = (StepInputs(checkpoint, columns, 6, CPU) for _ in range(2))
    for count in (6, 1, 5):
        shape = len(geometry.engram_layers), count, len(columns) * row_bytes(table_type, 256)
        blocks, positions = np.random.default_rng(count).integers(256, size=shape, dtype=np.uint8), range(9, 9 + count)
        posted.post(tokens, positions, blocks)
        copy_now(posted.fetches(count))
        written.write(tokens, Span(SLOT, positions), blocks)
        ours, theirs = (each.step(count, 20, None, (), count) for each in (posted, written))
        assert ours.tokens.tolist() == tokens[9 : 9 + count]
        assert (ours.rows.positions.tolist(), ours.rows.slots.tolist()) == (list(positions), [SLOT] * count)
        for our, their in zip(ours.engram_rows.values(), theirs.engram_rows.values(), strict=True):
            assert all(map(torch.equal, our.layout.planes(our.data), their.layout.planes(their.data)))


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

    def run_unseen(count):
        with _disable_current_modes():
            return run(count)

    monkeypatch.setattr(engine.rounds, "run", run_unseen)
    options = SamplingOptions(min_tokens=99, stop_tokens=(1,), allowed_tokens=tuple(range(1, 9)))
    runner = Runner(Request([5, 6, 7], options), engine, engine.model.group, tiny.geometry.vocab_size)
    reply_steps(runner, 1)
    with Operations() as operations:
        reply_steps(runner, 7, start=len(runner.tokens) - 1)
        counters = engine.counters()
    assert operations.names == []
    assert set(runner.tokens[3:]) <= set(range(2, 9))
    assert counters["kv_hits"] == engine.model.kv.global_rows.lookups[0] > 0
