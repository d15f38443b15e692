"""The lattices of the IQ formats, taken from the gguf package."""

from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

_DEFINITIONS = {
    Type.IQ1_S: quants.IQ1_S,
    Type.IQ1_M: quants.IQ1_M,
    Type.IQ2_XXS: quants.IQ2_XXS,
    Type.IQ2_XS: quants.IQ2_XS,
    Type.IQ2_S: quants.IQ2_S,
    Type.IQ3_XXS: quants.IQ3_XXS,
}
CODEBOOK_TYPES = (Type.IQ4_NL, *_DEFINITIONS)


@cache
def codebook(weight_type: Type) -> NDArray[np.int8]:
    """The type's codebook [entries, weights of an entry], before signs, shifts and scales."""
    if weight_type == Type.IQ4_NL:
        return np.array(quants.IQ4_NL.kvalues, dtype=np.int8)[:, None]
    definition = _DEFINITIONS[weight_type]
    definition.init_grid()
    return np.asarray(definition.grid).reshape(definition.grid_shape).astype(np.int8)
