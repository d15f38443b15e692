"""The runner's bookkeeping."""

import math
import random
from functools import partial

import pytest
import torch

from tests.engine.sampling.replies import from_rank_0, grammar, read_prompt, reply_steps, tokens_of
from tests.engine.sampling.table_engine import TableDrafter, TableEngine
from v41.comm.spawn import run_ranks
from v41.engine.runner import Request, Runner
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
        runner, 100, mask_after=mask_after, schedule=lambda _: expected[len(runner.tokens(0)) - len(PROMPT) :][:5]
    )
    assert [len(result.tokens) for result in foreseen] == [1] + [6] * 17
    scores, plain_scores = (Logprobs.join([result.logprobs for result in each]) for each in (foreseen, plain))
    assert scores.tokens[:, 0].tolist() == tokens_of(foreseen) == expected[:103]
    assert torch.equal(scores.values, plain_scores.values[:103])


@pytest.mark.parametrize("setting", SETTINGS)
def test_rounds_that_run_ahead_are_the_same_rounds_with_the_same_results(setting):
    request = Request(PROMPT, SamplingOptions(seed=1, **SETTINGS[setting]), LogprobOptions(top=2))
    plain, eager = (TableEngine(TABLE, TableDrafter(TABLE.roll(1, 0))) for _ in range(2))
    expected, found = run(request, plain, 60), run(request, eager, 60, ahead=True)
    assert [step.tokens for step in found] == [step.tokens for step in expected]
    assert all(
        torch.equal(one.logprobs.values, other.logprobs.values) for one, other in zip(found, expected, strict=True)
    )
    may_have_ended = not set(found[-1].tokens).isdisjoint(request.sampling.stop_tokens)
    assert eager.calls == plain.calls + ([] if may_have_ended else plain.expected[-1:])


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


def test_requests_that_share_rounds_get_what_each_gets_alone_though_one_fails():
    """Each has its own options, seed, grammar and drafts, and they come and go through three slots."""
    table, draw = broken_at(15, TABLE), random.Random(0)

    def mask_after(token):
        return grammar(set(range(15)) - {token})

    requests = [
        (Request(PROMPT[: 1 + n], SamplingOptions(seed=n, **options), LogprobOptions(top=n % 3)), n % 3 and mask_after)
        for n, options in enumerate(SETTINGS.values())
    ]
    engine = TableEngine(table, TableDrafter(TABLE), slots=3)
    runner, waiting, running, drafts = Runner(engine, engine.group, False), list(enumerate(requests)), {}, {}
    results = [[] for _ in requests]
    while waiting or running:
        if waiting and (free := sorted({0, 1, 2} - running.keys())):
            slot = draw.choice(free)
            running[slot], drafts[slot] = waiting.pop(), []
            runner.add(slot, running[slot][1][0])
            read_prompt(runner, 3, slot=slot)
        masks = {
            slot: torch.stack([masking(token) for token in [runner.tokens(slot)[-1], *drafts[slot]]])
            for slot, (_, (_, masking)) in running.items()
            if masking
        }
        for slot, result in runner.decode(drafts, masks, ahead=True).items():
            own = results[running[slot][0]]
            own.append(result)
            drafts[slot] = result.drafts[: draw.randint(0, 5)]
            if result.failure or len(tokens_of(own)) >= 30:
                runner.remove(slot)
                del running[slot], drafts[slot]

    assert ("discard",) in engine.calls
    assert {own[-1].failure is None for own in results} == {True, False}
    for (request, masking), own in zip(requests, results, strict=True):
        count = len(tokens_of(own))
        alone = run(request, TableEngine(table), count + bool(own[-1].failure), mask_after=masking or None)
        assert (tokens_of(own), str(own[-1].failure)) == (tokens_of(alone), str(alone[-1].failure))
        ours, theirs = (Logprobs.join([step.logprobs for step in each if step.tokens]) for each in (own, alone))
        assert torch.equal(ours.values, theirs.values)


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
    seeded = Request(PROMPT, SamplingOptions(seed=1, stop_tokens=(2,)), prompt_logprobs=LogprobOptions())
    results += run(seeded, engine, 40, schedule=schedule, ahead=True)
    assert ("discard",) not in engine.calls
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
