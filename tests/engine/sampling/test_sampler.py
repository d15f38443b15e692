"""What each option means, on every backend."""

import math

import pytest
import torch

from tests.engine.sampling.replies import grammar
from tests.shim.launcher import ShimLauncher
from v41.checkpoint.synth import TINY
from v41.engine.sampling.inputs import SamplingInputs
from v41.engine.sampling.options import BrokenLogitsError, NoTokenAllowedError, SamplingOptions, ThinkingBudget
from v41.engine.sampling.sampler import Sampler
from v41.memory.transfers import copy_now
from v41.ops.cuda.backend import CudaOps
from v41.ops.operands import Rows
from v41.ops.reference.backend import ReferenceOps
from v41.ops.reference.sampling import scores_of
from v41.ops.toolchain.driver import DriverLauncher
from v41.ops.workspace import HeapWorkspace

CPU = torch.device("cpu")
PROBABILITIES = [0.1, 0.4, 0.05, 0.25, 0.2]
LOGITS = torch.tensor(PROBABILITIES).log()


@pytest.fixture(scope="module", params=["reference", "shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """The ops and their device."""
    if request.param == "reference":
        return ReferenceOps(TINY, CPU), CPU
    launcher = ShimLauncher() if request.param == "shim" else DriverLauncher(torch.device("cuda", 0))
    return CudaOps(TINY, launcher, HeapWorkspace(launcher.device)), launcher.device


def prepared(logits, mask, device=CPU, prompt=(0,), reply=(), seed=0, **options):
    inputs = SamplingInputs(len(logits), 1, device)
    sampler = Sampler(SamplingOptions(**options), seed, prompt, inputs)
    sampler.record(reply)
    sampler.prepare([], mask)
    copy_now(inputs.fetches(1))
    return sampler, inputs


def rows_at(positions):
    return Rows(positions, torch.zeros_like(positions), 1 << 20)


def choose(backend, logits, mask=None, prompt=(0,), reply=(), **options):
    ops, device = backend
    sampler, inputs = prepared(logits, mask, device, prompt, reply, **options)
    position = torch.tensor([len(prompt) + len(reply) - 1], dtype=torch.int32, device=device)
    token = int(ops.sample(logits[None].to(device), rows_at(position), inputs.parameters, inputs.constraints[:1]))
    if token < 0:
        raise sampler.failure(token)
    return token


def draws(backend, logits, rounds, **options):
    ops, device = backend
    sampler, inputs = prepared(logits, None, device, **options)
    sampler.prepare([0] * 5, None)
    copy_now(inputs.fetches(6))
    rows, positions = logits.repeat(6, 1).to(device), torch.arange(6 * rounds, dtype=torch.int32, device=device)
    return torch.cat(
        [ops.sample(rows, rows_at(six), inputs.parameters, inputs.constraints) for six in positions.split(6)]
    )


def scores(logits, mask=None, **options):
    _, inputs = prepared(logits, mask, **options)
    return scores_of(logits, inputs.parameters[0], inputs.constraints.masks[0], inputs.constraints.drafts[0])


def kept(logits, mask=None, **options):
    return set(scores(logits, mask, **options).isfinite().nonzero().flatten().tolist())


def test_greedy_takes_the_first_of_the_best(backend):
    assert choose(backend, torch.tensor([1.0, 3.0, 3.0, 2.0]), temperature=0) == 1


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"temperature": 2, "top_k": 3}, [0, 0.4**0.5, 0, 0.25**0.5, 0.2**0.5]),
    ],
)
def test_draws_follow_the_distribution(backend, options, weights):
    tokens = draws(backend, LOGITS, 300, seed=11, **options)
    for count, weight in zip(tokens.bincount(minlength=5).tolist(), weights, strict=True):
        share = weight / sum(weights)
        assert abs(count - len(tokens) * share) <= 4 * math.sqrt(len(tokens) * share * (1 - share))


def test_a_draw_depends_on_seed_and_position_alone(backend):
    flat = torch.zeros(100_000)
    token = choose(backend, flat, prompt=[5, 6, 7], seed=-1)
    assert choose(backend, flat, prompt=[9], reply=[1, 2], seed=2**64 - 1) == token
    assert choose(backend, flat, prompt=[5, 6, 7], seed=2) != token
    assert choose(backend, flat, prompt=[5, 6], seed=-1) != token


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 2**63 - 1}, {0, 1, 2, 3, 4}),
        ({"top_p": 1e-300}, {1}),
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
def test_truncation(backend, options, tokens):
    assert set(draws(backend, LOGITS, 15, **options).tolist()) == tokens


@pytest.mark.parametrize(("options", "tokens"), [({"top_k": 2}, {0, 1, 3, 4}), ({"top_p": 0.4}, {0, 1})])
def test_top_k_keeps_all_ties_and_top_p_the_first(backend, options, tokens):
    assert set(draws(backend, torch.tensor([1.0, 1.0, 0.0, 1.0, 1.0]), 15, **options).tolist()) == tokens


def test_penalties_follow_the_bias_and_count_the_right_tokens():
    logits = torch.tensor([4.0, -4.0, 4.0, -4.0, 4.0])
    penalties = {"repetition_penalty": 2.0, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    penalised = scores(logits, prompt=[0, 1], reply=[2, 2, 2, 3], logit_bias={0: 2.0}, temperature=0, **penalties)
    assert penalised.tolist() == [(4 + 2) / 2, -4 * 2, 4 / 2 - 1.5 - 0.25, -4 * 2 - 0.5 - 0.25, 4]


@pytest.mark.parametrize(
    ("prompt", "reply", "banned"),
    [([0], [], {4}), ([0], [1], {4, 2}), ([0], [1, 0], {4}), ([0], [3, 0, 1], {4, 2, 3}), ([0, 1], [], {4})],
)
def test_a_bad_word_cannot_be_completed_within_the_reply(prompt, reply, banned):
    words = ((4,), (1, 2), (0, 1, 3))
    assert kept(LOGITS, prompt=prompt, reply=reply, bad_words=words) == set(range(5)) - banned


def test_min_tokens_bans_stopping_until_reached():
    options = {"min_tokens": 2, "stop_tokens": (1, 3)}
    assert kept(LOGITS, reply=[0], **options) == {0, 2, 4}
    assert kept(LOGITS, reply=[0, 0], **options) == {0, 1, 2, 3, 4}
    assert kept(LOGITS, grammar({1, 2}), **options) == {2}
    assert kept(LOGITS, grammar({1}), **options) == {1}


def test_a_grammar_mask_is_read_bit_by_bit():
    allowed = {0, 5, 31, 32, 63, 69}
    assert kept(torch.zeros(70), grammar(allowed | {90}, words=3)) == allowed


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
        ([4], [0, 4], True),  # a marker quoted in the thinking does not renew the budget
        ([4], [2, 0, 4, 0, 0], False),  # nor does one in the answer, such as a file being written, begin a block
        ([0, 2], [0, 4, 0, 0], False),
    ],
)
def test_a_spent_thinking_budget_forces_the_end_marker(backend, prompt, reply, forced):
    budget = ThinkingBudget(tokens=2, start_token=4, end_token=2)
    token = choose(backend, LOGITS, None, prompt, reply, thinking_budget=budget, logit_bias={2: -100.0})
    assert (token == 2) == forced


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 2, "top_p": 0.5}, {"bad_words": ((2,),)}])
def test_broken_logits_yield_no_token(backend, value, options):
    logits = LOGITS.clone()
    logits[2] = value
    with pytest.raises(BrokenLogitsError):
        choose(backend, logits, **options)


@pytest.mark.parametrize("truncation", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5, "min_p": 0.1}])
def test_contradictory_constraints_yield_no_token(backend, truncation):
    for options, mask in [({"bad_words": ((1,),)}, None), ({"min_tokens": 1, "stop_tokens": (1,)}, None), ({}, {2})]:
        with pytest.raises(NoTokenAllowedError):
            choose(backend, LOGITS, mask and grammar(mask), allowed_tokens=(1,), **options, **truncation)
