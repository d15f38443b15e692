"""Global rows: how a KV source makes them, and how an index source chooses among them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.comm.group import Group
from v41.memory.kv.global_rows import KvSource
from v41.model.shards import Shards
from v41.model.step import tiles
from v41.model.weights import CompressorWeights, IndexerWeights
from v41.ops.interface import Ops
from v41.ops.operands import SEQUENCE_ROWS, Rounding, Rows, is_all_of
from v41.ops.rounds import row_wise
from v41.ops.toolchain.recording import host_call


@dataclass(frozen=True)
class TopK:
    """The latest index source's selection and the candidate source's blocks, which later layers reuse."""

    selection: Tensor  # int32 [T, K]
    candidates: Tensor  # int32 [T, Kb]; [T, 0] below the candidate source, which leaves their room to Engram

    @classmethod
    def empty(cls, ops: Ops, tokens: int) -> "TopK":
        selection = ops.workspace.take((tokens, ops.geometry.index_top_k), torch.int32)
        return cls(selection, selection[:, :0])

    def with_candidates(self, ops: Ops) -> "TopK":
        return TopK(self.selection, ops.workspace.take((len(self), ops.geometry.candidate_blocks), torch.int32))

    def __len__(self) -> int:
        return self.selection.shape[0]

    def __getitem__(self, part: slice) -> "TopK":
        return self if is_all_of(part, self.selection) else TopK(self.selection[part], self.candidates[part])


@dataclass(frozen=True)
class Role:
    """How one index source differs from another, beside its weights."""

    ratio: int
    picks_candidates: bool
    reindexes: bool  # it chooses only among the candidates

    @classmethod
    def of(cls, geometry: Geometry, layer: int) -> "Role":
        return cls(geometry.compress_ratios[layer], layer == geometry.candidate_source_layer, geometry.reindexes(layer))


def compress(
    ops: Ops,
    w: CompressorWeights,
    shards: Shards,
    x: Tensor,
    rows: Rows,
    frequencies: Tensor,
    store: KvSource,
    latents: Tensor,
) -> None:
    """Stores the global rows of the tokens of `shards`, of which `x` has this rank's own."""
    with ops.workspace.scope():
        if w.wgate is None:
            ratio, pooled = 1, shards.gather(ops.linear(x, w.wkv))
        else:
            values, gates = map(shards.gather, ops.linear_pair(x, w.wkv, w.wgate))
            ratio, pooled = 2, ops.pool_pairs(values, gates, rows, store.waiting)
        n = ops.store_and_norm(latents, pooled, w.norm, rows, ratio, frequencies, Rounding.LATENT, pooled, w.norm)
        key = ops.linear(n, w.index_wk)
        ops.store_rows(store.keys, key, w.index_k_norm, rows, ratio, frequencies, Rounding.INDEX)


class Indexer:
    """Selects each token's global rows. Scores take about `tile_bytes` at a time, so deeper contexts tile finer."""

    def __init__(self, ops: Ops, group: Group, tile_bytes: int) -> None:
        self._ops = ops
        self._group = group
        self._tile_values = tile_bytes // torch.float32.itemsize

    def select(
        self,
        role: Role,
        w: IndexerWeights,
        shards: Shards,
        x: Tensor,
        u: Tensor,
        rows: Rows,
        frequencies: Tensor,
        keys: Tensor,
        top_k: TopK,
    ) -> None:
        """Fills `top_k` for the tokens of `shards`, of which `x` has this rank's own."""
        with self._ops.workspace.scope():
            weights = self._head_weights(w, shards, x)
            for run in (tile.tokens for tile in shards.tiles):
                self._select_together(role, w, weights[run], u[run], rows[run], frequencies, keys, top_k[run])

    def _head_weights(self, w: IndexerWeights, shards: Shards, x: Tensor) -> Tensor:
        """ω before its scaling."""
        ops = self._ops
        own = ops.workspace.take((len(x), ops.geometry.index_heads), ops.accum_dtype)
        for tile in shards.tiles:
            ops.linear(x[tile.own], w.weights_proj, own[tile.own])
        return shards.gather(own)

    def _select_together(
        self,
        role: Role,
        w: IndexerWeights,
        weights: Tensor,
        u: Tensor,
        rows: Rows,
        frequencies: Tensor,
        keys: Tensor,
        top_k: TopK,
    ) -> None:
        """Fills `top_k` for `rows`. In a prefill the encoder's scores outgrow all else, so the ranks split them."""
        geometry, workspace, ranks = self._ops.geometry, self._ops.workspace, self._group.world_size
        with workspace.scope():
            if ranks == 1 or role.picks_candidates or role.reindexes or row_wise(len(rows)):
                self._select(role, w, weights, u, rows, frequencies, keys, top_k)
                return
            share = -(-len(rows) // ranks)
            own = slice(self._group.rank * share, (self._group.rank + 1) * share)
            selection = workspace.take((share, geometry.index_top_k), torch.int32)
            if count := len(rows[own]):
                own_top_k = TopK(selection[:count], top_k.candidates[own])
                self._select(role, w, weights[own], u[own], rows[own], frequencies, keys, own_top_k)
            joined = self._group.gather_columns(selection.view(1, -1), workspace)
            host_call(Tensor.copy_, top_k.selection, joined.view(ranks * share, -1)[: len(rows)])

    def _select(
        self,
        role: Role,
        w: IndexerWeights,
        weights: Tensor,
        u: Tensor,
        rows: Rows,
        frequencies: Tensor,
        keys: Tensor,
        top_k: TopK,
    ) -> None:
        ops, geometry = self._ops, self._ops.geometry
        ratio, reindexes = role.ratio, role.reindexes
        columns = max(1, rows.max_seq_len // ratio)
        if reindexes:
            columns = min(columns, geometry.candidate_blocks * geometry.candidate_block_size)

        queries = ops.linear(u, w.wq_b).unflatten(1, (geometry.index_heads, geometry.index_head_dim))
        queries = ops.rotate(queries, rows, frequencies, Rounding.INDEX)
        # Never smaller at a greater depth, so that a workspace sized for the deepest pass holds every other.
        scratch_values = min(len(rows) * columns, max(self._tile_values, SEQUENCE_ROWS * columns))
        scratch = ops.workspace.take((scratch_values,), ops.accum_dtype)
        for tile in tiles(len(rows), scratch_values // columns):
            tile_rows = rows[tile]
            scores = scratch[: len(tile_rows) * columns].view(-1, columns)
            candidates = top_k.candidates[tile] if reindexes else None
            ops.index_scores(queries[tile], weights[tile], keys, tile_rows, ratio, candidates, scores)
            if role.picks_candidates:
                ops.pick_candidates(scores, tile_rows, ratio, top_k.candidates[tile])
            ops.select_rows(scores, tile_rows, ratio, candidates, top_k.selection[tile])
