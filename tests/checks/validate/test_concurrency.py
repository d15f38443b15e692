import json
import threading
from collections import Counter
from itertools import count
from random import Random

import pytest

from tests.checks.validate.mock_server import EXTRAS, Refusal
from tests.checks.validate.test_checks import assert_fails
from v41.checks.validate.concurrency import client_counts
from v41.checks.validate.decode_prompts import distinct_prompts

SMALL = ("concurrency", "--prompts", 4, "--tokens", 7, "--lengths", 500)


def is_reply(body):
    return body["max_tokens"] > 1


def is_long(body):
    return body["messages"][0]["content"].endswith("Sum this up.")


def overlap(mock, *sizes):
    """Holds the replies after the two one-client passes until they are open in groups of `sizes`."""
    barriers = [None] * 8 + [barrier for size in sizes for barrier in [threading.Barrier(size, timeout=60)] * size]
    waiting = iter(barriers)
    mock.on_chat = lambda body: is_reply(body) and (barrier := next(waiting, None)) and barrier.wait()


def go_wrong(mock, fault, replies):
    """Gives the mock `fault` for the replies with these numbers. It must serve one request at a time."""
    numbers = count()
    mock.turnstile = threading.Lock()

    def switch(body):
        mock.faults = {fault} if is_reply(body) and next(numbers) in replies else set()

    mock.on_chat = switch


def test_counts_and_prompts():
    assert [client_counts(most) for most in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]
    assert [len(set(distinct_prompts(Random(0), size))) for size in (4, 48, 512)] == [4, 48, 512]


def test_the_same_prompts_are_answered_by_1_2_and_4_clients_at_once(validate, mock):
    overlap(mock, 2, 2, 4)
    result = validate(*SMALL)
    assert result.returncode == 0, result.stderr
    asked = Counter(body["messages"][0]["content"] for body in mock.chats if is_reply(body))
    assert sorted(asked.values()) == [4, 4, 5, 5]
    rows, summary = result.check["rows"], result.check["summary"]
    assert [row["clients"] for row in rows] == [1] * 4 + [2] * 4 + [4] * 4 + [None] * 2
    assert [row["agrees"] for row in rows] == [None] * 4 + [True] * 10
    # The mock's log-probabilities move once a prompt is cached, so this shows that the reference was cached too.
    assert (summary["bit_identical"], summary["largest_drift"]) == (True, 0)
    for load in summary["by_clients"]:
        assert load["tokens_a_second"] == pytest.approx(4 * 7 / load["seconds"])
        assert load["gain"] == pytest.approx(summary["by_clients"][0]["seconds"] / load["seconds"])
        waits = [row["first_token_seconds"] for row in rows if row["clients"] == load["clients"]]
        assert load["worst_wait_seconds"] == max(waits)


def test_the_figures_of_one_client_by_the_mocks_clock(validate, mock, clock):
    def refuse_long(body):  # the clock serves one client at a time
        if is_long(body):
            raise Refusal(500, "no room")

    mock.on_chat = refuse_long
    result = validate(*SMALL, "--clients", 1)
    assert_fails(result, "beside a prompt of 500 tokens: HTTP 500")
    (load,) = result.check["summary"]["by_clients"]
    names = ("median_wait_seconds", "worst_wait_seconds", "longest_pause_seconds", "tokens_a_second_a_client")
    assert [load[name] for name in names] == pytest.approx([0.251, 0.251, 0.02, 3 / 0.02])


def test_the_short_request_comes_while_a_new_long_prompt_is_read(validate, mock):
    longs, replies, both_open = count(), count(), threading.Barrier(2, timeout=60)

    def hold(body):
        if (is_long(body) and next(longs) == 1) or (is_reply(body) and next(replies) == 9):
            both_open.wait()

    mock.on_chat = hold
    result = validate(*SMALL, "--clients", 1)
    assert result.returncode == 0, result.stderr
    assert len({body["messages"][0]["content"][:8] for body in mock.chats if is_long(body)}) == 2
    (long,), rows = result.check["summary"]["long_prompts"], result.check["rows"]
    assert long["length"] == 500
    assert [long["short_wait_seconds_alone"], long["short_wait_seconds"]] == [
        row["first_token_seconds"] for row in rows[1::4]
    ]
    assert [long["longest_pause_seconds_alone"], long["longest_pause_seconds"]] == [
        row["longest_pause_seconds"] for row in rows[::4]
    ]


def test_a_plain_server_that_takes_one_request_at_a_time_passes(validate, mock, tmp_path):
    mock.turnstile, mock.lacks = threading.Lock(), {"/tokenize", "usage", "logprobs", *EXTRAS}
    result = validate(*SMALL, "--clients", 3, "--html", tmp_path / "report.html")
    assert result.returncode == 0, result.stderr
    summary = result.check["summary"]
    assert [(load["clients"], load["tokens_a_second"]) for load in summary["by_clients"]] == [
        (clients, None) for clients in (1, 2, 3)
    ]
    assert summary["bit_identical"] is summary["largest_drift"] is None
    for output in (result.stderr, (tmp_path / "report.html").read_text()):
        assert all(words in output for words in ("were not judged", "gives no usage", "12 of 12"))


@pytest.mark.parametrize(
    ("fault", "replies", "words"),
    [
        (
            "wrong state",
            [13],
            "4 clients: 1 of 4 replies disagree. First, the reply differs from the idle server's by 4.99",
        ),
        ("wrong state", [17], "beside a prompt of 500 tokens: 1 of 2 replies disagree"),
        ("ends early", range(8, 12), "2 clients: 4 of 4 replies disagree"),
        ("NaN", [15], "4 clients: a token of the reply has a log-probability that is NaN"),
        ("NaN", [7], "1 client: a token of the reply has a log-probability that is NaN"),
        ("cuts streams", [16], "beside a prompt of 500 tokens: the reply ended without"),
    ],
)
def test_a_server_that_goes_wrong_under_load_fails(validate, mock, fault, replies, words):
    go_wrong(mock, fault, replies)
    result = validate(*SMALL)
    assert_fails(result, words)
    assert len(result.check["failures"]) == 1
    json.dumps(result.report, allow_nan=False)


def test_a_flipped_near_tie_passes_but_is_not_bit_identical(validate, mock):
    go_wrong(mock, "near-tie", [8])
    result = validate(*SMALL, "--clients", 2)
    assert result.returncode == 0, result.stderr
    assert [row["same_text"] for row in result.check["rows"]].count(False) == 1
    assert result.check["summary"]["bit_identical"] is False
    assert result.check["summary"]["largest_drift"] == pytest.approx(0.01)
    go_wrong(mock, "near-tie", [8])
    assert_fails(validate(*SMALL, "--clients", 2, "--tolerance", 0.001), "2 clients: 1 of 4")
