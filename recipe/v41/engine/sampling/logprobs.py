"""Log-probabilities of the model's own distribution, before any sampling option."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogprobOptions:
    """Which tokens to report beside the one that stands at a position: the `top` most likely, then `tokens`."""

    top: int = 0
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Logprobs:
    """A row for each position, on the CPU. Column 0 is the token that stands there."""

    tokens: Tensor  # int32 [positions, columns]
    values: Tensor  # FP32 [positions, columns]
    ranks: Tensor  # int64 [positions]: how many tokens are at least as likely as that of column 0

    @staticmethod
    def join(parts: Sequence["Logprobs"]) -> "Logprobs":
        return Logprobs(
            torch.cat([part.tokens for part in parts]),
            torch.cat([part.values for part in parts]),
            torch.cat([part.ranks for part in parts]),
        )


def compute_logprobs(logits: Tensor, actual: Sequence[int], options: LogprobOptions) -> Logprobs:
    """Score `actual[i]` and its alternatives by `logits[i]`."""
    first = torch.tensor(actual, device=logits.device)[:, None]
    named = torch.tensor(options.tokens, dtype=torch.int64, device=logits.device).expand(len(actual), -1)
    tokens = torch.cat((first, logits.topk(options.top).indices, named), dim=1)
    picked = logits.gather(1, tokens)
    values = picked - logits.logsumexp(1, keepdim=True)
    ranks = (logits >= picked[:, :1]).sum(1)
    return Logprobs(tokens.int().cpu(), values.cpu(), ranks.cpu())
