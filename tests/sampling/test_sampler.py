import math

import pytest
import torch

from tests.sampling.devices import on_each_device
from v41.engine.sampling.failures import BrokenLogitsError, NoTokenAllowedError
from v41.engine.sampling.options import SamplingOptions, ThinkingBudget
from v41.engine.sampling.sampler import Sampler

pytestmark = on_each_device

PROBABILITIES = [0.1, 0.4, 0.05, 0.25, 0.2]


@pytest.fixture
def logits(device):
    return torch.tensor(PROBABILITIES, device=device).log()


def sampler_for(logits, prompt=(0,), reply=(), **options):
    sampler = Sampler(SamplingOptions(**options), prompt, len(logits), logits.device)
    for token in reply:
        sampler.record(token)
    return sampler


def kept(logits, mask=None, **options):
    return set(sampler_for(logits, **options).scores(logits, mask).isfinite().nonzero().flatten().tolist())


def grammar(allowed, words=1):
    bits = sum(1 << token for token in allowed)
    return torch.frombuffer(bytearray(bits.to_bytes(4 * words, "little")), dtype=torch.int32)


def test_greedy_takes_the_first_of_the_best(device):
    logits = torch.tensor([1.0, 3.0, 3.0, 2.0], device=device)
    assert sampler_for(logits, temperature=0).choose(logits) == 1


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"temperature": 2, "top_k": 3}, [0, 0.4**0.5, 0, 0.25**0.5, 0.2**0.5]),
    ],
)
def test_draws_follow_the_distribution(logits, options, weights):
    draws = 3000
    sampler = sampler_for(logits, seed=11, **options)
    counts = [0] * len(weights)
    for _ in range(draws):
        token = sampler.choose(logits)
        sampler.record(token)
        counts[token] += 1
    for count, weight in zip(counts, weights, strict=True):
        share = weight / sum(weights)
        assert abs(count - draws * share) <= 4 * math.sqrt(draws * share * (1 - share))


def test_a_draw_depends_on_seed_and_position_alone(device):
    flat = torch.zeros(100_000, device=device)
    token = sampler_for(flat, prompt=[5, 6, 7], seed=1).choose(flat)
    assert sampler_for(flat, prompt=[9], reply=[1, 2], seed=1).choose(flat) == token
    assert sampler_for(flat, prompt=[5, 6, 7], seed=2).choose(flat) != token
    assert sampler_for(flat, prompt=[5, 6], seed=1).choose(flat) != token
    assert len({sampler_for(flat).choose(flat) for _ in range(3)}) > 1


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 99}, {0, 1, 2, 3, 4}),
        ({"top_p": 1e-30}, {1}),
        ({"top_p": 0.64}, {1, 3}),
        ({"top_p": 0.66}, {1, 3, 4}),
        ({"min_p": 0.3}, {1, 3, 4}),
        ({"min_p": 1.0}, {1}),
        ({"min_p": 0.3, "temperature": 0.5}, {1, 3}),  # the temperature comes first
        ({"top_k": 2, "top_p": 0.6}, {1}),  # top-p is a share of what top-k left
        ({"min_p": 0.6, "top_p": 0.6}, {1}),  # and of what min-p left
        ({"allowed_tokens": (0, 2, 4), "top_k": 2}, {0, 4}),
        ({"allowed_tokens": (0,), "logit_bias": {1: 100.0}}, {0}),
        ({"logit_bias": {2: 5.0}, "top_k": 1}, {2}),
    ],
)
def test_truncation(logits, options, tokens):
    assert kept(logits, **options) == tokens


def test_penalties_follow_the_bias_and_count_the_right_tokens(device):
    logits = torch.tensor([4.0, -4.0, 4.0, -4.0, 4.0], device=device)
    penalties = {"repetition_penalty": 2.0, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    sampler = sampler_for(logits, prompt=[0, 1], reply=[2, 2, 2, 3], logit_bias={0: 2.0}, temperature=0, **penalties)
    assert sampler.scores(logits).tolist() == [(4 + 2) / 2, -4 * 2, 4 / 2 - 1.5 - 0.25, -4 * 2 - 0.5 - 0.25, 4]


@pytest.mark.parametrize(
    ("prompt", "reply", "banned"),
    [([0], [], {4}), ([0], [1], {4, 2}), ([0], [1, 0], {4}), ([0], [3, 0, 1], {4, 2, 3}), ([0, 1], [], {4})],
)
def test_a_bad_word_cannot_be_completed_within_the_reply(logits, prompt, reply, banned):
    words = ((4,), (1, 2), (0, 1, 3))
    assert kept(logits, prompt=prompt, reply=reply, bad_words=words) == set(range(5)) - banned


def test_min_tokens_bans_stopping_until_reached(logits):
    options = {"min_tokens": 2, "stop_tokens": (1, 3)}
    assert kept(logits, reply=[0], **options) == {0, 2, 4}
    assert kept(logits, reply=[0, 0], **options) == {0, 1, 2, 3, 4}
    assert kept(logits, grammar({1, 2}), **options) == {2}
    assert kept(logits, grammar({1}), **options) == {1}


def test_a_grammar_mask_is_read_bit_by_bit(device):
    allowed = {0, 5, 31, 32, 63, 69}
    assert kept(torch.zeros(70, device=device), grammar(allowed | {90}, words=3)) == allowed


@pytest.mark.parametrize(
    ("prompt", "reply", "forced"),
    [
        ([0, 4], [0], False),
        ([0, 4], [0, 0], True),
        ([4, 0], [0], True),
        ([0], [0, 4, 0, 0], True),
        ([0], [0, 0, 0], False),
        ([4, 0, 2], [0, 0], False),
        ([4], [0, 0, 2, 0], False),
        ([4, 0, 0, 2, 4], [0], False),
    ],
)
def test_a_spent_thinking_budget_forces_the_end_marker(logits, prompt, reply, forced):
    budget = ThinkingBudget(tokens=2, start_token=4, end_token=2)
    sampler = sampler_for(logits, prompt, reply, thinking_budget=budget, logit_bias={2: -100.0}, seed=0)
    assert (sampler.choose(logits) == 2) == forced


def test_the_logits_are_left_as_they_were(logits):
    before = logits.clone()
    everything = {"top_k": 3, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 2.0, "logit_bias": {1: 1.0}}
    for options in [{}, {"temperature": 0}, everything, {"bad_words": ((1,),), "min_tokens": 1, "stop_tokens": (3,)}]:
        sampler_for(logits, **options).choose(logits)
        sampler_for(logits, **options).choose(logits, grammar({0, 1}))
    assert torch.equal(logits, before)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 2, "top_p": 0.5}, {"bad_words": ((2,),)}])
def test_broken_logits_yield_no_token(logits, value, options):
    logits[2] = value
    with pytest.raises(BrokenLogitsError):
        sampler_for(logits, **options).choose(logits)


@pytest.mark.parametrize("truncation", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5, "min_p": 0.1}])
def test_contradictory_constraints_yield_no_token(logits, truncation):
    for options, mask in [({"bad_words": ((1,),)}, None), ({"min_tokens": 1, "stop_tokens": (1,)}, None), ({}, {2})]:
        with pytest.raises(NoTokenAllowedError):
            sampler_for(logits, allowed_tokens=(1,), **options, **truncation).choose(logits, mask and grammar(mask))
