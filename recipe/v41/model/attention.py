"""The attention sublayer on one rank, for the length of one pass."""

from dataclasses import replace

from torch import Tensor

from v41.comm.group import Group
from v41.memory.kv.latents import latents_for
from v41.memory.kv.store import KvStore
from v41.model import indexer
from v41.model.indexer import Indexer, Role, TopK
from v41.model.residual import Residual
from v41.model.shards import Sharded
from v41.model.step import Step, Tail, last
from v41.model.weights import AttentionWeights
from v41.ops.interface import Ops
from v41.ops.operands import Rounding, Rows, Selection


class Attention:
    def __init__(self, step: Step, kv: KvStore, ops: Ops, group: Group, index_tile_bytes: int) -> None:
        self._step = step
        self._ops = ops
        self._windows = kv.windows
        self._sources = kv.global_rows.sources
        self._top_k = TopK.empty(ops, len(step.rows))
        self._latents = latents_for(kv.global_rows, ops, step.rows, step.span)
        self._indexer = Indexer(ops, group, index_tile_bytes)
        self._new_rows = len(step.rows) - step.replayed

    def forward(self, layer: int, w: AttentionWeights, residual: Residual) -> None:
        """Writes every token's KV, then attends for the layer's tail, which is all that stays in `residual`."""
        ops, step, tail = self._ops, self._step, self._step.tails[layer]
        top_k = self._top_k[last(tail.full, len(self._top_k))]
        if layer == ops.geometry.candidate_source_layer:
            top_k = self._top_k = top_k.with_candidates(ops)
        with ops.workspace.scope(), self._windows.open(layer, step.span, tail.window, ops.workspace) as window:
            self._write_global_rows(layer, w, residual, attends=tail.full > 0)
            # Every layer has these weights, so the index sources can play back what the others have recorded.
            common = w if w.indexer is None else replace(w, compressor=None, indexer=None)
            u = step.playback(self._write_window_rows, common, residual, window, tail)
            residual.keep_last(tail.full)
            rows = self._last_rows(tail.full)
            selection = self._select(layer, w, residual, u, rows, top_k)
            step.playback(self._attend_and_add, common, residual, u, rows, window, selection)

    def finish(self) -> None:
        self._latents.finish()

    def _write_global_rows(self, layer: int, w: AttentionWeights, residual: Residual, attends: bool) -> None:
        """In a KV source, stores those that do not exist yet."""
        if w.compressor is None:
            return
        source = self._sources[layer]
        latents = self._latents.open(source, attends)
        if self._new_rows:
            new = residual.shards.last(self._new_rows)
            x, rows = new.own(residual.x), self._last_rows(new.tokens)
            indexer.compress(self._ops, w.compressor, new, x, rows, w.frequencies, source, latents)
        self._latents.written(source)

    def _write_window_rows(self, w: AttentionWeights, residual: Residual, window: Tensor, tail: Tail) -> Tensor:
        """Stores the tail's window rows, and gives u for the tokens that attend."""
        if tail.window == 0:
            return residual.x[:0]
        ops, shards, rows = self._ops, residual.shards.last(tail.window), self._last_rows(tail.window)
        low_rank, row = ops.linear_pair(shards.own(residual.x), w.wq_a, w.wkv)
        stored = window, shards.gather(row), w.kv_norm, rows, 1, w.frequencies, Rounding.WINDOW
        if isinstance(shards, Sharded):  # u is gathered after its norm, which halves its bytes
            ops.store_rows(*stored)
            u = shards.gather(ops.rms_norm(low_rank, w.q_norm))
        else:
            u = ops.store_and_norm(*stored, low_rank, w.q_norm)
        return u[last(tail.full, tail.window)]

    def _select(
        self, layer: int, w: AttentionWeights, residual: Residual, u: Tensor, rows: Rows, top_k: TopK
    ) -> Selection | None:
        """The global rows that the layer attends to. An index source chooses them anew."""
        if (source_layer := self._ops.geometry.kv_source(layer)) is None:
            return None
        source = self._sources[source_layer]
        if w.indexer is not None:
            role = Role.of(self._ops.geometry, layer)
            operands = role, w.indexer, residual.shards, residual.x, u, rows, w.frequencies, source.keys, top_k
            self._step.playback(self._indexer.select, *operands)
            self._latents.selected(source, top_k.selection, rows)
        return self._latents.selection(source, top_k.selection)

    def _attend_and_add(
        self,
        w: AttentionWeights,
        residual: Residual,
        u: Tensor,
        rows: Rows,
        window: Tensor,
        selection: Selection | None,
    ) -> None:
        def own_heads(run: slice, out: Tensor | None) -> Tensor:
            own_selection = None if selection is None else selection[run]
            return self._ops.linear(self._attend(w, u[run], rows[run], window, own_selection), w.wo_b, out)

        for tile, y in residual.shards.sums(self._ops.geometry.hidden_size, own_heads):
            residual.add(y, tile.own)
            residual.share_x(tile)  # the experts need every token's input

    def _attend(
        self, w: AttentionWeights, u: Tensor, rows: Rows, window: Tensor, selection: Selection | None
    ) -> Tensor:
        """t, for this rank's groups of heads."""
        ops, geometry = self._ops, self._ops.geometry
        q = ops.linear(u, w.wq_b).unflatten(1, (-1, geometry.head_dim))
        o = ops.attend(q, w.sinks, window, selection, rows, w.frequencies)
        return ops.grouped_linear(o.reshape(len(o), w.wo_a.layout.rows // geometry.output_rank, -1), w.wo_a)

    def _last_rows(self, tokens: int) -> Rows:
        return self._step.rows[last(tokens, len(self._step.rows))]
