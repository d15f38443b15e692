"""The ggml tensor types that v41 reads, and their sizes."""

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
    GGMLQuantizationType.Q8_0,
    GGMLQuantizationType.BF16,
    GGMLQuantizationType.F16,
    GGMLQuantizationType.F32,
)
SUPPORTED_TYPE_NAMES = ", ".join(type.name for type in SUPPORTED_TYPES)


def block_values(type: GGMLQuantizationType) -> int:
    """How many values share one quantisation block."""
    return GGML_QUANT_SIZES[type][0]


def row_bytes(type: GGMLQuantizationType, columns: int) -> int:
    """The bytes that hold `columns` values, which must be whole blocks."""
    values, block_bytes = GGML_QUANT_SIZES[type]
    if columns % values:
        raise ValueError(f"{columns} values are not whole {type.name} blocks of {values}")
    return columns // values * block_bytes
