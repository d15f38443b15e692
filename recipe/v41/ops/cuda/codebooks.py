"""The IQ codebooks in the form that `formats.cuh` looks them up in."""

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.ops.codebooks import CODEBOOK_TYPES, codebook


def device_codebooks(device: torch.device) -> dict[Type, Tensor]:
    return {weight_type: _words(weight_type).to(device) for weight_type in CODEBOOK_TYPES}


def _words(weight_type: Type) -> Tensor:
    entries = codebook(weight_type)
    if weight_type in (Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S):  # 1 of 3 values a nibble
        levels = np.searchsorted(np.unique(entries), entries).astype(np.uint8)
        entries = (levels[:, 0::2] | levels[:, 1::2] << 4).view(np.int8)
    return torch.from_numpy(np.ascontiguousarray(entries).reshape(-1).view(np.uint32))
