"""Reads a Geometry from a header, and refuses one that is not the function v41 computes."""

from typing import Any

from gguf import Keys

from v41.checkpoint.geometry import STREAMS, Geometry, Yarn
from v41.checkpoint.metadata import Metadata, as_written

INTEGER_KEYS = {
    "hidden_size": "embedding_length",
    "context_length": "context_length",
    "sinkhorn_iterations": "hyper_connection.sinkhorn_iterations",
    "heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "query_rank": "attention.q_lora_rank",
    "output_groups": "attention.output_group_count",
    "output_rank": "attention.output_lora_rank",
    "window": "attention.sliding_window",
    "rope_dim": "rope.dimension_count",
    "index_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_top_k": "attention.indexer.top_k",
    "experts": "expert_count",
    "experts_per_token": "expert_used_count",
    "expert_width": "expert_feed_forward_length",
    "engram_max_ngram": "ple.ngram_size",
    "engram_heads": "ple.heads_per_ngram",
    "engram_head_dim": "embedding_length_per_layer_input",
}
FLOAT_KEYS = {
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "mixing_eps": "hyper_connection.epsilon",
    "rope_theta": "rope.freq_base",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "routed_scale": "expert_weights_scale",
}
LAYER_LIST_KEYS = {
    "kv_source_layers": "attention.kv_source_layers",
    "index_source_layers": "attention.indexer.source_layers",
    "engram_layers": "ple.layers",
}
# Keys that select among functions, with the one value that v41 implements and what it means.
FIXED_VALUES: dict[str, tuple[int | str, str]] = {
    "attention.head_count_kv": (1, "one row for all heads"),
    "expert_shared_count": (1, "one shared expert"),
    "expert_gating_func": (4, "sqrt-softplus"),
    "expert_weights_norm": (True, "normalised routing weights"),
    "hyper_connection.count": (STREAMS, "copies of the residual stream"),
    "hash_layer_count": (0, "no layers routed by hash"),
    "rope.scaling.type": ("yarn", "YaRN"),
}
RATIOS_KEY = "attention.compress_ratios"
CLAMP_KEYS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")
CANDIDATE_SOURCE_KEY = "attention.indexer.candidate_source_layer"
CANDIDATE_BLOCKS_KEY = "attention.indexer.candidate_top_k_blocks"
CANDIDATE_BLOCK_SIZE_KEY = "attention.indexer.candidate_block_size"
NO_CANDIDATE_SOURCE = -1

_RATIOS = {0, 1, 2}
# Upper bounds on sizes that no tensor's shape confirms. The time or the memory of a pass grows with each.
_MOST = {"sinkhorn_iterations": 1 << 10, "window": 1 << 20, "index_top_k": 1 << 20}
_ROUNDING_BLOCK = 32  # cached rows are rounded in blocks of up to this many values


def read_geometry(metadata: Metadata) -> Geometry:
    for key, (supported, meaning) in FIXED_VALUES.items():
        metadata.expect(key, supported, meaning)
    if "expert_scoring_func" in metadata:
        metadata.expect("expert_scoring_func", "sqrtsoftplus", "sqrt-softplus")

    layers = metadata.integer("block_count")
    candidate_source = metadata.integer(CANDIDATE_SOURCE_KEY, minimum=NO_CANDIDATE_SOURCE)
    has_candidates = candidate_source != NO_CANDIDATE_SOURCE
    geometry = Geometry(
        vocab_size=len(metadata.array(Keys.Tokenizer.LIST, str)),
        yarn=Yarn(
            factor=metadata.positive("rope.scaling.factor"),
            original_context=metadata.integer("rope.scaling.original_context_length"),
            beta_fast=metadata.positive("rope.scaling.yarn_beta_fast"),
            beta_slow=metadata.positive("rope.scaling.yarn_beta_slow"),
        ),
        compress_ratios=_compress_ratios(metadata, layers),
        candidate_source_layer=candidate_source if has_candidates else None,
        candidate_blocks=metadata.integer(CANDIDATE_BLOCKS_KEY, minimum=int(has_candidates)),
        candidate_block_size=metadata.integer(CANDIDATE_BLOCK_SIZE_KEY, minimum=int(has_candidates)),
        swiglu_limit=_swiglu_limit(metadata, layers),
        **_tabled_fields(metadata, layers),
    )
    _check_sizes(metadata, geometry)
    _check_sources(metadata, geometry)
    _check_candidates(metadata, geometry)
    return geometry


def _tabled_fields(metadata: Metadata, layers: int) -> dict[str, Any]:
    return {
        **{name: metadata.integer(key) for name, key in INTEGER_KEYS.items()},
        **{name: metadata.positive(key) for name, key in FLOAT_KEYS.items()},
        **{name: _layer_list(metadata, key, layers) for name, key in LAYER_LIST_KEYS.items()},
    }


