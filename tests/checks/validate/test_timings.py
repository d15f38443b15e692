"""The figures equal the mock's known delays."""

import time

import pytest
from pytest import approx

DECODE = ("decode", "--prompts", 2, "--tokens", 25)


def test_ttft_is_the_time_to_output_and_not_to_the_role(validate, clock):
    rows = validate("ttft", "--lengths", "100,1K,3K").check["rows"]
    assert len(rows) == 3
    for row in rows:
        assert row["first_token_seconds"] == approx(0.25 + 0.001 * (row["prompt_tokens"] - row["cached_tokens"]))


def test_the_real_clock_sees_a_real_delay(validate, mock):
    mock.on_chat = lambda _: time.sleep(0.1)
    start = time.perf_counter()
    (row,) = validate("ttft", "--lengths", "100").check["rows"]
    assert 0.1 <= row["first_token_seconds"] <= time.perf_counter() - start


def test_a_follow_up_waits_only_for_its_new_tokens(validate, clock):
    cold, follow_up = validate("turns", "--lengths", "2K", "--follow-ups", 1).check["rows"]
    assert follow_up["cached_tokens"] == cold["prompt_tokens"]
    assert follow_up["first_token_seconds"] == approx(
        0.25 + 0.001 * (follow_up["prompt_tokens"] - cold["prompt_tokens"])
    )


@pytest.mark.parametrize("rounds_an_event", [1, 2])
def test_decode_by_the_counters(validate, mock, clock, rounds_an_event):
    mock.rounds_an_event = rounds_an_event
    summary = validate(*DECODE).check["summary"]
    for kind in ("code", "JSON", "prose", "all"):
        assert summary["fresh"][kind] == approx(
            {"ms_a_round": 50, "tokens_a_round": 3, "tokens_a_second": 60, "misses_a_round": 7}
        )
        assert summary["repeated"][kind] == approx(
            {"ms_a_round": 20, "tokens_a_round": 3, "tokens_a_second": 150, "misses_a_round": 1}
        )


def test_a_round_without_drafts_is_still_a_round(validate, clock):
    fresh = validate("decode", "--prompts", 1, "--tokens", 8).check["summary"]["fresh"]["all"]
    assert (fresh["ms_a_round"], fresh["tokens_a_round"]) == approx((50, 7 / 3))


@pytest.mark.parametrize(
    ("lacks", "tokens_a_round", "misses"),
    [({"drafter"}, 3, 7), ({"/metrics", "usage"}, None, None)],
    ids=["no drafter", "no counts"],
)
def test_decode_by_the_stream(validate, mock, clock, lacks, tokens_a_round, misses):
    mock.lacks = lacks
    result = validate(*DECODE)
    fresh = result.check["summary"]["fresh"]["all"]
    assert (fresh["ms_a_round"], fresh["tokens_a_round"], fresh["misses_a_round"]) == (
        approx(50),
        tokens_a_round,
        misses,
    )
    assert "each event of the stream was taken for one round" in result.stderr


def test_other_traffic_is_pointed_out(validate, mock):
    assert "Other requests ran" not in validate(*DECODE).stderr
    mock.faults = {"other traffic"}
    assert "Other requests ran" in validate(*DECODE).stderr


@pytest.mark.parametrize(("seconds", "pointed_out"), [(0.00002, True), (0.002, False)])
def test_a_stream_that_was_held_back_is_pointed_out(validate, mock, clock, seconds, pointed_out):
    mock.round_seconds = (seconds, seconds)
    result = validate("decode", "--prompts", 1, "--tokens", 10)
    assert ("Does a proxy buffer" in result.stderr) == pointed_out
