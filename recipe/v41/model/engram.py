"""Engram on one rank: it adds what the table holds for each token's n-grams to the residual stream."""

from v41.checkpoint.geometry import STREAMS
from v41.comm.group import Group
from v41.model.step import Step, last, scoped_tiles
from v41.model.weights import EngramWeights
from v41.ops.interface import Ops
from v41.ops.operands import ResidualStream


class Engram:
    """The Engram sublayer for one pass. A rank holds a share of the hash columns, so the ranks sum their products."""

    def __init__(self, step: Step, ops: Ops, group: Group) -> None:
        self._step = step
        self._ops = ops
        self._group = group

    def forward(self, layer: int, w: EngramWeights, stream: ResidualStream) -> None:
        ops, table_rows = self._ops, self._step.engram_rows[layer]
        if self._step.fetch_engram is not None:
            self._step.fetch_engram(layer, table_rows)
        with ops.workspace.scope():
            v = ops.dequantize(table_rows)[last(len(stream), table_rows.layout.rows)]
            for tile in scoped_tiles(ops.workspace, len(stream)):
                keys_and_value = self._group.all_reduce(ops.linear(v[tile], w.wkv)).unflatten(1, (STREAMS + 1, -1))
                for rows, _ in self._step.image_rows(len(stream), tile):
                    keys_and_value[rows, STREAMS].zero_()  # an image position gets no update
                ops.engram_update(stream[tile], keys_and_value, w.gate)
