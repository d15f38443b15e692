"""The type and the random values of each tensor."""

import math
import zlib
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize
from numpy.typing import NDArray

from v41.checkpoint.catalog import Shape, image_bias_shapes, kind_of, tensor_shapes
from v41.checkpoint.engram_headers import JOINED_TABLE, layer_table_name
from v41.checkpoint.formats import SUPPORTED_TYPE_NAMES, SUPPORTED_TYPES, block_values, row_bytes
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.metadata import Layout
from v41.checkpoint.synth.blocks import encode_floats, random_blocks
from v41.checkpoint.synth.writer import PlannedTensor
from v41.errors import InputError

_PIECE_BYTES = 1 << 20
_TABLE_KIND = kind_of(JOINED_TABLE)

# The release's types. Whatever is not here or a routed expert is F32.
_KINDS_BY_TYPE = {
    Type.Q5_K: "token_embd output attn_q_b attn_output_a attn_output_b ffn_gate_shexp ffn_up_shexp ffn_down_shexp "
    "engram_kv",
    Type.Q8_0: "attn_q_a attn_kv",
    Type.BF16: "ffn_gate_inp attn_compressor_kv attn_compressor_gate indexer.attn_k indexer.attn_q_b indexer.proj",
    Type.IQ4_NL: _TABLE_KIND,
}
_DENSE_TYPES = {kind: type for type, kinds in _KINDS_BY_TYPE.items() for kind in kinds.split()}
# Gate and up, then down, of each layer of the IQ2_XXS build, as places in _EXPERT_TYPES.
_EXPERT_TYPES = (Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS)
_RELEASE_EXPERTS = (
    "00 00 00 00 00 00 00 01 01 00 11 10 10 00 00 10 00 20 11 20 "
    "00 00 11 12 10 11 12 20 11 10 00 10 10 12 20 20 10 10 21 22"
)
# For another depth: the same eight pairs in turn, ordered so that three layers have each type in each place.
_MIXED_EXPERTS = "01 12 20 00 11 22 10 21"

# Mean and deviation of tensors that do not multiply a vector. The mixing biases start each stream apart.
_MOMENTS = {
    "token_embd": (0.0, 1.0),
    "markov_w1": (0.0, 1.0),
    _TABLE_KIND: (0.0, 1.0),
    "attn_sinks": (0.0, 1.0),
    "exp_probs_b": (0.0, 0.05),
    "exp_probs_b_vl": (0.0, 0.05),
    "hc_attn_base": (0.0, 1.0),
    "hc_ffn_base": (0.0, 1.0),
    "hc_attn_scale": (0.5, 0.1),
    "hc_ffn_scale": (0.5, 0.1),
}
_NEAR_ONE = (1.0, 0.1)  # norm weights and the Engram gate
# A matrix keeps the size of its input, times this gain. Sublayers write little to the stream: at full gain a random
# network is chaotic, and one flipped expert or row changes every logit.
_GAINS = {"ffn_down_exps": 0.15, "ffn_down_shexp": 0.3, "attn_output_b": 0.5, "engram_kv": 0.5, "output": 2.0}


