import math

import pytest
import torch

from tests.engine.sampling.devices import on_each_device
from v41.ops.reference.noise import gumbel_noise

TOKENS = torch.arange(200_000)


def splitmix64(state):
    word = state % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


@on_each_device
@pytest.mark.parametrize("seed", [0, 7, -5, 2**63 - 1, 2**64 - 1])
def test_tensor_arithmetic_equals_exact_integers(device, seed):
    step, position, tokens = 0x9E3779B97F4A7C15, 1_000_000, [0, 1, 2, 511, 129_279]
    key = splitmix64(splitmix64(seed + step) + position * step)
    expected = [-math.log(-math.log(((splitmix64(key + token * step) >> 12) + 0.5) / 2**52)) for token in tokens]
    assert gumbel_noise(seed, position, torch.tensor(tokens, device=device)).tolist() == pytest.approx(expected)


def test_a_token_gets_the_same_draw_in_any_company():
    some = torch.tensor([90_001, 3, 17])
    assert torch.equal(gumbel_noise(1, 2, some), gumbel_noise(1, 2, TOKENS)[some])


def test_draws_follow_the_gumbel_distribution():
    quantiles = gumbel_noise(3, 4, TOKENS).double().neg().exp().neg().exp().sort().values
    distance = (quantiles - (TOKENS + 0.5) / len(TOKENS)).abs().max()
    assert distance < 1.95 / math.sqrt(len(TOKENS))  # Kolmogorov's bound at a level of 0.001


def test_neighbouring_seeds_positions_and_tokens_are_uncorrelated():
    rows = [gumbel_noise(seed, position, TOKENS + shift) for seed in (0, 1) for position in (0, 1) for shift in (0, 1)]
    correlations = torch.corrcoef(torch.stack(rows)) - torch.eye(len(rows))
    assert correlations.abs().max() < 4.5 / math.sqrt(len(TOKENS))
