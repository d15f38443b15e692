"""Where KV lies changes no bit, and a sequence resumes from a snapshot or from its rows alone."""

import numpy as np
import pytest
import torch

from tests.conformance_rule import position_errors
from tests.engine.engines import poison_kv, prompt_logits, random_tokens, reference_engine, shim_engine
from tests.memory.kv.runs import FEW_HEADS, FP16_KV, SMALL_RING, long_run
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import RELEASE, write_checkpoint
from v41.errors import FaultError
from v41.memory.kv.pages import Resume, pages_for
from v41.model.step import decoder_start, replay_start
from v41.ops.operands import Rounding
from v41.ops.reference.packing import pack, values_of
from v41.ops.reference.rounding import apply_rounding

SAME = 1e-12
LENGTH = 1300


@pytest.fixture(scope="module")
def small_window(tmp_path_factory):
    """A window of 16, so that replays and the skip begin far inside a short prompt."""
    return open_checkpoint(write_checkpoint(tmp_path_factory.mktemp("small_window"), FEW_HEADS))


@pytest.mark.parametrize("rounding", [Rounding.LATENT, Rounding.INDEX])
def test_packing_keeps_every_bit(rounding):
    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)) * torch.exp2(torch.arange(-44.0, 20))[:, None]
    x[3] = 0
    want = apply_rounding(x, rounding).half()
    assert torch.equal(values_of(pack(x, rounding), rounding).view(torch.int16), want.view(torch.int16))
    assert values_of(pack(x * torch.nan, rounding), rounding).isnan().all()


def test_packing_and_rings_change_no_bit(synth):
    tokens = random_tokens(synth, 1540)
    plain = long_run(reference_engine(synth, chunk=333, window_ring=False, **FP16_KV), tokens, 333)
    for switches in (SMALL_RING, {"kv_hot_positions": 777, "session_prefix": False}, {}):
        engine = poison_kv(reference_engine(synth, chunk=333, **switches))
        assert np.array_equal(long_run(engine, tokens, 333), plain)
        counts = engine.counters()
        assert (counts["kv_misses"] > 0, counts["kv_hits"] > 0) == (bool(switches), bool(switches))


def test_packing_changes_no_bit_in_the_kernels(small_window):
    tokens = random_tokens(small_window, 560)
    engine, plain = (shim_engine(small_window, 280, **switches) for switches in (SMALL_RING, FP16_KV))
    assert np.array_equal(long_run(engine, tokens, 280, 12), long_run(plain, tokens, 280, 12))
    assert engine.counters()["kv_misses"] > 0


class Conversation:
    """One prompt, read once in FP64, with snapshots along the way."""

    CHUNK = 301

    def __init__(self, checkpoint, **switches):
        self.engine = reference_engine(checkpoint, chunk=self.CHUNK, accum_dtype=torch.float64, **switches)
        self.tokens = random_tokens(checkpoint, LENGTH)
        self.pages = list(range(pages_for(LENGTH)))[::-1]
        self.snapshots = {}
        self._free = len(self.pages)
        self._snapshot_pages = self.engine.plan.pool.snapshot_pages
        self.cold = self.finish(Resume(), LENGTH - 1, saves=(903,))
        self.save(LENGTH - 1)

    def save(self, length):
        self.snapshots[length] = tuple(range(self._free, self._free + self._snapshot_pages))
        self._free += self._snapshot_pages
        self.engine.save_snapshot(length, self.snapshots[length])

    def finish(self, resume, last, saves=()):
        """The logits at `last`, after the device has forgotten everything."""
        engine = poison_kv(self.engine)
        engine.map_pages(self.pages)
        engine.resume(resume)
        for start in range(resume.start, last, self.CHUNK):
            stop = min(start + self.CHUNK, last)
            engine.prefill(self.tokens[:last], start, stop, last)
            if stop in saves:
                self.save(stop)
        return engine.decode(self.tokens[: last + 1], last).numpy().copy()


@pytest.fixture(scope="module", params=[SMALL_RING, {"packed_kv": False}], ids=["packed", "fp16"])
def conversation(request, small_window):
    return Conversation(small_window, **request.param)


def test_a_repeat_from_a_snapshot_has_the_same_bits(conversation):
    last = LENGTH - 1
    assert np.array_equal(
        conversation.finish(Resume(last, last, conversation.snapshots[last]), last), conversation.cold
    )


@pytest.mark.parametrize("rows", [903, 1000])
def test_a_snapshot_between_chunks_serves_the_rest_of_the_prompt(conversation, small_window, rows):
    assert decoder_start(small_window.geometry, LENGTH - 1) >= 903
    resumed = conversation.finish(Resume(903, rows, conversation.snapshots[903]), LENGTH - 1)
    assert position_errors(resumed, conversation.cold).max() < SAME


@pytest.mark.parametrize("rows", [900, LENGTH - 2])
def test_windows_are_rebuilt_from_rows_by_the_shortest_replay(conversation, small_window, rows):
    start = replay_start(small_window.geometry, rows, LENGTH - 1)
    assert rows - start <= 7 * 15
    assert position_errors(conversation.finish(Resume(start, rows), LENGTH - 1), conversation.cold).max() < SAME


def test_a_replay_is_at_most_5081_tokens():
    assert replay_start(RELEASE, 100_000, 100_000) == 100_001 - 5081
    assert replay_start(RELEASE, 100_000, 200_000) == 100_000 - 20 * 127


def test_a_new_sequence_on_the_same_pages_sees_nothing_of_the_last(small_window):
    first, second = random_tokens(small_window, 700), random_tokens(small_window, 700, seed=1)
    used = reference_engine(small_window, **SMALL_RING)
    long_run(used, first, 700, 12)
    assert np.array_equal(long_run(used, second, 700, 12), long_run(reference_engine(small_window), second, 700, 12))


def test_a_prefill_after_drafts_that_wrapped_round_the_hot_ring(small_window):
    tokens = random_tokens(small_window, 512)
    engine = reference_engine(small_window, **SMALL_RING)
    assert engine.model.kv.global_rows.ring_positions == len(tokens)
    engine.prefill(tokens, 0, 506, 0)
    before = engine.prefill(tokens, 506, 512, 0).clone()
    engine.decode([*tokens, 5, 6, 7, 8, 9], 511)
    assert torch.equal(engine.prefill(tokens, 506, 512, 0), before)


def test_a_pass_beyond_the_mapped_pages_is_a_fault(small_window):
    engine = reference_engine(small_window)
    engine.map_pages([3])
    with pytest.raises(FaultError, match="no page"):
        prompt_logits(engine, random_tokens(small_window, 300), 300, 299)
    with pytest.raises(ValueError, match="of the pool's"):
        engine.map_pages([engine.plan.pool.pages])
