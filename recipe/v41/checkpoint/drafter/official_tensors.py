"""DeepSeek's tensors under the GGUF form's names, each quantised one as its codes and its scales."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from v41.checkpoint.catalog import Shape, kind_of
from v41.checkpoint.drafter import geometry as names
from v41.checkpoint.drafter.geometry import DrafterGeometry
from v41.checkpoint.drafter.shard_header import StoredTensor
from v41.checkpoint.formats import MXFP8, block_values, row_bytes
from v41.checkpoint.header import TensorInfo
from v41.errors import InputError

SHARD_NAMES = tuple(f"model-{number:05d}-of-00048.safetensors" for number in (44, 45, 46))

SCALE_ROWS = {Type.MXFP4: 1, MXFP8: 32}
"""How many rows share a scale. It always covers a block of 32 inputs."""

CODES_IN_A_BYTE = {Type.MXFP4: 2, MXFP8: 1}

_FLOAT_TYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16}
_CODE_DTYPES = {Type.MXFP4: ("I8", "U8"), MXFP8: ("F8_E4M3",)}
_SCALE_DTYPES = ("F8_E8M0", "U8")
_EXPERT_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
_OF_FIRST_STAGE = {names.PROJECTION: "main_proj.weight", names.PROJECTION_NORM: "main_norm.weight"}
_OF_LAST_STAGE = {
    names.OUTPUT_NORM: "norm.weight",
    names.CONFIDENCE: "confidence_head.proj.weight",
    names.MARKOV_EMBEDDING: "markov_head.embed.weight",
    names.MARKOV_HEAD: "markov_head.head.weight",
}
_OF_EACH_STAGE = {
    "attn_norm": "attn_norm.weight",
    "attn_q_a": "attn.wq_a.weight",
    "attn_q_a_norm": "attn.q_norm.weight",
    "attn_q_b": "attn.wq_b.weight",
    "attn_kv": "attn.wkv.weight",
    "attn_kv_a_norm": "attn.kv_norm.weight",
    "attn_sinks": "attn.attn_sink",
    "attn_output_a": "attn.wo_a.weight",
    "attn_output_b": "attn.wo_b.weight",
    "ffn_norm": "ffn_norm.weight",
    "ffn_gate_inp": "ffn.gate.weight",
    "exp_probs_b": "ffn.gate.bias",
    **{f"hc_{at}_{part}": f"hc_{at}_{part}" for at in ("attn", "ffn") for part in ("fn", "base", "scale")},
    **{f"ffn_{kind}_shexp": f"ffn.shared_experts.{w}.weight" for kind, w in _EXPERT_MATRICES.items()},
    **{f"ffn_{kind}_exps": f"ffn.experts.{{expert}}.{w}.weight" for kind, w in _EXPERT_MATRICES.items()},
}


@dataclass(frozen=True)
class ScaledTensor(TensorInfo):
    """A matrix or a stack whose blocks are put together as it is read. `nbytes` counts those blocks."""

    parts: tuple[tuple[TensorInfo, TensorInfo], ...] = ()  # each matrix's codes and scales, as bytes


def official_name(name: str, stages: int) -> str:
    """DeepSeek's name for a GGUF tensor. For a stack of experts it is a pattern with `{expert}`."""
    if name in _OF_FIRST_STAGE:
        return f"mtp.0.{_OF_FIRST_STAGE[name]}"
    if name in _OF_LAST_STAGE:
        return f"mtp.{stages - 1}.{_OF_LAST_STAGE[name]}"
    return f"mtp.{name.split('.')[1]}.{_OF_EACH_STAGE[kind_of(name)]}"


class OfficialTensors:
    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._stored = stored

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._stored:
            files = sorted({tensor.path for tensor in self._stored.values()})
            raise InputError(
                f"the drafter in {files[0].parent} lacks {name}. It has {', '.join(path.name for path in files)}, "
                f"and the published one is {', '.join(SHARD_NAMES)}"
            )
        return self._stored[name]

    def matrix_shape(self, name: str) -> tuple[int, int]:
        tensor = self[name]
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise InputError(f"{name} in {tensor.path} has the shape {list(tensor.shape)}, which is no matrix")
        rows, columns = tensor.shape
        return rows, columns

    def of(self, geometry: DrafterGeometry) -> dict[str, TensorInfo]:
        shapes = geometry.tensor_shapes().items()
        return {name: self._tensor(official_name(name, geometry.stages.layers), shape) for name, shape in shapes}

    def _tensor(self, name: str, shape: Shape) -> TensorInfo:
        if shape[:-2]:
            return self._scaled([name.format(expert=expert) for expert in range(shape[0])], Type.MXFP4, shape)
        dtype = self[name].dtype
        if dtype in _CODE_DTYPES[MXFP8] and len(shape) == 2:
            return self._scaled([name], MXFP8, shape)
        return self._checked(name, tuple(_FLOAT_TYPES), shape)

    def _scaled(self, matrices: list[str], type: Type, shape: Shape) -> ScaledTensor:
        rows, columns = shape[-2:]
        scales = (math.ceil(rows / SCALE_ROWS[type]), columns // block_values(type))
        parts = tuple(
            (
                self._checked(name, _CODE_DTYPES[type], (rows, columns // CODES_IN_A_BYTE[type])),
                self._checked(name.removesuffix("weight") + "scale", _SCALE_DTYPES, scales),
            )
            for name in matrices
        )
        first, nbytes = parts[0][0], len(parts) * rows * row_bytes(type, columns)
        return ScaledTensor(first.name, type, shape, first.path, first.offset, nbytes, parts=parts)

    def _checked(self, name: str, dtypes: tuple[str, ...], shape: Shape) -> TensorInfo:
        tensor = self[name]
        if tensor.dtype not in dtypes:
            raise InputError(f"{name} in {tensor.path} is {tensor.dtype}; v41 reads it as {' or '.join(dtypes)}")
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.path} does not fit this model: {name} has the shape {list(tensor.shape)}, not {list(shape)}"
            )
        type = _FLOAT_TYPES.get(tensor.dtype, Type.I8)
        if tensor.nbytes != row_bytes(type, math.prod(shape)):
            raise InputError(f"{tensor.path} is damaged: the {tensor.nbytes:,} bytes of {name} do not match its shape")
        return TensorInfo(name, type, shape, tensor.path, tensor.offset, tensor.nbytes)
