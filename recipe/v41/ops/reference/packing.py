"""Global rows as their 4-bit codes, two to a byte and the earlier one low, and then a scale byte for each block."""

import math
from functools import cache

import torch
from torch import Tensor

from v41.ops.operands import ROUNDING_BLOCKS, Rounding
from v41.ops.reference.rounding import codes_and_scales

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN = 8
_NAN_SCALE = 0xFF
_SCALE_TYPES = {Rounding.LATENT: torch.float8_e4m3fn, Rounding.INDEX: torch.float8_e8m0fnu}


def pack(x: Tensor, rounding: Rounding) -> Tensor:
    """Quantises x by `rounding`, and packs it as uint8 [..., packed bytes]."""
    codes, scales = codes_and_scales(x, rounding)
    magnitudes = torch.bucketize(codes.abs().nan_to_num(), torch.tensor(_MAGNITUDES, device=x.device))
    nibbles = (magnitudes + _SIGN * codes.signbit()).flatten(-2).to(torch.uint8)
    scale_bytes = scales.to(_SCALE_TYPES[rounding]).view(torch.uint8).masked_fill(codes[..., :1].isnan(), _NAN_SCALE)
    return torch.cat([nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scale_bytes.flatten(-2)], dim=-1)


def values_of(rows: Tensor, rounding: Rounding) -> Tensor:
    """The FP16 values of `rows`, which may be packed or FP16 already."""
    if rows.dtype != torch.uint8:
        return rows
    block_bytes = ROUNDING_BLOCKS[rounding] // 2
    blocks = rows.shape[-1] // (block_bytes + 1)
    codes = rows[..., : blocks * block_bytes].unflatten(-1, (blocks, block_bytes))
    entries = torch.add(codes.int(), rows[..., blocks * block_bytes :, None].int(), alpha=256)
    pairs = _value_pairs(rounding, rows.device).index_select(0, entries.flatten())
    return pairs.view(torch.float16).view(*rows.shape[:-1], 2 * blocks * block_bytes)


@cache
def _value_pairs(rounding: Rounding, device: torch.device) -> Tensor:
    """For each scale byte and each byte of codes, its two FP16 values as one int32."""
    every_byte = torch.arange(256)
    codes = torch.tensor([math.copysign(magnitude, sign) for sign in (1, -1) for magnitude in _MAGNITUDES])
    pairs = torch.stack([codes[every_byte % 16], codes[every_byte // 16]], dim=1)
    scales = every_byte.to(torch.uint8).view(_SCALE_TYPES[rounding]).float()
    return (scales[:, None, None] * pairs).half().view(torch.int32).flatten().to(device)
