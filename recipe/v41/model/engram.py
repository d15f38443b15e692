"""Engram on one rank: it adds what the table holds for each token's n-grams to the residual stream."""

from v41.checkpoint.geometry import STREAMS
from v41.model.residual import Residual
from v41.model.step import Step, last
from v41.model.weights import EngramWeights
from v41.ops.interface import Ops


class Engram:
    """The Engram sublayer for one pass. A rank holds a share of the hash columns, so the ranks sum their products."""

    def __init__(self, step: Step, ops: Ops) -> None:
        self._step = step
        self._ops = ops

    def forward(self, layer: int, w: EngramWeights, residual: Residual) -> None:
        ops, table_rows, tokens = self._ops, self._step.engram_rows[layer], len(residual)
        if self._step.fetch_engram is not None:
            self._step.fetch_engram(layer, table_rows)
        with ops.workspace.scope():
            v = ops.dequantize(table_rows)[last(tokens, table_rows.layout.rows)]
            for tile, total in residual.shards.sums(w.wkv.layout.rows, lambda run, out: ops.linear(v[run], w.wkv, out)):
                keys_and_value = total.unflatten(1, (STREAMS + 1, -1))
                for rows, _ in self._step.image_rows(tokens, tile.own_tokens):
                    keys_and_value[rows, STREAMS].zero_()  # an image position gets no update
                ops.engram_update(residual.stream[tile.own], keys_and_value, w.gate)
