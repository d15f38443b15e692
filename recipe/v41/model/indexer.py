"""Global rows: how a KV source makes them, and how an index source chooses among them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from v41.memory.kv import GlobalRows
from v41.model.weights import CompressorWeights, IndexerWeights
from v41.ops.interface import Ops
from v41.ops.operands import DECODE_ROWS, Rounding, Rows

SCORE_TILE_VALUES = 8 << 20
"""Scores exist for this many (token, row) pairs at a time, so a deeper context takes fewer tokens in a tile."""


@dataclass(frozen=True)
class Choices:
    """The latest index source's selection and the candidate source's blocks, which later layers reuse."""

    selection: Tensor  # int32 [T, K]
    candidates: Tensor  # int32 [T, Kb]

    @classmethod
    def empty(cls, ops: Ops, tokens: int) -> "Choices":
        widths = (ops.geometry.index_top_k, ops.geometry.candidate_blocks)
        return cls(*(ops.workspace.take((tokens, width), torch.int32) for width in widths))

    def __getitem__(self, part: slice) -> "Choices":
        return Choices(self.selection[part], self.candidates[part])


def compress(ops: Ops, w: CompressorWeights, x: Tensor, rows: Rows, frequencies: Tensor, store: GlobalRows) -> None:
    with ops.workspace.scope():
        ratio, pooled = 1, ops.linear(x, w.wkv)
        if w.wgate is not None:
            ratio, pooled = 2, ops.pool_pairs(pooled, ops.linear(x, w.wgate), rows, store.waiting)
        key = ops.linear(ops.rms_norm(pooled, w.norm), w.index_wk)
        ops.store_rows(store.latents, pooled, w.norm, rows, ratio, frequencies, Rounding.LATENT)
        ops.store_rows(store.keys, key, w.index_k_norm, rows, ratio, frequencies, Rounding.INDEX)


def select(
    ops: Ops,
    layer: int,
    w: IndexerWeights,
    x: Tensor,
    u: Tensor,
    rows: Rows,
    frequencies: Tensor,
    keys: Tensor,
    choices: Choices,
) -> None:
    geometry = ops.geometry
    ratio = geometry.compress_ratios[layer]
    reindexes = geometry.reindexes(layer)
    columns = max(1, rows.horizon // ratio)
    if reindexes:
        columns = min(columns, geometry.candidate_blocks * geometry.candidate_block_size)

    with ops.workspace.scope():
        queries = ops.linear(u, w.wq_b).unflatten(1, (geometry.index_heads, geometry.index_head_dim))
        queries = ops.rotate(queries, rows, frequencies, Rounding.INDEX)
        weights = ops.linear(x, w.weights_proj)
        # Never smaller at a greater depth, so that a workspace sized for the deepest pass holds every other.
        scratch_values = min(len(rows) * columns, max(SCORE_TILE_VALUES, DECODE_ROWS * columns))
        scratch = ops.workspace.take((scratch_values,), ops.wide)
        tile_tokens = scratch_values // columns
        for start in range(0, len(rows), tile_tokens):
            tile = slice(start, start + tile_tokens)
            tile_rows = rows[tile]
            scores = scratch[: len(tile_rows) * columns].view(-1, columns)
            candidates = choices.candidates[tile] if reindexes else None
            ops.index_scores(queries[tile], weights[tile], keys, tile_rows, ratio, candidates, scores)
            if layer == geometry.candidate_source_layer:
                ops.pick_candidates(scores, tile_rows, ratio, choices.candidates[tile])
            ops.select_rows(scores, tile_rows, ratio, candidates, choices.selection[tile])
