"""The runner's bookkeeping."""

import math
from functools import partial

import pytest
import torch

from tests.engine.sampling.replies import from_rank_0, grammar, reply_steps, tokens_of
from tests.engine.sampling.table_engine import TableDrafter, TableEngine
from v41.comm.spawn import run_ranks
from v41.engine.runner import Request
from v41.engine.sampling.logprobs import LogprobOptions, Logprobs
from v41.engine.sampling.options import (
    BrokenLogitsError,
    NoTokenAllowedError,
    RequiredAnswer,
    SamplingOptions,
    ThinkingBudget,
)
from v41.errors import FaultError

VOCAB = 16
TABLE = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
COUNTING = 9 * torch.eye(VOCAB).roll(1, 1)  # t is followed by t + 1
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]
GREEDY = SamplingOptions(temperature=0)


def run(request, engine, count, **schedule):
    return reply_steps(engine.runner(request), count, **schedule)


@pytest.mark.parametrize(
    ("chunk", "start", "prefills"), [(7, 0, [(0, 7)]), (5, 0, [(0, 5), (5, 7)]), (20, 4, [(4, 7)]), (20, 7, [])]
)
def test_the_last_token_of_a_prompt_is_always_a_round(chunk, start, prefills):
    engine = TableEngine(TABLE)
    first, second = tokens_of(run(Request(PROMPT, GREEDY), engine, 2, chunk=chunk, start=start))
    assert (first, second) == (TABLE[PROMPT[-1]].argmax(), TABLE[first].argmax())
    assert engine.calls == [*(("prefill", *span, 7, 7) for span in prefills), ("decode", 6), ("decode", first)]


@pytest.mark.parametrize("chunk", [1, 3, 7, 8, 20])
def test_prompt_scores_come_whole_with_the_first_token(chunk):
    request = Request(PROMPT, prompt_logprobs=LogprobOptions())
    first, second = run(request, TableEngine(TABLE), 2, chunk=chunk)
    expected = TABLE.log_softmax(1)[PROMPT[:-1], PROMPT[1:]]
    torch.testing.assert_close(first.prompt_logprobs.values[:, 0], expected)
    assert second.prompt_logprobs is None


def test_logprobs_ignore_the_sampling_options():
    request = Request([3], SamplingOptions(temperature=0.5, logit_bias={7: 100.0}), LogprobOptions(), LogprobOptions())
    (result,) = run(request, TableEngine(TABLE), 1)
    assert result.tokens == [7]
    assert result.logprobs.values.item() == pytest.approx(TABLE[3].log_softmax(0)[7].item())
    assert result.prompt_logprobs is None


