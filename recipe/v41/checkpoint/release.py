"""The published builds without their files: enough to plan their memory, or to rehearse one with random weights."""

import math
from dataclasses import replace
from functools import cache
from itertools import cycle
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from v41.checkpoint.catalog import image_bias_shapes, kind_of, tensor_shapes
from v41.checkpoint.engram import EngramTable
from v41.checkpoint.files import Checkpoint, TensorInfo, open_checkpoint
from v41.checkpoint.formats import row_bytes
from v41.checkpoint.published import DEFAULT_BUILD, weight_bytes
from v41.checkpoint.synth.geometries import RELEASE
from v41.checkpoint.synth.hashing import RELEASE_BUCKETS, fold_spellings, make_engram_hash
from v41.checkpoint.synth.vocabulary import PAD_TOKEN_ID, make_vocabulary
from v41.checkpoint.synth.weights import RandomWeights

_NAME = "DeepSeek-V4.1-Flash-1017-"
_NO_FILE = Path(_NAME + DEFAULT_BUILD)
_EXPERT_TYPES = Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S  # by rising size


def open_or_release(path: Path | None) -> Checkpoint:
    return release_checkpoint() if path is None else open_checkpoint(path)


def has_release_shapes(checkpoint: Checkpoint) -> bool:
    return tensor_shapes(checkpoint.geometry) == tensor_shapes(RELEASE)


def build_checkpoint(build: str) -> Checkpoint:
    """As `release_checkpoint`, for any published build.

    The builds differ only in their routed experts' types, which we know for the default alone. So those are moved a
    step at a time, layer after layer, until the size is the published one.
    """
    release = release_checkpoint()
    if not (to_add := weight_bytes(build) - weight_bytes(DEFAULT_BUILD)):
        return release
    tensors, step = dict(release.tensors), 1 if to_add > 0 else -1
    routed = [name for name in tensors if kind_of(name).endswith("_exps")]
    for layer in cycle(range(RELEASE.layers)):
        for old in (tensors[name] for name in routed if name.startswith(f"blk.{layer}.")):
            type = _EXPERT_TYPES[min(max(_EXPERT_TYPES.index(old.type) + step, 0), len(_EXPERT_TYPES) - 1)]
            nbytes = math.prod(old.shape[:-1]) * row_bytes(type, old.shape[-1])
            tensors[old.name] = replace(old, type=type, nbytes=nbytes)
            to_add -= nbytes - old.nbytes
        if to_add * step <= 0:
            break
    return replace(release, path=Path(_NAME + build), tensors=tensors)


@cache
def release_checkpoint() -> Checkpoint:
    """A checkpoint with the release's names, types and shapes. Its vocabulary is made up, and it has no bytes."""
    weights = RandomWeights(RELEASE, seed=0, types={})
    stored = {
        tensor.name: TensorInfo(tensor.name, tensor.type, tensor.shape, _NO_FILE, offset=0, nbytes=tensor.nbytes)
        for tensor in weights.backbone("B")
    }
    unused = {name: stored.pop(name) for name in image_bias_shapes(RELEASE)}
    vocabulary = make_vocabulary(RELEASE.vocab_size)
    engram_hash = make_engram_hash(RELEASE, fold_spellings(vocabulary.tokens), PAD_TOKEN_ID, RELEASE_BUCKETS)
    (table,) = weights.engram_tables("B", engram_hash.layer_rows)
    rows, width = table.shape
    return Checkpoint(
        path=_NO_FILE,
        layout="B",
        geometry=RELEASE,
        tensors=stored,
        image_biases=unused,
        engram_hash=engram_hash,
        engram_table=EngramTable(_NO_FILE, table.type, row_bytes(table.type, width), rows, parts=((0, 0),)),
        vocabulary=vocabulary,
        files=(),
    )
