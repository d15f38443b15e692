"""Drives a runner as the batcher does, for one request."""

import torch

from v41.engine.batching.step import Chunk
from v41.engine.runner import Runner


def grammar(allowed, words=1):
    bits = sum(1 << token for token in allowed)
    return torch.frombuffer(bytearray(bits.to_bytes(4 * words, "little")), dtype=torch.int32)


def runner_with(engine, request, adaptive_verify=False):
    runner = Runner(engine, engine.model.group, adaptive_verify)
    runner.add(0, request)
    return runner


def read_prompt(runner, chunk, start=0, slot=0):
    end = len(runner.tokens(slot)) - 1
    for first in range(start, end, chunk):
        while (result := runner.prefill(Chunk(slot, first, min(first + chunk, end), end))).paused:
            pass
        assert not any(vars(result).values())


def reply_steps(
    runner, count, chunk=2048, start=0, mask_after=None, schedule=lambda result: result.drafts, ahead=False
):
    """The rounds' results, until there are `count` tokens or one fails. `mask_after(token)` is a grammar."""
    tokens, results, drafts = runner.tokens(0), [], []
    length = len(tokens)
    read_prompt(runner, chunk, start)
    while len(tokens) < length + count:
        masks = {0: torch.stack([mask_after(token) for token in [tokens[-1], *drafts]])} if mask_after else {}
        results.append(runner.decode({0: drafts}, masks, ahead)[0])
        if not results[-1].tokens:
            break
        drafts = schedule(results[-1])
    return results


def tokens_of(results):
    return [token for result in results for token in result.tokens]


def from_rank_0(group, result):
    """A `schedule` for several ranks."""
    return group.exchange(result.drafts)[0]
