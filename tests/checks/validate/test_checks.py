"""Each check passes on a mock that is right, and fails on one that is wrong."""

from random import Random

import pytest

from tests.checks.validate.mock_server import EXTRAS, Refusal
from v41.checks.validate.images import draw_number

SMALL = ("--lengths", "1K,2K", "--prompts", 1, "--requests", 24)


def assert_fails(result, words):
    assert result.returncode == 1
    assert not result.report["ok"]
    assert any(words in failure for failure in result.check["failures"]), result.check["failures"]
    assert words in result.stderr


def test_all_passes_on_a_right_server(validate):
    result = validate("all", *SMALL, "--tokens", 20)
    assert (result.returncode, result.report["ok"]) == (0, True), result.stderr
    counts = {name: len(check["rows"]) for name, check in result.report["checks"].items()}
    assert counts == {"needle": 6, "ttft": 2, "decode": 6, "turns": 8, "tools": 10, "concurrency": 16, "soak": 24}
    assert result.report["server"]["notes"] == []


@pytest.mark.parametrize("says", ["", "\N{REPLACEMENT CHARACTER}</think>"], ids=["nothing", "nonsense"])
def test_the_checks_of_speed_need_no_sense_from_the_model(validate, mock, says):
    mock.says = says
    result = validate("ttft", "decode", "turns", *SMALL)
    assert result.returncode == 0, result.stderr
    counts = {name: len(check["rows"]) for name, check in result.report["checks"].items()}
    assert counts == {"ttft": 2, "decode": 6, "turns": 8}


def test_a_server_without_vllms_extras_passes_and_the_gaps_are_named(validate, mock):
    mock.context = None
    mock.lacks = {"/tokenize", "/metrics", "cached_tokens", "logprobs", "response_format", *EXTRAS}
    result = validate("needle", "ttft", "decode", "tools", "soak", *SMALL)
    assert result.returncode == 0, result.stderr
    for gap in ("/tokenize", "its context", "ignore_eos", "cached_tokens", "Misses were not", "were not judged"):
        assert gap in result.stderr
    assert result.report["checks"]["decode"]["summary"]["fresh"]["all"]["misses_a_round"] is None


def test_a_refusal_within_a_stream_counts_as_one(validate, mock):
    """vLLM checks sampling parameters only once a stream has begun with a 200."""
    mock.faults, mock.lacks = {"refuses in the stream"}, {"logprobs", "frequency_penalty"}
    result = validate("soak", *SMALL)
    assert result.returncode == 0, result.stderr
    assert "The server refuses logprobs" in result.stderr


@pytest.mark.parametrize(
    ("check", "fault", "words"),
    [
        ("needle", "forgets the start", "1K tokens, depth 10%: the reply is not"),
        ("needle", "lists all", "the reply is not"),
        ("needle", "truncates", "read only 200 tokens"),
        ("ttft", "boasts", "new tokens for cached ones"),
        ("ttft", "truncates", "read only 200 tokens"),
        ("ttft", "never streams", "did not stream"),
        ("decode", "buffers", "came in one event"),
        ("decode", "overruns", "but max_tokens is"),
        ("decode", "cuts streams", "without a finish_reason"),
        ("decode", "error events", "the engine died"),
        ("decode", "garbage events", "not in OpenAI's format"),
        ("decode", "half events", "not in OpenAI's format"),
        ("decode", "numbers for text", "not in OpenAI's format"),
        ("decode", "words for counts", "not in OpenAI's format"),
        ("decode", "aborts", "gave up the reply"),
        ("turns", "boasts", "claims"),
        ("turns", "cuts streams", "1K tokens, cold: the reply ended"),
        ("tools", "calls as text", "no tool was called"),
        ("tools", "drops results", "round trip: the answer lacks the tool's result"),
        ("tools", "one id", "two calls at once: a call has no id of its own"),
        ("tools", "wrong finish", "finish_reason"),
        ("soak", "wrong state", "differs from the idle server's by 5"),
        ("soak", "NaN", "a log-probability that is NaN"),
        ("soak", "bad JSON", "is not JSON"),
        ("soak", "ignores stop", "past its stop string"),
        ("soak", "accepts anything", "invalid request: a number was taken"),
    ],
)
def test_a_wrong_server_fails(validate, mock, check, fault, words):
    mock.faults = {fault}
    assert_fails(validate(check, *SMALL, "--cancel", 0), words)


def test_a_null_function_or_log_probability_is_no_fault(validate, mock):
    mock.faults = {"nulls"}
    result = validate("tools", "soak", *SMALL)
    assert result.returncode == 0, result.stderr