SETTINGS = {
    "plain": {},
    "greedy penalties": {"temperature": 0, "frequency_penalty": 0.05, "presence_penalty": 0.5},
    "penalties": {"repetition_penalty": 1.5, "frequency_penalty": 0.1, "presence_penalty": 0.3},
    "truncation": {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.05},
    "bias": {"logit_bias": {2: 1.0, 3: -4.0}, "allowed_tokens": tuple(range(1, 14))},
    "bad words": {"bad_words": ((5,), *((first, 2) for first in range(8)), *((4, each, 3) for each in range(16)))},
    "min_tokens": {"min_tokens": 23, "stop_tokens": (0, 2, 4, 6, 8, 10)},
    "thinking": {"thinking_budget": ThinkingBudget(tokens=3, start_token=2, end_token=9)},
    "an answer": {"required_answer": RequiredAnswer(end_of_thinking=9, end_of_turn=16), "stop_tokens": (0, 2, 4, 6)},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("mask_after", [None, lambda token: grammar(set(range(VOCAB)) - {token, 15 - token})])
def test_drafts_change_no_token_and_no_score(setting, mask_after):
    request = Request(PROMPT, SamplingOptions(seed=1, **SETTINGS[setting]), LogprobOptions(top=2))
    plain = run(request, TableEngine(TABLE), 106, mask_after=mask_after)
    expected = tokens_of(plain)
    assert not any(result.drafts for result in plain)

    engine = TableEngine(TABLE, TableDrafter(TABLE))
    assert tokens_of(run(request, engine, 100, mask_after=mask_after))[:100] == expected[:100]

    runner = engine.runner(request)
    foreseen = reply_steps(
        runner, 100, mask_after=mask_after, schedule=lambda _: expected[len(runner.tokens) - len(PROMPT) :][:5]
    )
    assert [len(result.tokens) for result in foreseen] == [1] + [6] * 17
    scores, plain_scores = (Logprobs.join([result.logprobs for result in each]) for each in (foreseen, plain))
    assert scores.tokens[:, 0].tolist() == tokens_of(foreseen) == expected[:103]
    assert torch.equal(scores.values, plain_scores.values[:103])


@pytest.mark.parametrize("budget", range(1, 7))
def test_a_thinking_budget_ends_at_any_row_of_a_round(budget):
    options = SamplingOptions(temperature=0, thinking_budget=ThinkingBudget(budget, start_token=0, end_token=12))
    steps = run(Request([0], options), TableEngine(COUNTING, TableDrafter(COUNTING)), budget + 15)
    assert tokens_of(steps)[: budget + 15] == [*range(1, budget + 1), *range(12, VOCAB), *range(11)]


@pytest.mark.parametrize("drafter", [None, TableDrafter(COUNTING)])
@pytest.mark.parametrize("end", range(1, 8))
def test_the_end_of_the_turn_closes_the_thinking_at_any_row_and_waits_for_an_answer(end, drafter):
    table = COUNTING.clone()
    table[12, end] = 20  # after thinking, the model wants to end at once
    options = SamplingOptions(temperature=0, required_answer=RequiredAnswer(12, end), stop_tokens=(end,))
    expected = [*range(1, end), *range(12, VOCAB), *range(end + 1)]
    steps = run(Request([0], options, LogprobOptions()), TableEngine(table, drafter), len(expected))
    assert tokens_of(steps)[: len(expected)] == expected
    assert Logprobs.join([step.logprobs for step in steps]).tokens[:, 0].tolist() == tokens_of(steps)


@pytest.mark.parametrize("earlier", SETTINGS)
def test_a_request_leaves_nothing_for_the_next(earlier):
    engine = TableEngine(TABLE, TableDrafter(TABLE))
    run(Request(PROMPT, SamplingOptions(**SETTINGS[earlier])), engine, 20, mask_after=lambda _: grammar(range(1, 8)))
    for options in ({}, SETTINGS["penalties"]):
        request = Request([7], SamplingOptions(seed=2, **options))
        assert tokens_of(run(request, engine, 30))[:30] == tokens_of(run(request, TableEngine(TABLE), 30))


def test_drafts_of_minus_one_are_no_drafts():
    engine = TableEngine(COUNTING)
    runner = engine.runner(Request([0], GREEDY))
    runner.forward(0, 6, [-1] * 5)
    assert runner.sample().tokens == [1]
    runner.forward(1, 6, [2, -1, 3, 4])
    assert runner.sample().tokens == [2, 3]
    assert engine.calls == [("decode", 0), ("decode", 1, 2)]


@pytest.mark.parametrize(("start", "stop", "drafts"), [(0, 9, []), (8, 8, []), (0, 5, [1]), (8, 9, [1])])
def test_a_step_that_does_not_fit_the_sequence_is_refused(start, stop, drafts):
    with pytest.raises(ValueError, match="do not continue 8 tokens"):
        TableEngine(TABLE).runner(Request(PROMPT)).forward(start, stop, drafts)


def test_drafts_stop_at_the_end_of_the_context():
    results = run(Request([0], GREEDY), TableEngine(COUNTING, TableDrafter(COUNTING), context=10), 10)
    assert [result.drafts for result in results] == [[2, 3, 4, 5, 6], [8, 9], []]


def test_the_context_gives_the_drafts_that_the_drafter_cannot():
    engine = TableEngine(COUNTING, TableDrafter(-COUNTING))
    results = run(Request([*range(16), 0], GREEDY), engine, 40)
    assert [len(result.tokens) for result in results] == [1, 1, 1] + [6] * 7


def broken_at(token, table):
    table = table.clone()
    table[token, 0] = math.nan
    return table


@pytest.mark.parametrize("token", [PROMPT[2], PROMPT[-1]])
def test_nan_logits_fail_the_request(token):
    (result,) = run(Request(PROMPT, prompt_logprobs=LogprobOptions()), TableEngine(broken_at(token, TABLE)), 1, chunk=3)
    assert result.tokens == []
    assert isinstance(result.failure, BrokenLogitsError)


@pytest.mark.parametrize("drafter", [None, TableDrafter(COUNTING)], ids=["plain", "drafted"])
def test_a_row_that_fails_does_so_after_the_tokens_before_it(drafter):
    results = run(Request([0], GREEDY), TableEngine(broken_at(4, COUNTING), drafter), 9)
    assert tokens_of(results) == [1, 2, 3, 4]
    assert str(results[-1].failure) == "The model produced NaN or infinite logits for position 5."

    dead_end = {"mask_after": lambda token: grammar(range(VOCAB) if token != 3 else ())}
    results = run(Request([0], GREEDY), TableEngine(COUNTING, drafter), 9, **dead_end)
    assert tokens_of(results) == [1, 2, 3]
    assert isinstance(results[-1].failure, NoTokenAllowedError)
    assert "after 3 tokens" in str(results[-1].failure)


def test_nan_logits_after_a_rejection_change_nothing():
    engine = TableEngine(broken_at(15, COUNTING))
    results = run(Request([0], GREEDY), engine, 9, schedule=lambda result: [result.tokens[-1] + 1, 15, 15])
    assert tokens_of(results) == list(range(1, 10))


def findings_of_rank(group):
    engine, schedule = TableEngine(TABLE, TableDrafter(TABLE), group), partial(from_rank_0, group)
    results = run(Request(PROMPT, prompt_logprobs=LogprobOptions(top=1)), engine, 40, chunk=3, schedule=schedule)
    rounds = [call for call in engine.calls if call[0] == "decode"]
    assert engine.expected[:-1] == rounds[1:]  # with rank 0's drafts, before any scheduler has told of them
    with pytest.raises(FaultError, match="ranks 0 and 2 chose different tokens for position 8"):
        run(Request(PROMPT, GREEDY), TableEngine(-TABLE if group.rank == 2 else TABLE, group=group), 1)

    message = torch.randn(6, 999, generator=torch.Generator().manual_seed(group.rank))
    with group.decoding():
        sums = group.all_reduce(message.clone()), torch.stack([group.all_reduce(row) for row in message])
    return [result.tokens for result in results], engine.calls, torch.equal(*sums)


def test_ranks_share_a_seed_sum_each_row_alike_and_all_notice_one_that_disagrees():
    ranks = run_ranks(3, "cpu", findings_of_rank)
    assert ranks[0] == ranks[1] == ranks[2]
    steps, _, same_sums = ranks[0]
    assert max(map(len, steps)) > 1
    assert same_sums
