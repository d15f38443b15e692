"""The geometries that `v41 synth` offers."""

from dataclasses import replace

from v41.checkpoint.geometry import Geometry, Yarn
from v41.errors import InputError

RELEASE = Geometry(
    vocab_size=129_280,
    hidden_size=5120,
    context_length=1_048_576,
    norm_eps=1e-20,
    sinkhorn_iterations=20,
    mixing_eps=1e-6,
    heads=64,
    head_dim=512,
    query_rank=1280,
    output_groups=8,
    output_rank=1024,
    window=128,
    rope_dim=64,
    rope_theta=10_000.0,
    compress_rope_theta=160_000.0,
    yarn=Yarn(factor=16.0, original_context=65_536, beta_fast=32.0, beta_slow=1.0),
    compress_ratios=(0,) * 2 + (2,) * 18 + (1,) * 20,
    kv_source_layers=(2, 8, 14, 20),
    index_source_layers=(2, 8, 14, 20, 24, 28, 32, 36),
    index_heads=32,
    index_head_dim=128,
    index_top_k=512,
    candidate_source_layer=20,
    candidate_blocks=2048,
    candidate_block_size=8,
    experts=384,
    experts_per_token=6,
    expert_width=2304,
    routed_scale=1.5,
    swiglu_limit=10.0,
    engram_layers=(1, 14),
    engram_max_ngram=4,
    engram_heads=8,
    engram_head_dim=256,
)

FEWEST_LAYERS = 5
"""One layer for each role: window only, KV source of pairs, reusing a selection, candidate source, re-indexing."""


def with_layers(geometry: Geometry, layers: int) -> Geometry:
    """`geometry` at another depth, with a layer in each role. Further layers reuse selections."""
    if layers == geometry.layers:
        return geometry
    if layers < FEWEST_LAYERS:
        raise InputError(f"{layers} layers cannot cover every layer role; ask for {FEWEST_LAYERS} or more")
    decoder_layers = layers // 2
    decoder_start = layers - decoder_layers
    return replace(
        geometry,
        compress_ratios=(0,) + (2,) * (decoder_start - 1) + (1,) * decoder_layers,
        kv_source_layers=(1, decoder_start),
        index_source_layers=(1, decoder_start, decoder_start + 1),
        candidate_source_layer=decoder_start,
        engram_layers=(1, decoder_start - 1),
    )


def release_shapes(layers: int = FEWEST_LAYERS, experts: int = RELEASE.experts) -> Geometry:
    """The release's matrices in a model of fewer layers or experts."""
    return with_experts(with_layers(RELEASE, layers), experts)


def with_experts(geometry: Geometry, experts: int) -> Geometry:
    if experts < geometry.experts_per_token:
        raise InputError(
            f"{experts} experts are too few for a model that routes a token to {geometry.experts_per_token}"
        )
    return replace(geometry, experts=experts)


# Heads keep the release's widths, which the kernels are built for.
TINY = replace(
    with_layers(RELEASE, 6),
    vocab_size=512,
    hidden_size=256,
    context_length=524_288,
    heads=8,
    query_rank=256,
    output_groups=4,
    output_rank=64,
    yarn=replace(RELEASE.yarn, original_context=32_768),
    index_heads=8,
    index_top_k=32,
    candidate_blocks=8,
    experts=8,
    experts_per_token=2,
    expert_width=256,
    engram_heads=4,
    engram_head_dim=64,
)
