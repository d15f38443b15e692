"""Where an expert lies changes no bit of the logits."""

import numpy as np
import pytest

from tests.engine.engines import decode_logits, prompt_logits, random_tokens, reference_engine, shim_engine
from v41.errors import FaultError
from v41.memory.experts.slots import largest_offload
from v41.memory.experts.trace import Prompt, TraceWriter, read_trace

LARGEST = None
PLACEMENTS = [
    (0.4, {}),
    (LARGEST, {}),
    (0.4, {"routed_prefill_max": 0}),
    (0.4, {"routed_prefill_max": 0, "stage_slots": 3}),
    (0.4, {"stage_ring": False}),
    (LARGEST, {"stage_slots": 1}),
    (0.4, {"lend_workspace": False}),
    (0.4, {"hc_window": 7, "empty_cache_tokens": 1, "engram_readers": 1, "act_programs": 3}),
    (LARGEST, {"hc_window": 0, "empty_cache_tokens": 0, "lend_workspace": False}),
]
CHUNK = 45


def two_requests(engine, checkpoint, lengths=(70, 9), reply=6, rows=(1, 3)):
    """The logits of two requests. The second prefill borrows slots from an expert cache that decoding has changed."""
    results = []
    for length, step in zip(lengths, rows, strict=True):
        tokens = random_tokens(checkpoint, length + reply, seed=length)
        results += [
            prompt_logits(engine, tokens[:length], CHUNK, length - 3),
            decode_logits(engine, tokens, length, step),
        ]
    assert np.isfinite(np.concatenate(results)).all()
    return np.concatenate(results)


@pytest.fixture(scope="module")
def resident(synth):
    return two_requests(reference_engine(synth, CHUNK), synth)


@pytest.mark.parametrize(("offload", "switches"), PLACEMENTS, ids=str)
def test_on_the_reference_backend(synth, resident, offload, switches):
    engine = reference_engine(synth, CHUNK, offload=offload or largest_offload(synth.geometry), **switches)
    assert np.array_equal(two_requests(engine, synth), resident)
    counters = engine.counters()
    assert min(counters[name] for name in ("expert_misses", "expert_write_backs", "staged_bytes", "lane_replies")) > 0


def test_on_the_kernels(synth):
    def run(**options):
        engine = shim_engine(synth, CHUNK, **options)
        return two_requests(engine, synth, lengths=(12, 4), reply=3), engine.counters()

    resident, _ = run()
    ours, counters = run(offload=0.6, stage_slots=5, routed_prefill_max=4, hc_window=5, act_programs=3)
    assert np.array_equal(ours, resident)
    assert counters["expert_misses"] > 0


def test_a_short_prompt_stages_only_what_it_routes_to(synth):
    def staged_bytes(**switches):
        engine = reference_engine(synth, CHUNK, offload=0.5, **switches)
        prompt_logits(engine, [3], CHUNK)
        return engine.counters()["staged_bytes"]

    assert 0 < staged_bytes() < staged_bytes(routed_prefill_max=0) / 2


@pytest.mark.parametrize("make_engine", [reference_engine, shim_engine])
def test_a_stalled_lane_fails_this_step_and_every_later_one(synth, monkeypatch, make_engine):
    monkeypatch.setattr("v41.memory.experts.lane.TIMEOUT_SECONDS", 0.2)
    engine = make_engine(synth, CHUNK, offload=largest_offload(synth.geometry))
    engine.experts.lane.stop()
    for _ in range(2):
        with pytest.raises(FaultError, match="did not answer a miss"):
            engine.decode([5, 6, 7], 0)


def test_the_recorded_trace_accounts_for_the_counters(synth, tmp_path):
    geometry, engine = synth.geometry, reference_engine(synth, CHUNK, offload=0.4)
    engine.experts.recorder = TraceWriter(
        tmp_path / "trace", geometry.layers, geometry.experts, geometry.experts_per_token
    )
    two_requests(engine, synth)
    engine.experts.recorder.close()
    events = read_trace(tmp_path / "trace").events
    assert [event.tokens for event in events if isinstance(event, Prompt)] == [70, 9]
    rounds = [event for event in events if not isinstance(event, Prompt)]
    counters = engine.counters()
    assert (
        sum(len(np.unique(layer)) for each in rounds for layer in each.picks)
        == counters["expert_hits"] + counters["expert_misses"]
    )
