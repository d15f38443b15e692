"""The runner's bookkeeping, on an engine whose logits are a table of the last token."""

import math
from types import SimpleNamespace

import pytest
import torch

from v41.engine.runner import Request, Runner
from v41.engine.sampling.failures import BrokenLogitsError
from v41.engine.sampling.logprobs import LogprobOptions
from v41.engine.sampling.options import SamplingOptions

VOCAB = 16
TABLE = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]


class TableEngine:
    logit_rows = 2

    def __init__(self, table=TABLE):
        self.table = table
        self.calls = []

    def prefill(self, tokens, start, stop, logits_from):
        self.calls.append(("prefill", start, stop, logits_from))
        return torch.tensor(tokens[max(start, logits_from) : stop], dtype=torch.int64)

    def logits(self, hidden):
        assert 1 <= len(hidden) <= self.logit_rows
        self.calls.append(("logits", len(hidden)))
        return self.table[hidden]

    def decode(self, tokens, start):
        self.calls.append(("decode", *tokens[start:]))
        return self.table[tokens[start:]]


def run(request, engine, chunk, steps, rank=0, broadcast=lambda token: token):
    group = SimpleNamespace(rank=rank, device=torch.device("cpu"), broadcast_int=broadcast)
    runner = Runner(request, engine, group, VOCAB)
    length = len(request.prompt) + len(request.reply)
    spans = [(start, min(start + chunk, length)) for start in range(0, length, chunk)]
    results = []
    for span in [*spans, *((position, position + 1) for position in range(length, length + steps - 1))]:
        runner.forward(*span)
        results.append(runner.sample())
    assert not any(result.tokens or result.prompt_logprobs for result in results[: len(spans) - 1])
    return results[len(spans) - 1 :]


def tokens_of(results):
    return [token for result in results for token in result.tokens]


def test_a_last_chunk_of_one_token_is_still_a_prefill():
    engine = TableEngine()
    first, second = tokens_of(run(Request(PROMPT, SamplingOptions(temperature=0)), engine, chunk=7, steps=2))
    assert (first, second) == (TABLE[PROMPT[-1]].argmax(), TABLE[first].argmax())
    assert engine.calls == [("prefill", 0, 7, 7), ("prefill", 7, 8, 7), ("logits", 1), ("decode", first)]


@pytest.mark.parametrize("chunk", [1, 3, 7, 8, 20])
def test_prompt_scores_come_whole_with_the_first_token(chunk):
    first, second = run(Request(PROMPT, prompt_logprobs=LogprobOptions()), TableEngine(), chunk, steps=2)
    torch.testing.assert_close(first.prompt_logprobs.values[:, 0], TABLE.log_softmax(1)[PROMPT[:-1], PROMPT[1:]])
    assert second.prompt_logprobs is None


def test_logprobs_ignore_the_sampling_options():
    request = Request([3], SamplingOptions(temperature=0.5, logit_bias={7: 100.0}), LogprobOptions(), LogprobOptions())
    (result,) = run(request, TableEngine(), chunk=1, steps=1)
    assert result.tokens == [7]
    assert result.logprobs.values.item() == pytest.approx(TABLE[3].log_softmax(0)[7].item())
    assert result.prompt_logprobs is None


def test_other_ranks_make_the_same_calls_with_the_token_of_rank_0():
    request = Request(PROMPT, prompt_logprobs=LogprobOptions(top=1))
    leader, follower = TableEngine(), TableEngine(-TABLE)
    tokens = tokens_of(run(request, leader, chunk=3, steps=6))
    sent = iter(tokens)
    assert tokens_of(run(request, follower, chunk=3, steps=6, rank=1, broadcast=lambda _: next(sent))) == tokens
    assert follower.calls == leader.calls


def test_an_interrupted_request_goes_on_as_it_would_have():
    options = SamplingOptions(seed=5, frequency_penalty=2.0)
    whole = tokens_of(run(Request(PROMPT, options), TableEngine(), chunk=3, steps=12))
    resumed = run(Request(PROMPT, options, None, LogprobOptions(), reply=whole[:5]), TableEngine(), chunk=3, steps=7)
    assert tokens_of(resumed) == whole[5:]
    assert resumed[0].prompt_logprobs is None


@pytest.mark.parametrize("token", [PROMPT[2], PROMPT[-1]])
def test_nan_logits_fail_the_request(token):
    table = TABLE.clone()
    table[token, 0] = math.nan
    (result,) = run(Request(PROMPT, prompt_logprobs=LogprobOptions()), TableEngine(table), chunk=3, steps=1)
    assert result.tokens == []
    assert isinstance(result.failure, BrokenLogitsError)
