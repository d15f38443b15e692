"""The engine's counters, as a rank hands them to Prometheus."""

from collections import defaultdict
from functools import partial

from prometheus_client import CollectorRegistry, Counter

from v41.engine.round_clock import RoundClock
from v41.plugin.core.metrics import Metrics


def test_a_device_clock_that_is_set_back_within_a_round_fails_no_step(monkeypatch):
    registry = CollectorRegistry()
    monkeypatch.setattr("v41.plugin.core.metrics.Counter", partial(Counter, registry=registry))
    metrics, clock = Metrics(rank=0), RoundClock()
    for position, (began, ended) in enumerate([(10**12, 0), (1, 2)]):
        clock.start(range(position, position + 1))
        clock.stop(began, ended)
        metrics.publish(defaultdict(float, clock.counters()))
    assert registry.get_sample_value("v41_rounds_total") == 2
    assert 0 < registry.get_sample_value("v41_round_seconds_total") < 100