def _layer_list(metadata: Metadata, key: str, layers: int) -> tuple[int, ...]:
    listed = metadata.array(key, int)
    if not listed or list(listed) != sorted(set(listed)) or listed[0] < 0 or listed[-1] >= layers:
        raise metadata.refusal(key, f"one or more layers from 0 to {layers - 1}, in rising order")
    return listed


def _compress_ratios(metadata: Metadata, layers: int) -> tuple[int, ...]:
    ratios = metadata.array(RATIOS_KEY, int)[:layers]  # any further entries are the drafter's
    if len(ratios) < layers:
        raise metadata.refusal(RATIOS_KEY, f"a ratio for each of the {layers} layers")
    for layer, ratio in enumerate(ratios):
        if ratio not in _RATIOS:
            raise metadata.refusal(RATIOS_KEY, f"ratios of 0, 1 or 2, and layer {layer} has {ratio}")
    return ratios


def _swiglu_limit(metadata: Metadata, layers: int) -> float:
    limits: set[float] = set()
    for key in CLAMP_KEYS:
        by_layer = metadata.array(key, float)[:layers]
        limits.update(by_layer)
        if len(by_layer) < layers or len(limits) != 1 or not by_layer[0] > 0:
            raise metadata.refusal(
                key, f"one positive limit for the routed and shared experts of all {layers} layers: {sorted(limits)}"
            )
    return as_written(limits.pop())


def _check_sizes(metadata: Metadata, geometry: Geometry) -> None:
    def refusal(name: str, needed: str) -> Exception:
        return metadata.refusal(INTEGER_KEYS[name], needed)

    for name, most in _MOST.items():
        if getattr(geometry, name) > most:
            raise refusal(name, f"at most {most:,}")
    metadata.expect("attention.value_length", geometry.head_dim, "a row is both key and value")
    if geometry.heads % geometry.output_groups:
        raise refusal("output_groups", f"a divisor of the {geometry.heads} heads")
    for name in ("head_dim", "index_head_dim"):
        if getattr(geometry, name) % _ROUNDING_BLOCK:
            raise refusal(name, f"a multiple of {_ROUNDING_BLOCK}")
    narrowest_head = min(geometry.head_dim, geometry.index_head_dim)
    if geometry.rope_dim % 2 or geometry.rope_dim > narrowest_head:
        raise refusal("rope_dim", f"an even number of at most {narrowest_head}")
    if geometry.experts_per_token > geometry.experts:
        raise refusal("experts_per_token", f"at most the {geometry.experts} experts of a layer")
    if geometry.engram_columns == 0:
        raise refusal("engram_max_ngram", "at least 2")


def _check_sources(metadata: Metadata, geometry: Geometry) -> None:
    kv_key, index_key = LAYER_LIST_KEYS["kv_source_layers"], LAYER_LIST_KEYS["index_source_layers"]
    ratios = geometry.compress_ratios
    for key, sources in ((kv_key, geometry.kv_source_layers), (index_key, geometry.index_source_layers)):
        for source in sources:
            if ratios[source] == 0:
                raise metadata.refusal(key, f"layers that read global rows, and layer {source} has ratio 0")
    for source in geometry.kv_source_layers:
        if source not in geometry.index_source_layers:
            raise metadata.refusal(index_key, f"every KV source among them, and layer {source} is not")
    for layer, ratio in enumerate(ratios):
        if ratio and layer < geometry.kv_source_layers[0]:
            raise metadata.refusal(kv_key, f"a source at or before layer {layer}, which has ratio {ratio}")
        kv_source = geometry.kv_source(layer)
        if kv_source is not None and ratios[kv_source] != ratio:
            raise metadata.refusal(
                kv_key,
                f"a source of ratio {ratio} for layer {layer}, and layer {kv_source} has ratio {ratios[kv_source]}",
            )


def _check_candidates(metadata: Metadata, geometry: Geometry) -> None:
    source = geometry.candidate_source_layer
    if source is None:
        return
    if source not in geometry.index_source_layers:
        raise metadata.refusal(
            CANDIDATE_SOURCE_KEY,
            f"one of the index sources {list(geometry.index_source_layers)}, or {NO_CANDIDATE_SOURCE} for none",
        )
    for layer in filter(geometry.reindexes, geometry.index_source_layers):
        if geometry.kv_source(layer) != geometry.kv_source(source):
            raise metadata.refusal(
                CANDIDATE_SOURCE_KEY,
                f"candidates among the rows that later layers read: layer {layer} re-indexes the rows of layer "
                f"{geometry.kv_source(layer)}, and the candidates are rows of layer {geometry.kv_source(source)}",
            )
    # The newest block is always a candidate, and may hold a single row.
    fewest_candidates = (geometry.candidate_blocks - 1) * geometry.candidate_block_size + 1
    if fewest_candidates < geometry.index_top_k:
        raise metadata.refusal(
            CANDIDATE_BLOCKS_KEY,
            f"enough blocks for a selection of {geometry.index_top_k} rows, and these may hold {fewest_candidates}",
        )
