"""Dequantisation in torch, a function for each format. Each takes the fields [blocks, field bytes] of `ops.matrix`."""

from collections.abc import Callable
from functools import cache

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.nn.functional import embedding

from v41.checkpoint.formats import MXFP8
from v41.ops.codebooks import codebook
from v41.ops.matrix import FLOAT_DTYPES, Layout

IQ1_SHIFT = 0.125
_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantize(layout: Layout, data: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
    """The matrix's `rows` as FP32 [rows, columns]."""
    planes = layout.fields(data, rows)
    if layout.type in FLOAT_DTYPES:
        values = planes[0].view(FLOAT_DTYPES[layout.type]).float()
    else:
        values = _DECODERS[layout.type](*planes)
    return values.reshape(-1, layout.columns)


def _fields(words: Tensor, width: int, count: int) -> Tensor:
    """The lowest `count` fields of `width` bits in each word, along a new last axis."""
    shifts = torch.arange(0, width * count, width, dtype=torch.int32, device=words.device)
    return (words.int()[..., None] >> shifts) & ((1 << width) - 1)


def _half(plane: Tensor) -> Tensor:
    return plane.contiguous().view(torch.float16).float()


def _words16(plane: Tensor) -> Tensor:
    return plane.view(torch.int16).int() & 0xFFFF


@cache
def _table(weight_type: Type, device: torch.device) -> Tensor:
    return torch.from_numpy(codebook(weight_type)).to(device, torch.float32)


@cache
def _sign_table(bits: int, device: torch.device) -> Tensor:
    """±1 [2^bits, 8]. With 7 bits, the eighth sign makes the number of minuses even."""
    minus = _fields(torch.arange(1 << bits, device=device), 1, 8)
    if bits == 7:
        minus[:, 7] = minus.sum(1) % 2
    return 1.0 - 2.0 * minus


def _entries(weight_type: Type, indices: Tensor) -> Tensor:
    return embedding(indices.int(), _table(weight_type, indices.device)).flatten(1)


def _signs(codes: Tensor, bits: int) -> Tensor:
    return embedding(codes.int(), _sign_table(bits, codes.device)).flatten(1)


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    """Multiplies each equal run of a block's `values` by one of its `scales`, in place."""
    return values.view(*scales.shape, -1).mul_(scales[..., None])


def _q8_0(codes: Tensor, d: Tensor) -> Tensor:
    return codes.view(torch.int8) * _half(d)


def _q5_k(nibbles: Tensor, header: Tensor, fifth_bits: Tensor) -> Tensor:
    d, d_min = _half(header[:, :4]).split(1, dim=1)
    first, second, rest = header[:, 4:].split(4, dim=1)  # eight 6-bit scales and eight 6-bit minima
    scales = torch.cat([first & 63, (rest & 15) | (first >> 6 << 4)], dim=1)
    minima = torch.cat([second & 63, (rest >> 4) | (second >> 6 << 4)], dim=1)
    shifts = torch.arange(8, dtype=torch.uint8, device=header.device)[:, None]
    fifth_bits = (fifth_bits[:, None] >> shifts) & 1
    nibbles = nibbles.unflatten(1, (4, 32))
    codes = torch.stack([nibbles & 15, nibbles >> 4], dim=2).flatten(1, 2) | (fifth_bits << 4)
    return _scaled(codes.float(), d * scales).sub_((d_min * minima)[..., None])


def _q6_k(nibbles: Tensor, high_bits: Tensor, scales: Tensor, d: Tensor) -> Tensor:
    nibbles = nibbles.unflatten(1, (2, 64))  # a block is two halves of 128 weights
    low = torch.cat([nibbles & 15, nibbles >> 4], dim=2)
    high = _fields(high_bits.unflatten(1, (2, 32)), 2, 4).transpose(2, 3).flatten(2)
    return _scaled((low | high << 4).flatten(1).float() - 32, _half(d) * scales.view(torch.int8))


def _iq4_nl(nibbles: Tensor, d: Tensor) -> Tensor:
    return _entries(Type.IQ4_NL, torch.cat([nibbles & 15, nibbles >> 4], dim=1)) * _half(d)


def _shifted_iq1(indices: Tensor, downwards: Tensor) -> Tensor:
    values = _entries(Type.IQ1_S, indices)
    return values.view(*downwards.shape, -1).add_(torch.where(downwards, -IQ1_SHIFT, IQ1_SHIFT)[..., None])


def _iq1_s(low: Tensor, high: Tensor, d: Tensor) -> Tensor:
    words = _words16(high)
    indices = low | (_fields(words, 3, 4).flatten(1) << 8)
    return _scaled(_shifted_iq1(indices, words >> 15 == 1), _half(d) * (2 * ((words >> 12) & 7) + 1))


def _iq1_m(low: Tensor, high: Tensor, scales: Tensor) -> Tensor:
    nibbles, words = _fields(high, 4, 2).flatten(1), _words16(scales)
    d_bits = ((words >> 12) << torch.arange(0, 16, 4, device=words.device)).sum(1, keepdim=True)
    d = d_bits.to(torch.int16).view(torch.float16).float()
    values = _shifted_iq1(low | ((nibbles & 7) << 8), nibbles >= 8)
    return _scaled(values, d * (2 * _fields(words, 3, 4).flatten(1) + 1))


def _iq2_xxs(groups: Tensor, d: Tensor) -> Tensor:
    indices = groups.unflatten(1, (8, 8))[..., :4]
    words = groups.view(torch.int32)[:, 1::2]
    values = _entries(Type.IQ2_XXS, indices).mul_(_signs(_fields(words, 7, 4), 7))
    return _scaled(values, _half(d) * (((words >> 28) & 15) + 0.5) / 4)


def _iq2_xs(codes: Tensor, scales: Tensor, d: Tensor) -> Tensor:
    words = _words16(codes)
    values = _entries(Type.IQ2_XS, words & 511).mul_(_signs(words >> 9, 7))
    return _scaled(values, _half(d) * (_fields(scales, 4, 2).flatten(1) + 0.5) / 4)


def _iq2_s(low: Tensor, signs: Tensor, high: Tensor, scales: Tensor, d: Tensor) -> Tensor:
    values = _entries(Type.IQ2_S, low | (_fields(high, 2, 4).flatten(1) << 8)).mul_(_signs(signs, 8))
    return _scaled(values, _half(d) * (_fields(scales, 4, 2).flatten(1) + 0.5) / 4)


def _iq3_xxs(indices: Tensor, signs_and_scales: Tensor, d: Tensor) -> Tensor:
    words = signs_and_scales.view(torch.int32)
    values = _entries(Type.IQ3_XXS, indices).mul_(_signs(_fields(words, 7, 4), 7))
    return _scaled(values, _half(d) * (((words >> 28) & 15) + 0.5) / 2)


@cache
def _e2m1_values(device: torch.device) -> Tensor:
    sizes = torch.tensor(_E2M1_SIZES, device=device)
    return torch.cat([sizes, -sizes])[:, None]


@cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(device)


def _decoded(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return _byte_values(dtype, codes.device)[codes.int()]


def _mxfp4(nibbles: Tensor, exponents: Tensor) -> Tensor:
    codes = torch.cat([nibbles & 15, nibbles >> 4], dim=1)
    return embedding(codes.int(), _e2m1_values(codes.device)).flatten(1) * _decoded(exponents, torch.float8_e8m0fnu)


def _mxfp8(codes: Tensor, exponents: Tensor) -> Tensor:
    return _decoded(codes, torch.float8_e4m3fn) * _decoded(exponents, torch.float8_e8m0fnu)


_DECODERS: dict[Type, Callable[..., Tensor]] = {
    Type.Q8_0: _q8_0,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ1_S: _iq1_s,
    Type.IQ1_M: _iq1_m,
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_S: _iq2_s,
    Type.IQ3_XXS: _iq3_xxs,
    Type.MXFP4: _mxfp4,
    MXFP8: _mxfp8,
}
