"""The arithmetic of a miss's cost, on counts whose answer is known."""

from collections import defaultdict

import pytest

from v41.checks.bench.speed.misses import excess, miss_rows
from v41.errors import FaultError

EXPERT_BYTES, GB_PER_S = 2e6, 50  # 0.04 ms on the wire


def counts(graph_ms=8.0, store_ms=0.02, **others):
    return defaultdict(float, round_seconds=graph_ms / 1e3, expert_host_seconds=store_ms / 1e3, **others)


def test_a_miss_pays_for_the_rounds_after_it_too():
    rounds = [
        counts(
            8.6,
            expert_misses=10,
            expert_loaded_bytes=10 * EXPERT_BYTES,
            lane_replies=8,
            lane_wait_seconds=80e-6,
            lane_copy_seconds=500e-6,
        ),
        counts(8.1, 0.1, expert_written_bytes=9 * EXPERT_BYTES, expert_admissions=2, expert_loaded_bytes=4e6),
        counts(8.0, 0.04),
        counts(),
        counts(9.0),  # noise
        counts(),
        None,  # never run
    ]
    rows = {row.name: row.median for row in miss_rows([excess(rounds)], GB_PER_S)}
    expected = {"miss": 0.04, "miss.reply": 0.008, "miss.copy": 0.01, "miss.host": 0.01, "miss.rest": 0.012}
    assert rows == pytest.approx(expected)


def test_rounds_that_never_settle_or_never_miss_give_no_figure():
    with pytest.raises(FaultError, match="still moved after 9 rounds"):
        excess([counts(expert_written_bytes=1)] * 9)
    with pytest.raises(FaultError, match="no round missed"):
        list(miss_rows([excess([counts()] * 9)], GB_PER_S))