class RandomWeights:
    """Makes random tensors. Each depends only on the seed, its name and its type, so both layouts hold the same model.

    `types` replaces the release's, for a kind of tensor (`attn_kv`) or for one (`blk.3.attn_kv.weight`), as layout B
    names them.
    """

    def __init__(self, geometry: Geometry, seed: int, types: Mapping[str, Type]) -> None:
        if seed < 0:
            raise InputError(f"the seed is {seed}; it must be 0 or more")
        self._geometry = geometry
        self._seed = seed
        self._types = types
        names = {*tensor_shapes(geometry), JOINED_TABLE}
        known = names | set(map(kind_of, names))
        for name, type in types.items():
            if name not in known:
                raise InputError(f"a type is given for {name}, which is no tensor or kind of tensor of this model")
            if type not in SUPPORTED_TYPES:
                raise InputError(f"the type given for {name} is {type.name}; v41 reads {SUPPORTED_TYPE_NAMES}")

    def backbone(self, layout: Layout) -> list[PlannedTensor]:
        shapes = tensor_shapes(self._geometry, layout)
        if layout == "B":
            shapes |= image_bias_shapes(self._geometry)
        return [self._tensor(name, shape) for name, shape in shapes.items()]

    def engram_tables(self, layout: Layout, layer_rows: list[int]) -> list[PlannedTensor]:
        width = self._geometry.engram_head_dim
        tables = [
            self._random(layer_table_name(layer), JOINED_TABLE, (rows, width), f"table {layer}")
            for layer, rows in zip(self._geometry.engram_layers, layer_rows, strict=True)
        ]
        if layout == "A":
            return tables

        def joined_pieces() -> Iterator[NDArray[np.uint8]]:
            for table in tables:
                yield from table.pieces()

        return [PlannedTensor(JOINED_TABLE, tables[0].type, (sum(layer_rows), width), joined_pieces)]

    def _tensor(self, name: str, shape: Shape) -> PlannedTensor:
        kind = kind_of(name)
        if kind in ("engram_q", "engram_k", "engram_gate"):
            return self._engram_gate(name, shape)
        name_in_b = name.replace("engram_wkv", "engram_kv")
        return self._random(name, name_in_b, shape, name_in_b)

    def _random(self, name: str, name_in_b: str, shape: Shape, stream: str) -> PlannedTensor:
        type = self._checked_type(name_in_b, shape)
        kind = kind_of(name_in_b)
        mean, std = _MOMENTS.get(kind, _NEAR_ONE)
        if kind not in _MOMENTS and len(shape) > 1:
            mean, std = 0.0, _GAINS.get(kind, 1.0) / math.sqrt(shape[-1])
        return PlannedTensor(name, type, shape, partial(self._pieces, stream, type, shape, mean, std))

    def _pieces(self, stream: str, type: Type, shape: Shape, mean: float, std: float) -> Iterator[NDArray[np.uint8]]:
        rng = self._generator(stream)
        if len(shape) == 1:
            yield encode_floats(type, rng.normal(mean, std, shape).astype(np.float32))
            return
        rows, columns = math.prod(shape[:-1]), shape[-1]
        piece_rows = max(_PIECE_BYTES // row_bytes(type, columns), 1)
        for row in range(0, rows, piece_rows):
            yield random_blocks(type, min(piece_rows, rows - row), columns, rng, std)

    def _engram_gate(self, name: str, shape: Shape) -> PlannedTensor:
        """Layout A's two BF16 factors, or layout B's product of them."""
        kind = kind_of(name)
        name_in_b = name.replace(kind, "engram_gate")
        draws = self._generator(name_in_b).normal(*_NEAR_ONE, (2, *shape)).astype(np.float32)
        query, key = dequantize(encode_floats(Type.BF16, draws), Type.BF16)
        values = {"engram_q": query, "engram_k": key, "engram_gate": query * key}[kind]
        type = self._checked_type(name, shape) if kind == "engram_gate" else Type.BF16
        return PlannedTensor(name, type, shape, lambda: [encode_floats(type, values)])

    def _checked_type(self, name: str, shape: Shape) -> Type:
        type = self._types.get(name, self._types.get(kind_of(name), self._release_type(name)))
        if block_values(type) > 1 and (len(shape) == 1 or kind_of(name) == "engram_gate"):
            raise InputError(f"{name} cannot be made as {type.name}, only as F32, F16 or BF16")
        if shape[-1] % block_values(type):
            raise InputError(
                f"{name} cannot be {type.name}: its rows of {shape[-1]} are not whole blocks of {block_values(type)}"
            )
        return type

    def _release_type(self, name: str) -> Type:
        kind = kind_of(name)
        if not kind.endswith("_exps"):
            return _DENSE_TYPES.get(kind, Type.F32)
        pairs = _RELEASE_EXPERTS.split()
        if self._geometry.layers != len(pairs):
            pairs = _MIXED_EXPERTS.split()
        layer = int(name.split(".")[1])
        gate_and_up, down = map(int, pairs[layer % len(pairs)])
        return _EXPERT_TYPES[down if kind == "ffn_down_exps" else gate_and_up]

    def _generator(self, stream: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(stream.encode())])
