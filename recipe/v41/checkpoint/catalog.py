"""The tensors that a geometry calls for, and the check that a checkpoint has exactly those."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from v41.checkpoint.formats import SUPPORTED_TYPE_NAMES, SUPPORTED_TYPES
from v41.checkpoint.geometry import STREAMS, Geometry
from v41.checkpoint.header import TensorInfo
from v41.checkpoint.metadata import Layout
from v41.errors import InputError

Shape = tuple[int, ...]

_MIX_KINDS = 3  # pre, post and the matrix between streams; each has its own scale
_MIX_OUTPUTS = STREAMS + STREAMS + STREAMS * STREAMS
_NAMES_SHOWN = 4


def kind_of(name: str) -> str:
    """A tensor's name without its layer and suffix: `indexer.proj` for `blk.2.indexer.proj.weight`."""
    stem = name.rpartition(".")[0]
    return stem.split(".", 2)[2] if stem.startswith("blk.") else stem


def tensor_shapes(geometry: Geometry, layout: Layout = "B") -> dict[str, Shape]:
    """The name and torch shape of every weight that the forward pass uses, as `layout` stores it."""
    embedding = (geometry.vocab_size, geometry.hidden_size)
    shapes: dict[str, Shape] = {
        "token_embd.weight": embedding,
        "output.weight": embedding,
        "output_norm.weight": (geometry.hidden_size,),
    }
    for layer in range(geometry.layers):
        kinds = _mixing_shapes(geometry) | _attention_shapes(geometry, layout) | _expert_shapes(geometry)
        kinds |= _global_row_shapes(geometry, layer)
        if layer in geometry.engram_layers:
            kinds |= _engram_shapes(geometry, layout)
        shapes |= {f"blk.{layer}.{kind}.weight": shape for kind, shape in kinds.items()}
        shapes[f"blk.{layer}.exp_probs_b.bias"] = (geometry.experts,)
    return shapes


def image_bias_shapes(geometry: Geometry) -> dict[str, Shape]:
    """The router's bias at image positions, which layout A lacks and text does not need."""
    return {f"blk.{layer}.exp_probs_b_vl.bias": (geometry.experts,) for layer in range(geometry.layers)}


def check_types(tensors: Collection[TensorInfo]) -> None:
    unsupported = [tensor for tensor in tensors if tensor.type not in SUPPORTED_TYPES]
    if unsupported:
        first = unsupported[0]
        types = ", ".join(sorted({tensor.type.name for tensor in unsupported}))
        raise InputError(
            f"this build uses {types} ({first.name} in {first.path} is {first.type.name}); "
            f"v41 reads {SUPPORTED_TYPE_NAMES}"
        )


def check_shape(tensor: TensorInfo, expected: Shape) -> None:
    if tensor.shape != expected:
        raise InputError(
            f"{tensor.name} in {tensor.path} has the shape {list(tensor.shape)}, "
            f"and the model's metadata calls for {list(expected)}"
        )


def model_tensors(stored: Mapping[str, TensorInfo], geometry: Geometry, layout: Layout) -> dict[str, TensorInfo]:
    """Checks a backbone's tensors, and returns those the model uses under layout B's names and shapes."""
    check_types(stored.values())
    required = tensor_shapes(geometry, layout)
    allowed = required | image_bias_shapes(geometry)
    if missing := [name for name in required if name not in stored]:
        raise InputError(f"the checkpoint lacks {_some(missing)}")
    if extra := [f"{name} (in {tensor.path})" for name, tensor in stored.items() if name not in allowed]:
        raise InputError(f"the model has no place for {_some(extra)}")
    for name, tensor in stored.items():
        check_shape(tensor, allowed[name])

    tensors = {name: stored[name] for name in required}
    if layout == "A":
        _convert_layout_a(tensors, geometry)
    for layer in range(geometry.layers):
        gate, up = (tensors[f"blk.{layer}.ffn_{kind}_exps.weight"] for kind in ("gate", "up"))
        if gate.type != up.type:
            raise InputError(
                f"{gate.name} is {gate.type.name} and {up.name} is {up.type.name}; "
                "v41 needs one type for a layer's routed gate and up"
            )
    return tensors


