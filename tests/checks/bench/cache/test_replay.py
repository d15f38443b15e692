"""The baseline policies against slow but obvious versions, the replay against a real engine, and v41's policy."""

from collections import OrderedDict
from functools import cache
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.engines import ALONE, plan_for, random_tokens, reference_engine
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY, release_shapes
from v41.checks.bench.cache import replay
from v41.checks.bench.cache.rivals import belady_misses, per_layer_lru_misses, used_ids
from v41.checks.bench.cache.workload import synthetic_trace
from v41.memory.experts.placement import Placement
from v41.memory.experts.slots import SizeClass, StorePlan, plan_store
from v41.memory.experts.trace import Prompt, Round, TraceWriter, read_trace
from v41.settings.switches import Switches


def random_rounds(seed, count, layers, experts, picks):
    return [
        used_ids(each, experts)
        for each in np.random.default_rng(seed).integers(experts, size=(count, layers, 1, picks))
    ]


def one_size_class(layers, experts, slots):
    return StorePlan(
        (16,) * layers, experts, 2, (SizeClass(tuple(range(layers)), 16, slots, layers * experts),), 0, 0, 0
    )


@pytest.mark.parametrize("slots", [4, 7, 10])
def test_the_lru_misses_as_a_queue_would(slots):
    rounds, expected = random_rounds(slots, 200, layers=3, experts=10, picks=4), []
    queues = [OrderedDict.fromkeys(reversed(range(slots))) for _ in range(3)]
    for ids in rounds:
        used = [divmod(each, 10) for each in ids[::-1].tolist()]
        expected.append(sum(expert not in queues[layer] for layer, expert in used))
        for layer, expert in used:
            queues[layer][expert] = None
            queues[layer].move_to_end(expert)
        for queue in queues:
            while len(queue) > slots:
                queue.popitem(last=False)
    assert per_layer_lru_misses(rounds, 3, 10, slots).tolist() == expected


@pytest.mark.parametrize("seed", range(6))
def test_belady_misses_as_few_as_an_exhaustive_search(seed):
    rounds, plan = random_rounds(seed, 12, layers=2, experts=4, picks=2), one_size_class(2, 4, slots=4)
    needs = [frozenset(ids[ids // 4 == layer].tolist()) for ids in rounds for layer in range(2)]

    @cache
    def fewest(step, held):
        if step == len(needs):
            return 0
        need = needs[step]
        choices = combinations(held - need, len(held) - len(need))
        return len(need - held) + min(fewest(step + 1, need.union(kept)) for kept in choices)

    assert belady_misses(rounds, plan).sum() == fewest(0, frozenset({0, 1, 4, 5})) > 0


def test_a_replay_repeats_what_the_recording_engine_did(synth_dir, tmp_path, monkeypatch):
    checkpoint, chunk, length, offload = open_checkpoint(synth_dir), 8, 64, 0.3
    engine, tokens = reference_engine(checkpoint, chunk, length=length, offload=offload), random_tokens(checkpoint, 20)
    engine.experts.recorder = TraceWriter(tmp_path / "trace", TINY.layers, TINY.experts, TINY.experts_per_token)
    engine.prefill(tokens[:10], 0, 8, logits_from=9)
    engine.prefill(tokens[:10], 8, 10, logits_from=9)
    for start in range(10, 20, 2):
        engine.decode(tokens[: start + 2], start)
    counts, scores = engine.counters(), engine.experts.scores()
    engine.experts.recorder.close()
    engine.close()

    monkeypatch.setattr(replay, "WARM_UP_SHARE", 0)
    trace = read_trace(tmp_path / "trace")
    again = replay.Replay(TINY, plan_for(checkpoint, ALONE, False, chunk, length, offload, Switches()), Switches())
    ours = again.compare(trace).ours
    live = [counts[f"expert_{name}"] / 5 for name in ("misses", "admissions", "write_backs")]
    assert [ours.misses, ours.background_loads, ours.write_backs] == live
    assert all(live)
    np.testing.assert_array_equal(again.profile(trace), scores)


def test_a_synthetic_trace_has_the_rounds_asked_for_between_prompts():
    events = synthetic_trace(release_shapes(), 700, seed=3).events
    rounds = [event for event in events if isinstance(event, Round)]
    assert isinstance(events[0], Prompt)
    assert len(events) - 2 > len(rounds) == 700
    assert {event.picks.shape for event in rounds} == {(5, 6, 6)}


def test_the_policy_lies_between_lru_and_the_optimum():
    geometry = release_shapes()
    expert_bytes = (1024,) * geometry.layers
    store = plan_store(geometry, expert_bytes, 0.18, prefill_bytes=80 * 1024, stage_slots=16)
    footprint = SimpleNamespace(
        expert_bytes=expert_bytes, decode_bytes=0, workspace_for=lambda tokens: 10 * min(tokens, 8192)
    )
    plan = SimpleNamespace(chunk=8192, sequences=1, ranks=[SimpleNamespace(footprint=footprint, store=store)])
    report = replay.Replay(geometry, plan, Switches()).compare(synthetic_trace(geometry, 2000, seed=3))
    for caches in (report.baseline, report.ours):
        assert caches.belady_misses < caches.misses + caches.background_loads
        assert caches.misses < 0.9 * caches.lru_misses
    ratios = report.ratios()
    assert ratios["gain"] == pytest.approx(ratios["gain_from_residency"] * ratios["gain_from_policy"])


def route(placement, picks, rounds):
    for _ in range(rounds):
        placement.route(0, picks)


def test_an_expert_counts_once_a_round():
    placement = Placement(one_size_class(1, 4, slots=4))
    route(placement, [0, 0, 0, 1], rounds=5)
    assert placement.scores[0, 0] == placement.scores[0, 1] > placement.scores[0, 2]


def test_habit_outlasts_recent_use_but_yields_to_it():
    placement = Placement(one_size_class(1, 4, slots=4))
    route(placement, [0], rounds=1000)
    route(placement, [1], rounds=500)
    route(placement, [2], rounds=1)
    route(placement, [1], rounds=200)
    route(placement, [3], rounds=3)
    long_used, _, used_once_since, used_now = placement.scores[0]
    assert used_once_since < long_used < used_now


def test_a_prompt_weakens_what_came_before_it():
    placement = Placement(one_size_class(1, 4, slots=4))
    route(placement, [0], rounds=6)
    placement.end_prompt(0, [1, 1])
    assert 0 < placement.scores[0, 0] < placement.scores[0, 1]


def test_a_profile_keeps_its_order_through_later_rounds():
    profile = np.array([[0, 0.3, 5, 1e30, 0]], dtype=np.float32)
    placement = Placement(one_size_class(1, 5, slots=5), profile)
    np.testing.assert_array_equal(placement.scores, profile)
    route(placement, [4], rounds=500)
    assert (np.diff(placement.scores[0, :4]) > 0).all()
