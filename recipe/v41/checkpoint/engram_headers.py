"""Builds the Engram hash and table from either layout's headers, and checks that they belong together."""

import math
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
from gguf import GGMLQuantizationType

from v41.checkpoint.catalog import Shape, check_shape, check_types
from v41.checkpoint.engram import EngramHash, EngramTable
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.header import Header, TensorInfo
from v41.checkpoint.metadata import Metadata, stored_key
from v41.errors import InputError

JOINED_TABLE = "per_layer_token_embd.weight"
SOURCE_KEY = "engram.source"
PAD_KEY = "engram.pad_token_id"
# The hash's constants are tensors in layout A and keys in layout B.
HASH_TENSORS = {name: f"engram_{name}.weight" for name in ("token_map", "primes", "offsets", "multipliers")}
HASH_KEYS = {
    "token_map": "engram.token_map",
    "primes": "ple.head_vocab_sizes",
    "offsets": "ple.head_offsets",
    "multipliers": "ple.layer_multipliers",
}

INTEGER_TYPES = {GGMLQuantizationType.I32: "<i4", GGMLQuantizationType.I64: "<i8"}
_INT64_MAX = np.iinfo(np.int64).max


def layer_table_name(layer: int) -> str:
    return f"blk.{layer}.engram_embd.weight"


def read_engram_hash(metadata: Metadata, stored: Mapping[str, TensorInfo], geometry: Geometry) -> EngramHash:
    layers = len(geometry.engram_layers)
    shapes = {
        "token_map": (geometry.vocab_size,),
        "primes": (layers, geometry.engram_columns),
        "offsets": (layers, geometry.engram_columns),
        "multipliers": (layers, geometry.engram_max_ngram),
    }
    if metadata.layout == "A":
        names = HASH_TENSORS
        values = {name: _tensor_integers(stored, names[name], shape) for name, shape in shapes.items()}
    else:
        names = {name: stored_key(key, "B") for name, key in HASH_KEYS.items()}
        values = {name: _key_integers(metadata, HASH_KEYS[name], shape) for name, shape in shapes.items()}

    def refusal(name: str, needed: str) -> InputError:
        return InputError(f"{metadata.path}: the values of {names[name]} must {needed}")

    largest_id = max(values["token_map"])
    if min(values["token_map"]) < 0 or largest_id >= geometry.vocab_size:
        raise refusal("token_map", f"be from 0 to {geometry.vocab_size - 1}")
    if min(values["primes"]) < 1 or sum(values["primes"]) > _INT64_MAX:
        raise refusal("primes", "be positive, with a sum below 2^63")
    if min(values["multipliers"]) < 0 or max(values["multipliers"]) * max(largest_id, 1) > _INT64_MAX:
        raise refusal("multipliers", "not be negative, and must stay below 2^63 when multiplied by a compressed id")
    pad_token_id = metadata.integer(PAD_KEY, minimum=0)
    if pad_token_id >= geometry.vocab_size:
        raise metadata.refusal(PAD_KEY, f"a token id below {geometry.vocab_size}")

    token_map, multipliers, primes = (
        np.array(values[name], dtype=np.int64).reshape(shapes[name]) for name in ("token_map", "multipliers", "primes")
    )
    engram_hash = EngramHash(token_map, pad_token_id, multipliers, primes)
    offsets, origin = engram_hash.offsets, "the joined table"
    if metadata.layout == "A":
        offsets, origin = offsets - offsets[:, :1], "each layer's table"
    if values["offsets"] != offsets.ravel().tolist():
        raise refusal("offsets", f"be the running sums of {names['primes']}, from the start of {origin}")
    return engram_hash


def read_engram_table(header: Header, metadata: Metadata, geometry: Geometry, engram_hash: EngramHash) -> EngramTable:
    """The table in the file of `header`, which may be of either layout whatever the backbone's is."""
    source = header.metadata.get(stored_key(SOURCE_KEY, metadata.layout))
    if source is not None and SOURCE_KEY in metadata and source != metadata.text(SOURCE_KEY):
        raise InputError(
            f"{header.path} was made from the model revision {source}, and {metadata.path} from "
            f"{metadata.text(SOURCE_KEY)}: they do not belong together"
        )
    if JOINED_TABLE in header.tensors:
        rows = {JOINED_TABLE: sum(engram_hash.layer_rows)}
    else:
        rows = dict(zip(map(layer_table_name, geometry.engram_layers), engram_hash.layer_rows, strict=True))
        if header.tensors.keys() != rows.keys():
            raise InputError(
                f"{header.path} is not this model's Engram file, which holds {JOINED_TABLE}, or else "
                f"{' and '.join(rows)}; it holds {', '.join(header.tensors) or 'no tensors'}"
            )

    parts = [header.tensors[name] for name in rows]
    check_types(parts)
    for part in parts:
        check_shape(part, (rows[part.name], geometry.engram_head_dim))
        if part.type != parts[0].type:
            raise InputError(
                f"in {header.path}, {parts[0].name} is {parts[0].type.name} and {part.name} is {part.type.name}; "
                "v41 needs one type for all Engram tables"
            )
    *first_rows, total_rows = accumulate(rows.values(), initial=0)
    starts = tuple(zip(first_rows, (part.offset for part in parts), strict=True))
    return EngramTable(header.path, parts[0].type, parts[0].row_bytes, total_rows, starts)


def _tensor_integers(stored: Mapping[str, TensorInfo], name: str, shape: Shape) -> list[int]:
    if name not in stored:
        raise InputError(f"the checkpoint lacks {name}")
    tensor = stored[name]
    check_shape(tensor, shape)
    if tensor.type not in INTEGER_TYPES:
        raise InputError(f"{name} in {tensor.path} is {tensor.type.name}; v41 needs I32 or I64")
    values = np.fromfile(tensor.path, INTEGER_TYPES[tensor.type], count=math.prod(shape), offset=tensor.offset)
    return list(values.tolist())


def _key_integers(metadata: Metadata, key: str, shape: Shape) -> list[int]:
    values = metadata.array(key, int)
    if len(values) != math.prod(shape):
        raise metadata.refusal(key, f"{math.prod(shape)} values, not {len(values)}")
    return list(values)
