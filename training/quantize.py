"""Quantisers for the two IQ types that the pocket model uses. The gguf package can only read them."""

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.ops.codebooks import codebook

_XXS_SHAPE = (8, 4, 8)  # a block's groups, a group's lattice points, a point's weights
_XXS_LEVELS = 16
_XXS_TYPICAL_WEIGHT = 22.0  # the root mean square of a well-scaled group, in the lattice's units
_XXS_LEVELS_TRIED = (-2, -1, 0, 1, 2)
_SIGN_BITS = 7  # the eighth sign makes the number of negative weights even
_NL_BLOCK = 32
_SMALLEST_SCALE = 2.0**-24


def iq2_xxs(values: Tensor) -> Tensor:
    """Quantises each row of `values` to IQ2_XXS bytes."""
    points = values.float().reshape(-1, *_XXS_SHAPE)
    lattice = torch.tensor(codebook(Type.IQ2_XXS), device=values.device).float()
    negative = points < 0
    smallest = torch.zeros_like(negative).scatter(-1, points.abs().argmin(-1, keepdim=True), True)
    negative ^= smallest & (negative.sum(-1, keepdim=True) % 2 == 1)
    sizes = torch.where(negative, -points, points)

    # A group's scale is d * (level + 0.5) / 4.
    ideal = points.square().mean((2, 3)).sqrt() / _XXS_TYPICAL_WEIGHT
    d = (4 * ideal.amax(1, keepdim=True) / (_XXS_LEVELS - 2)).clamp(min=_SMALLEST_SCALE).half()
    nearest = (4 * ideal / d - 0.5).round()
    tries = []
    for step in _XXS_LEVELS_TRIED:
        level = (nearest + step).clamp(0, _XXS_LEVELS - 1)
        scale = (d * (level + 0.5) / 4)[..., None, None]
        errors, entries = (scale**2 * lattice.square().sum(1) - (2 * scale * sizes) @ lattice.T).min(-1)
        tries.append((errors.sum(-1, keepdim=True), level[..., None], entries))
    errors, levels, entries = map(torch.stack, zip(*tries, strict=True))
    best = errors.argmin(0, keepdim=True)
    level, entries = levels.take_along_dim(best, 0)[0].long(), entries.take_along_dim(best, 0)[0]

    signs = negative[..., :_SIGN_BITS].flatten(2).long()
    word = (signs << torch.arange(signs.shape[2], device=values.device)).sum(2, keepdim=True) | level << signs.shape[2]
    groups = torch.cat([entries.to(torch.uint8), word.view(torch.uint8)[..., :4]], dim=2)
    return torch.cat([d.view(torch.uint8), groups.flatten(1)], dim=1).view(*values.shape[:-1], -1)


def iq4_nl(values: Tensor) -> Tensor:
    """Quantises each row of `values` to IQ4_NL bytes."""
    blocks = values.float().reshape(-1, _NL_BLOCK)
    levels = torch.tensor(codebook(Type.IQ4_NL), device=values.device).float()[:, 0]
    d = (blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / levels[0]).half()
    low, high = (blocks[..., None] - d[..., None] * levels).abs().argmin(-1).to(torch.uint8).chunk(2, dim=1)
    return torch.cat([d.view(torch.uint8), low | high << 4], dim=1).view(*values.shape[:-1], -1)
