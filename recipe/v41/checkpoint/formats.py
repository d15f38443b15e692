"""The tensor types that v41 reads, and their sizes."""

from enum import Enum
from typing import cast

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

SUPPORTED_TYPES = (
    GGMLQuantizationType.IQ1_S,
    GGMLQuantizationType.IQ1_M,
    GGMLQuantizationType.IQ2_XXS,
    GGMLQuantizationType.IQ2_XS,
    GGMLQuantizationType.IQ2_S,
    GGMLQuantizationType.IQ3_XXS,
    GGMLQuantizationType.IQ4_NL,
    GGMLQuantizationType.Q5_K,
    GGMLQuantizationType.Q6_K,
    GGMLQuantizationType.Q8_0,
    GGMLQuantizationType.BF16,
    GGMLQuantizationType.F16,
    GGMLQuantizationType.F32,
)
SUPPORTED_TYPE_NAMES = ", ".join(type.name for type in SUPPORTED_TYPES)


class _OwnType(Enum):
    MXFP8 = 1000  # no ggml type has this number


MXFP8 = cast(GGMLQuantizationType, _OwnType.MXFP8)
"""The type of the official drafter's FP8, used like a ggml type: a scale byte e for 2^(e - 127), then 32 E4M3 codes."""

DRAFTER_TYPES = (GGMLQuantizationType.MXFP4, MXFP8)
"""Only a drafter has these: the first for its routed experts, the second for its dense matrices."""

_BLOCK_SIZES = GGML_QUANT_SIZES | {MXFP8: (32, 33)}


def block_values(type: GGMLQuantizationType) -> int:
    """How many values share one quantisation block."""
    return _BLOCK_SIZES[type][0]


def row_bytes(type: GGMLQuantizationType, columns: int) -> int:
    """The bytes that hold `columns` values, which must be whole blocks."""
    values, block_bytes = _BLOCK_SIZES[type]
    if columns % values:
        raise ValueError(f"{columns} values are not whole {type.name} blocks of {values}")
    return columns // values * block_bytes
