"""The attention sublayer on one rank, for the length of one pass."""

from torch import Tensor

from v41.comm.group import Group
from v41.memory.kv.global_rows import GlobalRows
from v41.memory.kv.latents import latents_for
from v41.model import indexer
from v41.model.indexer import Indexer, TopK
from v41.model.step import Step, Tail, last
from v41.model.weights import AttentionWeights
from v41.ops.interface import Ops
from v41.ops.operands import Rounding, Rows


class Attention:
    def __init__(self, step: Step, global_rows: GlobalRows, ops: Ops, group: Group, index_tile_bytes: int) -> None:
        self._ops = ops
        self._group = group
        self._sources = global_rows.sources
        self._latents = latents_for(global_rows, ops, step.rows, step.span)
        self._indexer = Indexer(ops, group, index_tile_bytes)
        self._new_rows = len(step.rows) - step.replayed

    def write_kv(self, layer: int, w: AttentionWeights, x: Tensor, rows: Rows, window: Tensor, tail: Tail) -> Tensor:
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

    def output(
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

    def finish(self) -> None:
        self._latents.finish()
