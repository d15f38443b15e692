"""Sampling with drafts keeps the target's distribution. The target is a Markov chain, so each step can be counted."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.engine.sampling.replies import grammar, reply_steps, tokens_of
from tests.engine.sampling.table_engine import TableDrafter, TableEngine
from v41.engine.runner import Request
from v41.engine.sampling.options import SamplingOptions
from v41.ops.reference.backend import ReferenceOps
from v41.ops.reference.noise import gumbel_noise

VOCAB = 6
TOKENS = 2000
LEVEL = 1e-3
TARGET, ERROR = torch.randn(2, VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
DRAFTER = TARGET + 0.8 * ERROR

SETTINGS = {
    "plain": {},
    "cold": {"temperature": 0.6},
    "top-k and top-p": {"temperature": 1.4, "top_k": 5, "top_p": 0.85},
    "min-p and bias": {"min_p": 0.15, "logit_bias": {2: 1.0, 4: -0.5}},
    "grammar": {"top_p": 0.95},
}


def allowed_after(token):
    return [each for each in range(VOCAB) if (each + token) % 3]


def expected_after(token, setting):
    """The distribution of the token after `token`, worked out from the sampling options' definitions."""
    options = SamplingOptions(**SETTINGS[setting])
    candidates = allowed_after(token) if setting == "grammar" else range(VOCAB)
    weights = np.zeros(VOCAB)
    for each in candidates:
        weights[each] = np.exp((TARGET[token, each].item() + options.logit_bias.get(each, 0)) / options.temperature)
    weights[weights < options.min_p * weights.max()] = 0
    order = np.argsort(-weights)
    weights[order[options.top_k or VOCAB :]] = 0
    weights[order[np.cumsum(weights[order]) - weights[order] >= options.top_p * weights.sum()]] = 0
    return weights / weights.sum()


def steps_of(setting, count=TOKENS, backend=ReferenceOps, own_seed=None):
    engine = TableEngine(TARGET, TableDrafter(DRAFTER, own_seed), backend=backend)
    mask_after = (lambda token: grammar(allowed_after(token))) if setting == "grammar" else None
    runner = engine.runner(Request([0], SamplingOptions(seed=7, **SETTINGS[setting])))
    return reply_steps(runner, count, mask_after=mask_after)


def p_value(steps, setting):
    """The p-value of Pearson's test on the counts of each pair of neighbouring tokens."""
    counts = np.zeros((VOCAB, VOCAB))
    for before, after in pairwise([0, *tokens_of(steps)]):
        counts[before, after] += 1
    expected = counts.sum(1, keepdims=True) * [expected_after(token, setting) for token in range(VOCAB)]
    possible = expected > 0
    if counts[~possible].any():
        return 0.0
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    freedom = possible.sum() - possible.any(1).sum()
    return torch.special.gammaincc(torch.tensor(freedom / 2), torch.tensor(statistic / 2)).item()


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_distribution_is_kept(setting):
    steps = steps_of(setting)
    assert {len(step.tokens) for step in steps} == {1, 2, 3, 4, 5, 6}
    assert p_value(steps, setting) > LEVEL


class LenientOps(ReferenceOps):
    """Also accepts a draft that is the target's likeliest token."""

    def accept_drafts(self, choices, tokens, rows, sequences):
        choices[:-1] = torch.where(TARGET[tokens[:-1]].argmax(1) == tokens[1:], tokens[1:], choices[:-1])
        return super().accept_drafts(choices, tokens, rows, sequences)


class RedrawingOps(ReferenceOps):
    """After a rejection it draws afresh from the target, which gives the rejected draft a second chance."""

    def accept_drafts(self, choices, tokens, rows, sequences):
        acceptance = super().accept_drafts(choices, tokens, rows, sequences)
        if (row := int(acceptance.accepted)) < len(choices) - 1:
            noise = gumbel_noise(99, int(rows.positions[row]), torch.arange(VOCAB))
            choices[row] = acceptance.anchors.tokens[0] = (TARGET[tokens[row]] + noise).argmax()
        return acceptance


@pytest.mark.parametrize("backend", [LenientOps, RedrawingOps])
def test_a_broken_acceptance_rule_is_caught(backend):
    assert p_value(steps_of("plain", backend=backend), "plain") < LEVEL**2


def test_shared_draws_raise_acceptance():
    shared, separate = (len(steps_of("plain", 400, own_seed=seed)) for seed in (None, 8))
    assert 1.5 * shared < separate
