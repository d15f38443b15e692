"""Orders of a block's bits in which the kernels unpack it with fewer instructions. Each is a permutation, so lossless.

`formats.cuh` reads blocks in these orders. Bit b of byte i is bit 8i + b, as in a little-endian word.
"""

from collections.abc import Callable
from functools import cache

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

_GROUPS = 8  # of 32 weights, in a block


def _iq2(group_order: list[int], block_bytes: int) -> list[int]:
    """The groups are 64 bits each, after a 16-bit scale."""
    groups = [16 + 64 * group + bit for group in range(_GROUPS) for bit in group_order]
    return [*range(16), *groups, *range(16 + len(groups), 8 * block_bytes)]


def _iq2_xxs() -> list[int]:
    """Moves sign i of a group's j-th eight weights to bit 4i + j of the group's second word."""
    return _iq2([*range(32), *(32 + 7 * j + i for i in range(7) for j in range(4)), *range(60, 64)], 66)


def _iq2_xs() -> list[int]:
    """Orders a group like IQ2_XXS: the indices' low bytes, then the signs, with the indices' ninth bits on top."""
    low_bytes = [16 * j + bit for j in range(4) for bit in range(8)]
    return _iq2([*low_bytes, *(16 * j + bit for bit in (*range(9, 16), 8) for j in range(4))], 74)


def _q5_k() -> list[int]:
    """Each group gets its own word of fifth bits and its own four of nibbles.

    Weight 4i + b has bit i of byte b in the first, and nibble i % 2 of byte b in word i // 2 of the others.
    """
    fifth_bits = [8 * (16 + 4 * i + b) + group for group in range(_GROUPS) for b in range(4) for i in range(8)]
    nibbles = [
        8 * (48 + 32 * (group // 2) + 4 * (2 * word + half) + b) + 4 * (group % 2) + bit
        for group in range(_GROUPS)
        for word in range(4)
        for b in range(4)
        for half in range(2)
        for bit in range(4)
    ]
    return [*range(8 * 16), *fifth_bits, *nibbles]


def _q6_k() -> list[int]:
    """Each group gets its own four words of nibbles, ordered as Q5_K's, and its own two of high bits.

    Weight 4i + b has pair i % 4 of byte b in word i // 4 of those.
    """
    nibbles = [
        8 * (64 * (group // 4) + 32 * (group % 2) + 4 * (2 * word + half) + b) + 4 * (group // 2 % 2) + bit
        for group in range(_GROUPS)
        for word in range(4)
        for b in range(4)
        for half in range(2)
        for bit in range(4)
    ]
    high_bits = [
        8 * (128 + 32 * (group // 4) + 4 * (4 * word + pair) + b) + 2 * (group % 4) + bit
        for group in range(_GROUPS)
        for word in range(2)
        for b in range(4)
        for pair in range(4)
        for bit in range(2)
    ]
    return [*nibbles, *high_bits, *range(8 * 192, 8 * 210)]


_ORDERS: dict[Type, Callable[[], list[int]]] = {
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ2_XS: _iq2_xs,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
}


def is_reordered(weight_type: Type) -> bool:
    return weight_type in _ORDERS


def reordered(weight_type: Type, blocks: Tensor, back: bool = False) -> Tensor:
    """Converts `blocks`, uint8 [..., block bytes], from ggml's bit order to ours, or the other way with `back`."""
    if weight_type not in _ORDERS:
        return blocks
    by_byte = blocks.reshape(-1, blocks.shape[-1]).T.contiguous()  # whole rows are far quicker to gather
    result = torch.zeros_like(by_byte)
    for bit, (source_bytes, source_bits) in enumerate(_sources(weight_type, back, blocks.device)):
        sources = by_byte.index_select(0, source_bytes)  # copies rows, where indexing would go byte by byte
        result |= sources.bitwise_right_shift_(source_bits).bitwise_and_(1).bitwise_left_shift_(bit)
    return result.T.reshape(blocks.shape)


@cache
def _sources(weight_type: Type, back: bool, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """For each of a byte's bits, the byte and the bit that it comes from, in every byte of the block."""
    order = torch.tensor(_ORDERS[weight_type]())
    places = (order.argsort() if back else order).view(-1, 8).T.to(device)
    return [(place // 8, (place % 8).to(torch.uint8)[:, None]) for place in places]
