"""RoPE's frequencies. Angles are formed from them on the fly, so no table limits the context."""

import math

import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry


def window_frequencies(geometry: Geometry) -> Tensor:
    """The frequencies of layers that have only their window."""
    return _geometric(geometry.rope_theta, geometry.rope_dim)


def compressed_frequencies(geometry: Geometry) -> Tensor:
    """The frequencies of layers that also read global rows: another base, stretched by YaRN at every position."""
    theta, dim, yarn = geometry.compress_rope_theta, geometry.rope_dim, geometry.yarn

    def pair_that_turns(times: float) -> float:
        return dim * math.log(yarn.original_context / (2 * math.pi * times)) / (2 * math.log(theta))

    low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(yarn.beta_slow)), dim - 1)
    stretch = ((torch.arange(dim // 2, dtype=torch.float32) - low) / max(high - low, 0.001)).clamp(0, 1)
    plain = _geometric(theta, dim)
    return plain * (1 - stretch) + plain / yarn.factor * stretch


def _geometric(theta: float, dim: int) -> Tensor:
    frequencies: Tensor = 1 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    return frequencies
