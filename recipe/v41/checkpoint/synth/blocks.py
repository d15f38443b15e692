"""Random quantised matrices, made at the speed of the random generator.

In these types every bit pattern is a valid block, as long as its scale is finite. So a block is random bytes with
a chosen scale, and no quantiser runs.
"""

from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize
from numpy.typing import NDArray

from v41.checkpoint.formats import DRAFTER_TYPES, MXFP8, SUPPORTED_TYPE_NAMES, SUPPORTED_TYPES, block_values, row_bytes

_CALIBRATION_VALUES = 1 << 17
_NIBBLE_BITS = 4
# A Q5_K value is d * scale * code - dmin * minimum. With a minimum near its scale, this dmin / d centres codes 0 to 31.
_Q5_K_MINIMUM_RATIO = 15.5
_Q5_K_MINIMUM_JITTER = 4  # so that a kernel which confuses scale and minimum is still wrong
_Q5_K_SCALE_WORDS = slice(2, 8)
_Q5_K_SCALE_PATTERNS = 1024
_Q5_K_MAX_SCALE = 63
# IQ1_M keeps its scale in the top nibbles of its last four 16-bit words, lowest nibble first.
_IQ1_M_SCALE_WORDS = 4
_IQ1_M_SCALE_SHIFT = 12
_E8M0_BIAS = 127
_E4M3_NAN = 0x7F
_CODE_STD = {GGMLQuantizationType.MXFP4: 2.926, MXFP8: 100.5}  # over all finite codes


def random_blocks(
    type: GGMLQuantizationType, rows: int, columns: int, rng: np.random.Generator, std: float
) -> NDArray[np.uint8]:
    """A [rows, row_bytes] matrix whose values have mean zero and a standard deviation of about `std`."""
    if type in DRAFTER_TYPES:
        return _power_scaled_blocks(type, rows, columns, rng, std)
    if type not in SUPPORTED_TYPES:
        raise ValueError(f"cannot make {type.name} blocks, only {SUPPORTED_TYPE_NAMES}")
    shape = (rows, row_bytes(type, columns))
    if block_values(type) == 1:
        half_width = np.float32(std * np.sqrt(3))  # of the uniform distribution with that deviation
        values = rng.random((rows, columns), dtype=np.float32)
        values *= 2 * half_width
        values -= half_width
        return encode_floats(type, values).reshape(shape)
    return _scaled_blocks(type, rows * columns // block_values(type), rng, std / _unit_std(type)).reshape(shape)


def encode_floats(type: GGMLQuantizationType, values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """The bytes of `values` as F32, F16 or BF16."""
    if type == GGMLQuantizationType.BF16:
        return values.view(np.uint16)[..., 1::2].copy().view(np.uint8)  # the high halves: rounds towards zero
    return quantize(values, type).view(np.uint8)


def _power_scaled_blocks(
    type: GGMLQuantizationType, rows: int, columns: int, rng: np.random.Generator, std: float
) -> NDArray[np.uint8]:
    """Random MXFP4 or MXFP8 blocks. Their scales mix the two nearest powers of two, to give the deviation `std`."""
    count, size = rows * columns // block_values(type), rows * row_bytes(type, columns)
    blocks = _random_words(rng, -(-size // 2)).view(np.uint8)[:size].reshape(count, -1)
    if type == MXFP8:
        blocks[blocks & _E4M3_NAN == _E4M3_NAN] = 0
    lower, excess = divmod(np.log2(std / _CODE_STD[type]), 1)
    blocks[:, 0] = _E8M0_BIAS + lower + (rng.random(count) < (4**excess - 1) / 3)
    return blocks.reshape(rows, -1)


@cache
def _unit_std(type: GGMLQuantizationType) -> float:
    """The deviation of random blocks whose scale is 1."""
    blocks = _scaled_blocks(type, _CALIBRATION_VALUES // block_values(type), np.random.default_rng(0), 1.0)
    return float(dequantize(blocks.reshape(1, -1), type).std())


def _scaled_blocks(type: GGMLQuantizationType, count: int, rng: np.random.Generator, scale: float) -> NDArray[np.uint8]:
    """Blocks whose scales vary round `scale` in size, and in sign, which cancels any bias of the type's codes."""
    words = _random_words(rng, count * GGML_QUANT_SIZES[type][1] // 2).reshape(count, GGML_QUANT_SIZES[type][1] // 2)
    sizes = scale * np.array([0.8, 0.9, 1.05, 1.2])
    choices = np.concatenate([sizes, -sizes])
    scale_word = -1 if type in (GGMLQuantizationType.IQ1_M, GGMLQuantizationType.Q6_K) else 0
    choice = words[:, scale_word] >> _IQ1_M_SCALE_SHIFT & len(choices) - 1
    scales = _fp16_bits(choices)[choice]
    if type == GGMLQuantizationType.IQ1_M:
        for nibble in range(_IQ1_M_SCALE_WORDS):
            word = words[:, nibble - _IQ1_M_SCALE_WORDS]
            word &= (1 << _IQ1_M_SCALE_SHIFT) - 1
            word |= scales >> nibble * _NIBBLE_BITS << _IQ1_M_SCALE_SHIFT
    else:
        words[:, scale_word] = scales
    if type == GGMLQuantizationType.Q5_K:
        words[:, 1] = _fp16_bits(choices * _Q5_K_MINIMUM_RATIO)[choice]
        words[:, _Q5_K_SCALE_WORDS] = _q5_k_scales()[words[:, _Q5_K_SCALE_WORDS.start] % _Q5_K_SCALE_PATTERNS]
    return words.view(np.uint8)


@cache
def _q5_k_scales() -> NDArray[np.uint16]:
    """Packed sets of a block's eight 6-bit scales and minimums.

    Independent minimums would give each run of 32 values an offset of its own, larger than their spread. All Q5_K
    matrices would then share a few strong directions, which products of them amplify.
    """
    rng = np.random.default_rng(0)
    scales = rng.integers(0, _Q5_K_MAX_SCALE, (_Q5_K_SCALE_PATTERNS, 2, 4), endpoint=True)
    jitter = rng.integers(-_Q5_K_MINIMUM_JITTER, _Q5_K_MINIMUM_JITTER, scales.shape, endpoint=True)
    minimums = np.clip(scales + jitter, 0, _Q5_K_MAX_SCALE)
    # The first four of each kind take six bits of a byte; the last four take the two bits left, and a nibble.
    first_bytes = [kind[:, 0] | kind[:, 1] >> 4 << 6 for kind in (scales, minimums)]
    nibbles = scales[:, 1] & 0xF | (minimums[:, 1] & 0xF) << 4
    return np.hstack([*first_bytes, nibbles]).astype(np.uint8).view(np.uint16)


def _random_words(rng: np.random.Generator, count: int) -> NDArray[np.uint16]:
    words_a_draw = np.dtype(np.uint64).itemsize // np.dtype(np.uint16).itemsize
    return rng.bit_generator.random_raw(count // words_a_draw + 1).view(np.uint16)[:count]


def _fp16_bits(values: NDArray[np.float64]) -> NDArray[np.uint16]:
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise ValueError(f"a block scale of {np.abs(values).max():.3g} does not fit FP16: ask for a smaller deviation")
    return values.astype(np.float16).view(np.uint16)
