"""The model's sizes and layer roles. The letters are those of docs/model.md."""

from dataclasses import dataclass

STREAMS = 4
"""How many copies the residual stream has (the hyper-connection count)."""


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float


@dataclass(frozen=True)
class Geometry:
    vocab_size: int  # V
    hidden_size: int  # D
    context_length: int
    norm_eps: float  # ε

    sinkhorn_iterations: int  # It
    mixing_eps: float  # η

    heads: int  # H
    head_dim: int  # d
    query_rank: int  # Rq
    output_groups: int  # G
    output_rank: int  # Ro
    window: int  # W

    rope_dim: int  # dr
    rope_theta: float
    compress_rope_theta: float
    yarn: Yarn

    compress_ratios: tuple[int, ...]  # r of each layer: 0, 1 or 2
    kv_source_layers: tuple[int, ...]
    index_source_layers: tuple[int, ...]
    index_heads: int  # Hi
    index_head_dim: int  # di
    index_top_k: int  # K
    candidate_source_layer: int | None
    candidate_blocks: int  # Kb
    candidate_block_size: int  # Bs

    experts: int  # E
    experts_per_token: int  # k
    expert_width: int  # F
    routed_scale: float  # ρ
    swiglu_limit: float  # λ

    engram_layers: tuple[int, ...]
    engram_max_ngram: int  # N
    engram_heads: int  # He
    engram_head_dim: int  # de

    @property
    def layers(self) -> int:
        return len(self.compress_ratios)

    @property
    def engram_columns(self) -> int:
        return (self.engram_max_ngram - 1) * self.engram_heads

    def kv_source(self, layer: int) -> int | None:
        """The layer whose global rows `layer` reads, or None if it has only its window."""
        if self.compress_ratios[layer] == 0:
            return None
        return max(source for source in self.kv_source_layers if source <= layer)

    def reindexes(self, layer: int) -> bool:
        """Whether the indexer of `layer` chooses only among the candidates."""
        return self.candidate_source_layer is not None and layer > self.candidate_source_layer
