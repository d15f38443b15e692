"""Drives a runner as vLLM's scheduler does."""

import torch


def grammar(allowed, words=1):
    bits = sum(1 << token for token in allowed)
    return torch.frombuffer(bytearray(bits.to_bytes(4 * words, "little")), dtype=torch.int32)


def reply_steps(runner, count, chunk=2048, start=0, mask_after=None, schedule=lambda result: result.drafts):
    """The steps that give tokens, until there are `count` or one fails. `mask_after(token)` is a grammar."""
    length, results, drafts = len(runner.tokens), [], []
    for first in range(start, length - chunk, chunk):
        runner.forward(first, start := first + chunk)
        assert not any(vars(runner.sample()).values())
    while len(runner.tokens) < length + count:
        runner.forward(start, len(runner.tokens) + len(drafts), drafts)
        masks = mask_after and torch.stack([mask_after(token) for token in [runner.tokens[-1], *drafts]])
        results.append(runner.sample(masks))
        if not results[-1].tokens:
            break
        start, drafts = len(runner.tokens) - 1, schedule(results[-1])
    return results


def tokens_of(results):
    return [token for result in results for token in result.tokens]


def from_rank_0(group, result):
    """A `schedule` for several ranks."""
    return [token for token in map(group.broadcast_int, [*result.drafts, *[-1] * 5][:5]) if token >= 0]
