import pytest
import torch

from tests.engine.sampling.devices import on_each_device
from v41.engine.sampling.logprobs import LogprobOptions, compute_logprobs

PROBABILITIES = torch.tensor([[0.1, 0.4, 0.2, 0.3], [0.6, 0.05, 0.25, 0.1]])


@on_each_device
@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        (LogprobOptions(), [[2], [0]]),
        (LogprobOptions(top=2), [[2, 1, 3], [0, 0, 2]]),
        (LogprobOptions(top=4), [[2, 1, 3, 2, 0], [0, 0, 2, 3, 1]]),
        (LogprobOptions(tokens=(3, 0)), [[2, 3, 0], [0, 3, 0]]),
    ],
)
def test_the_actual_token_comes_first(device, options, tokens):
    scores = compute_logprobs((PROBABILITIES.log() + 7).to(device), [2, 0], options)
    assert scores.tokens.tolist() == tokens
    assert scores.ranks.tolist() == [3, 1]
    torch.testing.assert_close(scores.values.exp(), PROBABILITIES.gather(1, torch.tensor(tokens)))
