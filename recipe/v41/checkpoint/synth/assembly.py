"""Lays a random model out in files, as the release is."""

from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from v41.checkpoint.discovery import shard_name
from v41.checkpoint.engram import EngramHash
from v41.checkpoint.engram_headers import HASH_TENSORS, INTEGER_TYPES
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.metadata import Layout
from v41.checkpoint.synth.drafter import drafter_for, plan_drafter
from v41.checkpoint.synth.hashing import SMALL_BUCKETS, fold_spellings, make_engram_hash
from v41.checkpoint.synth.headers import engram_metadata, model_metadata, split_metadata
from v41.checkpoint.synth.vocabulary import PAD_TOKEN_ID, make_vocabulary
from v41.checkpoint.synth.weights import RandomWeights
from v41.checkpoint.synth.writer import PlannedFile, PlannedTensor, write_files

_BUILD_NAME = "Synth"
_WEIGHT_SHARDS = 4


def plan_checkpoint(
    geometry: Geometry,
    *,
    layout: Layout = "B",
    seed: int = 0,
    types: Mapping[str, GGMLQuantizationType] | None = None,
    engram_buckets: int = SMALL_BUCKETS,
    drafter: bool = False,
) -> list[PlannedFile]:
    """Plans the shards, the Engram file and any drafter. No weight is made until a tensor's pieces are asked for.

    `types` replaces the release's, by kind (`attn_kv`) or by tensor (`blk.3.attn_kv.weight`). `engram_buckets` is the
    least number of table rows for each hash column.
    """
    weights = RandomWeights(geometry, seed, types or {})
    vocabulary = make_vocabulary(geometry.vocab_size)
    engram_hash = make_engram_hash(geometry, fold_spellings(vocabulary.tokens), PAD_TOKEN_ID, engram_buckets)
    tables = weights.engram_tables(layout, engram_hash.layer_rows)
    engram_name = f"{_BUILD_NAME}-Engram-{tables[0].type.name}.gguf"
    source = f"random weights of seed {seed}"

    shards = _divide(weights.backbone(layout), _WEIGHT_SHARDS)
    if layout == "A":
        shards[0] = _hash_tensors(engram_hash) + shards[0]
    else:
        shards = [[], *shards, tables]
    tensors = sum(map(len, shards))
    files = [
        PlannedFile(shard_name(_BUILD_NAME, index, len(shards)), split_metadata(index, len(shards), tensors), shard)
        for index, shard in enumerate(shards)
    ]
    model = model_metadata(geometry, vocabulary, engram_hash, layout, engram_name, source)
    files[0] = PlannedFile(files[0].name, model | files[0].metadata, files[0].tensors)
    # Layout B's last shard is the Engram file, which goes by its own name.
    last_shard = files.pop().metadata if layout == "B" else {}
    files.append(PlannedFile(engram_name, engram_metadata(layout, source) | last_shard, tables))
    return [*files, plan_drafter(drafter_for(geometry), seed)] if drafter else files


def write_checkpoint(
    folder: Path,
    geometry: Geometry,
    *,
    layout: Layout = "B",
    seed: int = 0,
    types: Mapping[str, GGMLQuantizationType] | None = None,
    engram_buckets: int = SMALL_BUCKETS,
    drafter: bool = False,
) -> Path:
    """Writes what `plan_checkpoint` plans, and returns the first shard."""
    files = plan_checkpoint(
        geometry, layout=layout, seed=seed, types=types, engram_buckets=engram_buckets, drafter=drafter
    )
    write_files(folder, files)
    return folder / files[0].name


def _divide(tensors: list[PlannedTensor], count: int) -> list[list[PlannedTensor]]:
    """Divides `tensors` into `count` runs of about equal size."""
    *starts, total = accumulate((tensor.nbytes for tensor in tensors), initial=0)
    shards: list[list[PlannedTensor]] = [[] for _ in range(count)]
    for start, tensor in zip(starts, tensors, strict=True):
        shards[start * count // total].append(tensor)
    return shards


def _hash_tensors(engram_hash: EngramHash) -> list[PlannedTensor]:
    def tensor(name: str, type: GGMLQuantizationType, values: NDArray[np.int64]) -> PlannedTensor:
        data = values.astype(INTEGER_TYPES[type]).view(np.uint8)
        return PlannedTensor(HASH_TENSORS[name], type, values.shape, lambda: [data])

    return [
        tensor("token_map", GGMLQuantizationType.I32, engram_hash.token_map),
        tensor("primes", GGMLQuantizationType.I64, engram_hash.primes),
        tensor("offsets", GGMLQuantizationType.I64, engram_hash.offsets - engram_hash.offsets[:, :1]),
        tensor("multipliers", GGMLQuantizationType.I64, engram_hash.multipliers),
    ]
