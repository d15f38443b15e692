"""Min-p, top-k and top-p on one row of scores. Dropped tokens get minus infinity; the best token always stays."""

import math

import torch
from torch import Tensor


def keep_min_p(scores: Tensor, min_p: float) -> Tensor:
    """Keep the tokens at least `min_p` times as likely as the best."""
    return scores.masked_fill(scores < scores.max() + math.log(min_p), -math.inf)


def keep_top_k(scores: Tensor, top_k: int) -> Tensor:
    """Keep the `top_k` best tokens, and any that tie with the last of them."""
    return scores.masked_fill(scores < scores.topk(top_k, sorted=False).values.min(), -math.inf)


def keep_top_p(scores: Tensor, top_p: float) -> Tensor:
    """Keep the fewest best tokens whose probabilities add up to `top_p`."""
    ordered, tokens = scores.sort(descending=True, stable=True)
    # FP64, because a GPU's running sum has no fixed order and a seed must give the same cut again.
    probabilities = ordered.softmax(0, dtype=torch.float64)
    mass_before = probabilities.cumsum(0) - probabilities
    return scores.scatter(0, tokens, ordered.masked_fill(mass_before >= top_p, -math.inf))
