"""The three roundings that the model was trained with. Scales and codes are found in FP32, as they were there."""

import torch
from torch import Tensor

from v41.ops.operands import ROUNDING_BLOCKS, Rounding

E4M3_MAX = 448.0
E2M1_MAX = 6.0
_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1


def apply_rounding(x: Tensor, rounding: Rounding) -> Tensor:
    if rounding is Rounding.NONE:
        return x
    codes, scale = codes_and_scales(x, rounding)
    return (codes * scale).flatten(-2).to(x.dtype)


def codes_and_scales(x: Tensor, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """Quantises x to FP32 codes [..., blocks, block] and scales [..., blocks, 1]."""
    blocks = x.float().unflatten(-1, (-1, ROUNDING_BLOCKS[rounding]))
    largest = blocks.abs().amax(-1, keepdim=True)
    if rounding is Rounding.WINDOW:
        scale = _power_of_two_above(largest.clamp(min=1e-4) * (1 / E4M3_MAX))
        codes = _e4m3(blocks / scale)
    elif rounding is Rounding.LATENT:
        # A tensor as divisor: on a GPU, torch turns division by a number into a product, which changes ties.
        scale = _e4m3(largest.clamp(min=E2M1_MAX * 2**-9) / torch.full_like(largest, E2M1_MAX))
        codes = _e2m1(blocks / scale)
    else:
        scale = _power_of_two_above(largest.clamp(min=E2M1_MAX * 2**-126) * (1 / E2M1_MAX))
        codes = _e2m1(blocks / scale)
    return codes, scale


def _power_of_two_above(v: Tensor) -> Tensor:
    return ((v.view(torch.int32) + _MANTISSA_MASK) & ~_MANTISSA_MASK).view(torch.float32)


def _to_small_float(v: Tensor, mantissa_bits: int, least_normal: float, largest: float) -> Tensor:
    v = v.clamp(-largest, largest)
    binade = (v.abs().clamp(min=least_normal).view(torch.int32) & ~_MANTISSA_MASK).view(torch.float32)
    step = binade * 2.0**-mantissa_bits
    return torch.round(v / step) * step


def _e4m3(v: Tensor) -> Tensor:
    return _to_small_float(v, mantissa_bits=3, least_normal=2**-6, largest=E4M3_MAX)


def _e2m1(v: Tensor) -> Tensor:
    return _to_small_float(v, mantissa_bits=1, least_normal=1.0, largest=E2M1_MAX)