def _convert_layout_a(tensors: dict[str, TensorInfo], geometry: Geometry) -> None:
    for layer in range(geometry.layers):
        name = f"blk.{layer}.attn_output_a.weight"
        groups, rank, columns = tensors[name].shape
        tensors[name] = replace(tensors[name], shape=(groups * rank, columns))
    for layer in geometry.engram_layers:
        kv, query, key = (tensors.pop(f"blk.{layer}.engram_{kind}.weight") for kind in ("wkv", "q", "k"))
        tensors[f"blk.{layer}.engram_kv.weight"] = kv
        tensors[f"blk.{layer}.engram_gate.weight"] = replace(query, factor=key)


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more tensors"


def _mixing_shapes(geometry: Geometry) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for sublayer in ("attn", "ffn"):
        shapes[f"hc_{sublayer}_fn"] = (_MIX_OUTPUTS, STREAMS * geometry.hidden_size)
        shapes[f"hc_{sublayer}_base"] = (_MIX_OUTPUTS,)
        shapes[f"hc_{sublayer}_scale"] = (_MIX_KINDS,)
        shapes[f"{sublayer}_norm"] = (geometry.hidden_size,)
    return shapes


def _attention_shapes(geometry: Geometry, layout: Layout) -> dict[str, Shape]:
    groups, rank = geometry.output_groups, geometry.output_rank
    group_width = geometry.heads // groups * geometry.head_dim
    return {
        "attn_q_a": (geometry.query_rank, geometry.hidden_size),
        "attn_q_a_norm": (geometry.query_rank,),
        "attn_q_b": (geometry.heads * geometry.head_dim, geometry.query_rank),
        "attn_kv": (geometry.head_dim, geometry.hidden_size),
        "attn_kv_a_norm": (geometry.head_dim,),
        "attn_sinks": (geometry.heads,),
        "attn_output_a": (groups, rank, group_width) if layout == "A" else (groups * rank, group_width),
        "attn_output_b": (geometry.hidden_size, groups * rank),
    }


def _global_row_shapes(geometry: Geometry, layer: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    if layer in geometry.kv_source_layers:
        shapes["attn_compressor_kv"] = (geometry.head_dim, geometry.hidden_size)
        if geometry.compress_ratios[layer] > 1:
            shapes["attn_compressor_gate"] = (geometry.head_dim, geometry.hidden_size)
        shapes["attn_compressor_norm"] = (geometry.head_dim,)
        shapes["indexer.attn_k"] = (geometry.index_head_dim, geometry.head_dim)
        shapes["indexer.k_norm"] = (geometry.index_head_dim,)
    if layer in geometry.index_source_layers:
        shapes["indexer.attn_q_b"] = (geometry.index_heads * geometry.index_head_dim, geometry.query_rank)
        shapes["indexer.proj"] = (geometry.index_heads, geometry.hidden_size)
    return shapes


def _expert_shapes(geometry: Geometry) -> dict[str, Shape]:
    inward, outward = (geometry.expert_width, geometry.hidden_size), (geometry.hidden_size, geometry.expert_width)
    shapes: dict[str, Shape] = {"ffn_gate_inp": (geometry.experts, geometry.hidden_size)}
    for matrix, shape in (("gate", inward), ("up", inward), ("down", outward)):
        shapes[f"ffn_{matrix}_shexp"] = shape
        shapes[f"ffn_{matrix}_exps"] = (geometry.experts, *shape)
    return shapes


def _engram_shapes(geometry: Geometry, layout: Layout) -> dict[str, Shape]:
    keys_and_value = ((STREAMS + 1) * geometry.hidden_size, geometry.engram_columns * geometry.engram_head_dim)
    gate = (STREAMS, geometry.hidden_size)
    if layout == "A":
        return {"engram_wkv": keys_and_value, "engram_q": gate, "engram_k": gate}
    return {"engram_kv": keys_and_value, "engram_gate": gate}
