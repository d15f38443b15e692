"""Writes the trained tensors as a checkpoint in the release's layout B, with its drafter."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType, Keys, dequantize, quantize
from torch import Tensor

from training.drafter import PREFIX
from training.geometry import DRAFTER, POCKET
from training.parameters import TABLE, kind
from training.quantize import iq2_xxs, iq4_nl
from v41.checkpoint.catalog import Shape
from v41.checkpoint.discovery import shard_name
from v41.checkpoint.engram import EngramHash
from v41.checkpoint.engram_headers import JOINED_TABLE
from v41.checkpoint.synth.headers import drafter_metadata, engram_metadata, model_metadata, split_metadata
from v41.checkpoint.synth.writer import PlannedFile, PlannedTensor, write_files
from v41.checkpoint.vocabulary import Vocabulary

_BUILD = "Pocket-IQ2_XXS"
_ENGRAM_FILE = "Pocket-Engram-IQ4_NL.gguf"
_DRAFTER_FILE = "dspark-Pocket.gguf"
_SHARDS = 3  # the metadata, the weights and the Engram file
_NAME = {Keys.General.NAME: GGUFValue("v41 pocket model", GGUFValueType.STRING)}
_TYPES = {
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), Type.IQ2_XXS),
    **dict.fromkeys(("hc_attn_fn", "hc_ffn_fn"), Type.F16),
    **dict.fromkeys(("ffn_gate_inp", "indexer.proj", "markov_w1", "markov_w2"), Type.BF16),
    **dict.fromkeys(("engram_gate", "conf_proj"), Type.F32),
    TABLE: Type.IQ4_NL,
}
_QUANTISERS = {Type.IQ2_XXS: iq2_xxs, Type.IQ4_NL: iq4_nl}


def store(name: str, value: Tensor) -> np.ndarray:
    """Quantises `value`, returns its bytes, and sets it in place to what they stand for."""
    type = _type_of(name, value.shape)
    with torch.no_grad():
        data = _QUANTISERS[type](value).cpu().numpy() if type in _QUANTISERS else quantize(value.cpu().numpy(), type)
        data = data.view(np.uint8).copy()
        value.copy_(torch.from_numpy(dequantize(data, type)))
    return data


def write_model(
    folder: Path,
    stored: Mapping[str, np.ndarray],
    shapes: Mapping[str, Shape],
    vocabulary: Vocabulary,
    engram_hash: EngramHash,
    source: str,
) -> None:
    def planned(name: str) -> PlannedTensor:
        shape = shapes[name]
        return PlannedTensor(name.removeprefix(PREFIX), _type_of(name, shape), shape, lambda: [stored[name]])

    backbone = [planned(name) for name in shapes if not name.startswith(PREFIX) and name != JOINED_TABLE]
    drafter = [planned(name) for name in shapes if name.startswith(PREFIX)]
    first, second, last = (split_metadata(index, _SHARDS, len(backbone) + 1) for index in range(_SHARDS))
    metadata = model_metadata(POCKET, vocabulary, engram_hash, "B", _ENGRAM_FILE, source)
    files = [
        PlannedFile(shard_name(_BUILD, 0, _SHARDS), metadata | _NAME | first, []),
        PlannedFile(shard_name(_BUILD, 1, _SHARDS), second, backbone),
        PlannedFile(_ENGRAM_FILE, engram_metadata("B", source) | last, [planned(JOINED_TABLE)]),
        PlannedFile(_DRAFTER_FILE, drafter_metadata(DRAFTER) | _NAME, drafter),
    ]
    write_files(folder, files)


def _type_of(name: str, shape: Shape) -> Type:
    return _TYPES.get(kind(name), Type.Q8_0 if len(shape) > 1 else Type.F32)
