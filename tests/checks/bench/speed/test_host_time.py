"""The engine's clock, and the row that is read from it through /metrics."""

from contextlib import nullcontext

import pytest

from v41.checks.bench.speed import host
from v41.engine.round_clock import GapPart, RoundClock
from v41.errors import FaultError


def test_only_the_gaps_within_a_reply_count(monkeypatch):
    now = [0]
    monkeypatch.setattr("v41.engine.round_clock.perf_counter", lambda: now[0])
    clock = RoundClock()

    def run(start, rows, after, late=0):
        clock.mark()
        now[0] += after
        clock.mark(GapPart.RANKS)
        now[0] += 4
        clock.start(range(start, start + rows))
        began = now[0]
        now[0] += 10 + late
        if late:
            clock.come_back()
        clock.stop(began * 10**9, (began + 10) * 10**9)

    run(20, 6, after=1000)
    run(26, 6, after=1, late=7)  # every draft was accepted, and the round ended before vLLM's step came
    run(27, 1, after=2)  # none was
    run(0, 1, after=1000)  # a probe
    clock.interrupt()
    run(1, 1, after=1000)
    parts = {GapPart.RANKS: 3, GapPart.SCHEDULING: 7}
    counted = {name: total for name, total in clock.counters().items() if total}
    assert counted == {"rounds": 5, "round_seconds": 50, "round_gaps": 2, "round_gap_seconds": 18} | parts


class CountingServer:
    def __init__(self, each_reply):
        self._each_reply = iter(each_reply)

    async def plain_fields(self):
        return {}

    counters = plain_fields

    async def ask(self, messages, tokens, ignore_eos):
        self._counted = next(self._each_reply)

    async def counted_since(self, before):
        return self._counted


def rows_from(each_reply, monkeypatch):
    async def discover(client, model):
        return CountingServer(each_reply)

    monkeypatch.setattr(host, "connect", lambda *_: nullcontext())
    monkeypatch.setattr(host, "discover", discover)
    return list(host.host_rows("the server", None))


def test_the_row_is_the_median_of_the_replies_after_the_first(monkeypatch):
    same = {"v41_rounds_total": 11, "v41_round_seconds_total": 0.22, "v41_round_gaps_total": 10}
    same |= {"v41_round_gap_ranks_seconds_total": 0.0025, "v41_round_engram_wait_seconds_total": 0.011}
    replies = [same | {"v41_round_gap_seconds_total": ms / 100} for ms in (900, 1, 3, 5)]
    (row,) = rows_from(replies, monkeypatch)
    assert (row.median, row.spread, row.met) == (pytest.approx(3), pytest.approx(2), False)
    assert "other ranks 0.25." in row.note
    assert "20.00 ms, and waited 1.00 of them for the host's Engram reads. Replies of 256 tokens" in row.note


@pytest.mark.parametrize(("seconds", "tokens"), [(0.25, 24), (3, 16)])
def test_slow_rounds_get_shorter_replies(monkeypatch, seconds, tokens):
    counted = {"v41_rounds_total": 1, "v41_round_seconds_total": seconds, "v41_round_gaps_total": 1}
    (row,) = rows_from([counted] * 4, monkeypatch)
    assert f"Replies of {tokens} tokens" in row.note


def test_a_server_without_the_counters_is_named(monkeypatch):
    with pytest.raises(FaultError, match="is it a v41 server"):
        rows_from([{}], monkeypatch)
