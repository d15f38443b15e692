"""The attention sublayer on one rank, for the length of one pass."""

from torch import Tensor

from v41.comm.group import Group
from v41.memory.kv.latents import latents_for
from v41.memory.kv.store import KvStore
from v41.model import indexer
from v41.model.indexer import Indexer, TopK
from v41.model.residual import Residual
from v41.model.step import Step, Tail, last, scoped_tiles
from v41.model.weights import AttentionWeights
from v41.ops.interface import Ops
from v41.ops.operands import Rounding, Rows


class Attention:
    def __init__(self, step: Step, kv: KvStore, ops: Ops, group: Group, index_tile_bytes: int) -> None:
        self._step = step
        self._ops = ops
        self._group = group
        self._windows = kv.windows
        self._sources = kv.global_rows.sources
        self._top_k = TopK.empty(ops, len(step.rows))
        self._latents = latents_for(kv.global_rows, ops, step.rows, step.span)
        self._indexer = Indexer(ops, group, index_tile_bytes)
        self._new_rows = len(step.rows) - step.replayed

    def forward(self, layer: int, w: AttentionWeights, residual: Residual) -> None:
        """Writes every token's KV, then attends for the layer's tail, which is all that stays in `residual`."""
        workspace, step, tail = self._ops.workspace, self._step, self._step.tails[layer]
        with workspace.scope(), self._windows.open(layer, step.span, tail.window, workspace) as window:
            u = self._write_kv(layer, w, residual.x, step.rows[last(len(residual), len(step.rows))], window, tail)
            residual.keep_last(tail.full)
            kept = last(tail.full, len(step.rows))
            x, rows, top_k = residual.x, step.rows[kept], self._top_k[kept]
            for tile in scoped_tiles(workspace, tail.full):
                residual.add(self._attend(layer, w, x[tile], u[tile], rows[tile], window, top_k[tile]), tile)

    def finish(self) -> None:
        self._latents.finish()

    def _write_kv(self, layer: int, w: AttentionWeights, x: Tensor, rows: Rows, window: Tensor, tail: Tail) -> Tensor:
        """Stores the global rows that do not exist yet, and the tail's window rows. Gives u for the tail."""
        ops = self._ops
        if w.compressor is not None:
            source = self._sources[layer]
            latents = self._latents.open(source, attends=tail.full > 0)
            if self._new_rows:
                new = last(self._new_rows, len(x))
                indexer.compress(ops, w.compressor, x[new], rows[new], w.frequencies, source, latents)
            self._latents.written(source)
        if tail.window == 0:
            return x[:0]
        part = last(tail.window, len(x))
        low_rank, row = ops.linear_pair(x[part], w.wq_a, w.wkv)
        u = ops.store_and_norm(
            window, row, w.kv_norm, rows[part], 1, w.frequencies, Rounding.WINDOW, low_rank, w.q_norm
        )
        return u[last(tail.full, tail.window)]

    def _attend(
        self, layer: int, w: AttentionWeights, x: Tensor, u: Tensor, rows: Rows, window: Tensor, top_k: TopK
    ) -> Tensor:
        ops, geometry = self._ops, self._ops.geometry
        selection = None
        if (source_layer := geometry.kv_source(layer)) is not None:
            source = self._sources[source_layer]
            if w.indexer is not None:
                self._indexer.select(layer, w.indexer, x, u, rows, w.frequencies, source.keys, top_k)
                self._latents.selected(source, top_k.selection, rows)
            selection = self._latents.selection(source, top_k.selection)
        q = ops.linear(u, w.wq_b).unflatten(1, (-1, geometry.head_dim))
        o = ops.attend(q, w.sinks, window, selection, rows, w.frequencies)
        t = ops.grouped_linear(o.reshape(len(o), w.wo_a.layout.rows // geometry.output_rank, -1), w.wo_a)
        return self._group.all_reduce(ops.linear(t, w.wo_b))
