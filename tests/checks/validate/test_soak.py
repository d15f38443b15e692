import os
import threading
from math import inf

import pytest

from tests.checks.validate.mock_server import Refusal
from v41.checks.validate.agreement import drift
from v41.checks.validate.resources import Holdings
from v41.checks.validate.wire import ScoredToken


def reply(*steps):
    """A reply's scored tokens. Each step maps tokens to log-probabilities, the chosen one first."""
    listed = [[{"token": token, "logprob": logprob} for token, logprob in step.items()] for step in steps]
    return [ScoredToken(**top[0], top_logprobs=top) for top in listed]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (reply({"a": -0.7, "b": -0.8}, {"c": -0.1, "d": -4}), 0),
        (reply({"a": -0.7, "b": -0.8}, {"c": -0.4, "d": -4}), 0.3),
        (reply({"b": -0.74, "a": -0.76}, {"x": -3}, {"y": -9}), 0.06),
        (reply({"a": -0.7, "b": -0.8}, {"d": -0.1, "c": -4}), 3.9),
        (reply({"a": -0.7, "b": -0.8}, {"x": -0.1, "y": -6}), 5.9),
        (reply({"b": -0.8, "a": -0.7}), inf),
        (reply({"a": -0.7, "b": -0.8}), inf),
        (reply({"a": float("nan")}, {"c": -0.1}), inf),
    ],
    ids=["same", "moved", "near-tie", "far flip", "unlisted", "not greedy", "cut short", "NaN"],
)
def test_drift(other, expected):
    idle = reply({"a": -0.7, "b": -0.8}, {"c": -0.1, "d": -4})
    assert drift(idle, other) == drift(other, idle) == pytest.approx(expected)


def test_a_flipped_near_tie_passes(validate, mock):
    mock.faults = {"near-tie"}
    result = validate("soak", "--requests", 20)
    assert result.returncode == 0
    assert any(row["same_text"] is False for row in result.check["rows"])
    assert validate("soak", "--requests", 20, "--tolerance", 0.001).returncode == 1


def test_the_mix_its_clients_and_its_cancellations(validate, mock):
    gathered, arrivals = threading.Barrier(16, timeout=60), iter(range(16))

    def hold_16_at_once(body):
        if body["max_tokens"] > 1 and not body.get("logprobs") and next(arrivals, None) is not None:
            gathered.wait()

    mock.on_chat = hold_16_at_once
    assert validate("soak", "--requests", 80, "--clients", 16, "--cancel", 0, "--tokens", 6).returncode == 0
    assert not gathered.broken

    mock.on_chat = None
    result = validate("soak", "--requests", 200, "--clients", 16, "--tokens", 6)
    summary = result.check["summary"]
    assert (summary["cancelled"], summary["answered"] + summary["refused"], summary["failed"]) == (40, 160, 0)
    assert len({row["kind"] for row in result.check["rows"]}) == 12


def test_a_cancelled_request_does_not_wait_for_its_reply(validate, mock):
    done = threading.Event()
    mock.on_chat = lambda body: body["max_tokens"] > 1 and "top_p" in body and done.wait()
    try:
        result = validate("soak", "--requests", 16, "--cancel", 1, "--timeout", 60)
    finally:
        done.set()
    assert result.returncode == 0
    assert [row["outcome"] for row in result.check["rows"] if row["kind"] == "sampled"] == ["cancelled"]


def test_it_gives_up_on_a_server_that_has_died(validate, mock):
    def die(_):
        if len(mock.chats) > 40:
            raise Refusal(503, "dead")

    mock.on_chat = die
    result = validate("soak", "--requests", 2000)
    assert result.returncode == 1
    assert len(result.check["rows"]) < 100


def test_a_leak_in_the_watched_process_fails(validate, mock):
    leaked = []
    mock.on_chat = lambda _: leaked.append(os.open(os.devnull, os.O_RDONLY))
    try:
        result = validate("soak", "--requests", 60, "--pid", os.getpid())
    finally:
        mock.on_chat = None
        for descriptor in leaked:
            os.close(descriptor)
    assert result.returncode == 1
    assert any("file descriptors after warming up" in failure for failure in result.check["failures"])


def test_what_counts_as_growth():
    warm = Holdings(memory_bytes=1000, threads=50, descriptors=90)
    assert Holdings(1040, 55, 80).growth_since(warm) == []
    assert len(Holdings(1100, 70, 110).growth_since(warm)) == 3
