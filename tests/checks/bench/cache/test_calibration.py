"""Synthetic routing against the figures that others have published. `pytest -s` prints the table in the docs."""

import numpy as np
import pytest

from tests.checks.bench.cache import routing_statistics as statistics
from v41.checks.bench.cache.routing import RoutingSource

SEED = 0  # the fit used others


@pytest.fixture(scope="module")
def source():
    return RoutingSource(statistics.LAYERS, statistics.EXPERTS, statistics.PICKS, SEED)


@pytest.fixture(scope="module")
def picks(source):
    return statistics.published_experiment(source)


def check(name, ours, theirs, within):
    print(f"\n{name}: synthetic {np.round(ours, 3)}, published {theirs}", end="")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=within)


def test_skew_matches_the_spark_trace(picks):
    shares = statistics.top_shares(picks, [38, 96, 192])
    check("top 10, 25, 50 %", shares.mean(axis=0), [0.507, 0.734, 0.917], within=0.045)
    check("top 25 % of layers 0 and 28", shares[[0, 28], 1], [0.594, 0.832], within=0.05)
    check("experts used", (statistics.counts(picks) > 0).sum(axis=1).mean(), 371, within=6)
    check("entropy", statistics.entropy_bits(picks).mean(), 7.19, within=0.35)
    check("share that carries over to another subject", statistics.carry_over(picks).mean(), 0.466, within=0.09)


def test_repetition_matches_the_spark_trace(picks):
    distinct = statistics.distinct_in(6, picks)
    check("distinct in six tokens", distinct.mean(), 22.1, within=0.4)
    check("the same in layers 0 and 28", distinct[[0, 28]], [28.0, 18.1], within=1.2)
    check(
        "repeated in the next token", 2 * statistics.PICKS - statistics.distinct_in(2, picks).mean(), 1.7, within=0.35
    )


def test_hit_rates_match_the_spark_trace(picks):
    check("fixed set", statistics.fixed_set_hits(picks), [0.428, 0.570, 0.670, 0.748, 0.810, 0.859, 0.929], 0.06)
    check("LRU by token", statistics.lru_hits(picks, 1), [0.585, 0.723, 0.805, 0.855, 0.891, 0.917, 0.954], 0.015)
    check("LRU by six", statistics.lru_hits(picks, 6), [0.358, 0.548, 0.681, 0.764, 0.822, 0.865, 0.925], 0.035)


def test_many_subjects_are_as_flat_as_the_strata_profile(source):
    broad = np.concatenate([source.conversation(subject, 40) for subject in range(60)], axis=1)
    shares = statistics.top_shares(broad, [60, 90, 120, 180, 240]).mean(axis=0)
    check("top 60 to 240", shares, [0.413, 0.519, 0.609, 0.754, 0.863], within=0.045)


@pytest.mark.parametrize("shape", [(40, 384, 6), (3, 7, 3), (50, 2, 2)])
def test_a_token_picks_distinct_experts_and_a_seed_fixes_them(shape):
    layers, experts, picks_a_token = shape
    first, again, other = (RoutingSource(*shape, seed).conversation(0, 50) for seed in (1, 1, 2))
    assert first.shape == (layers, 50, picks_a_token)
    assert first.max() < experts
    assert np.diff(np.sort(first)).all()
    assert np.array_equal(first, again)
    assert np.array_equal(first, other) == (experts == picks_a_token)