def test_counts_of_zero_or_less_are_not_figures(validate, mock):
    mock.faults = {"counts nothing"}
    checks = validate("ttft", "decode", *SMALL).report["checks"]
    assert checks["ttft"]["rows"][0]["prompt_tokens"] is None
    assert checks["decode"]["summary"]["fresh"]["all"]["tokens_a_second"] is None


def test_a_miss_is_placed_by_depth(validate, mock):
    mock.faults = {"forgets the start"}
    rows = validate("needle", "--lengths", "1K", "--depths", "0,20%,0.6,100%").check["rows"]
    assert {row["depth"]: row["found"] for row in rows} == {0: False, 0.2: False, 0.6: True, 1: True}


def test_needles_are_fresh_unless_a_seed_is_given(validate):
    def values(*flags):
        return [row["expected"] for row in validate("needle", "--lengths", "300", *flags).check["rows"]]

    assert len({*values(), *values()}) > 3
    assert values("--seed", 5) == values("--seed", 5)


def test_ttft_stays_cold_under_a_repeated_seed(validate):
    for _ in range(2):
        (row,) = validate("ttft", "--lengths", "2K", "--seed", 5).check["rows"]
        assert row["cached_tokens"] < 10


@pytest.mark.parametrize(
    ("cue", "calls", "words"),
    [
        ("timer", [("set_timer", {"unit": "minutes", "amount": "25"})], "the arguments should be"),
        ("lamp", [("set_lamp", {"on": 1, "brightness": 0.75})], "the arguments should be"),
        ("contact", [("add_contact", {"name": "Harbor Bakery", "address": {"city": "Dresden"}})], "should be"),
        ("add 4817", [("add_numbers", {"numbers": [4817, -356]})], "the arguments should be"),
        ("hello.py", [("write_file", {"path": "hello.py", "content": "if 1 &lt; 2:"})], "the arguments should be"),
        ("lamp", [("get_time", {})], "the tool should be set_lamp"),
        ("Lisbon", [("get_weather", '{"city": "Lisbon"')], "not JSON"),
        ("Oslo", [("get_weather", {"city": "Oslo"})], "the number of calls is 1, not 2"),
    ],
)
def test_a_wrong_call_fails_only_its_case(validate, mock, cue, calls, words):
    mock.calls[cue] = calls
    result = validate("tools")
    assert_fails(result, words)
    assert len(result.check["failures"]) == 1


@pytest.mark.parametrize(
    ("lacks", "words"),
    [(set(), "only 0 of"), ({"cached_tokens"}, "only 0 of"), ({"cached_tokens", "/metrics"}, "and the cold turn")],
    ids=["usage", "metrics", "time"],
)
def test_turns_tells_a_hit_from_a_miss_by_what_the_server_offers(validate, mock, clock, lacks, words):
    mock.lacks = lacks
    assert validate("turns", "--lengths", "2K").returncode == 0
    mock.lacks = {*lacks, "cache"}
    assert_fails(validate("turns", "--lengths", "2K"), words)
    assert validate("turns", "--lengths", "2K", "--no-cache").returncode == 0


def test_conversations_alternate_and_may_think(validate, mock):
    rows = validate("turns", "--lengths", "1K", "--conversations", 2, "--follow-ups", 1, "--thinking").check["rows"]
    assert [(row["turn"], row["conversation"]) for row in rows] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert mock.chats[-1]["chat_template_kwargs"]["thinking"]
    assert [message["role"] for message in mock.chats[-1]["messages"]] == ["user", "assistant", "user"]


@pytest.mark.parametrize("check", ["needle", "ttft", "decode", "turns", "tools", "concurrency", "soak"])
def test_a_5xx_fails_every_check(validate, mock, check):
    def break_down(_):
        if len(mock.chats) > 2:
            raise Refusal(500, "out of memory")

    mock.on_chat = break_down
    assert_fails(validate(check, *SMALL), "HTTP 500 from /v1/chat/completions: out of memory")


def test_images_passes_a_server_that_reads_them_and_fails_one_that_sees_an_earlier_one(validate, mock):
    first, second, third = Random(1).sample(range(1000, 10_000), 3)
    drawn = {draw_number(first, 640, 480): first, draw_number(second, 640, 480): second}
    drawn[draw_number(third, 1920, 1080)] = third
    mock.read_image, mock.modalities = drawn.get, ["text", "image"]
    result = validate("all", *SMALL, "--tokens", 20, "--seed", 1)
    assert [row["found"] for row in result.report["checks"]["images"]["rows"]] == [True] * 3
    mock.read_image = lambda data: first
    assert_fails(validate("images", "--seed", 1), f"lacks the number {second}")
