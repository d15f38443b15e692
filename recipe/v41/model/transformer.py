"""DeepSeek-V4.1's forward pass on one rank. The letters are those of docs/model.md."""

from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.comm.group import Group
from v41.memory.kv import KvStore
from v41.model import indexer
from v41.model.indexer import Choices
from v41.model.step import Step, last
from v41.model.weights import EngramWeights, ModelWeights, MoeWeights
from v41.ops.interface import Ops
from v41.ops.matrix import Matrix
from v41.ops.operands import Rounding, Rows, Selection, Stream


class Transformer:
    def __init__(self, weights: ModelWeights, kv: KvStore, ops: Ops, group: Group) -> None:
        self.weights = weights
        self.kv = kv
        self.ops = ops
        self.group = group

    def forward(self, step: Step) -> Tensor:
        """The head's input for the last `step.outputs` tokens."""
        ops, weights = self.ops, self.weights
        embedding = self.group.all_reduce(ops.embed(weights.embed, step.tokens, weights.vocabulary.start))
        stream = ops.expand_stream(embedding)
        choices = Choices.empty(ops, len(stream))

        for layer, w in enumerate(weights.layers):
            if w.engram is not None:
                with ops.workspace.scope():
                    self._engram(w.engram, stream, step.engram_rows[layer])

            with ops.workspace.scope():
                x, coefficients = ops.mix_stream(stream, w.attention_mixer)
                y = self._attention(layer, x, step, choices)
                if y is None:
                    return embedding[:0]
                # The decoder skip: only the tail goes on from here.
                tail = last(len(y), len(stream))
                stream = stream[tail]
                ops.update_stream(stream, y, coefficients[tail])

            with ops.workspace.scope():
                x, coefficients = ops.mix_stream(stream, w.moe_mixer)
                ops.update_stream(stream, self._moe(w.moe, x), coefficients)

        if step.outputs == 0:
            return embedding[:0]
        return ops.collapse_stream(stream[last(step.outputs, len(stream))], weights.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        ops, vocab_size = self.ops, self.ops.geometry.vocab_size
        own = ops.linear(hidden, self.weights.head)
        widest = -(-vocab_size // self.group.world_size)
        if own.shape[1] < widest:  # the last rank of an uneven split
            padded = ops.workspace.take((len(own), widest), own.dtype)
            padded[:, : own.shape[1]] = own
            own = padded
        return self.group.gather_columns(own, ops.workspace)[:, :vocab_size]

    def _engram(self, w: EngramWeights, stream: Stream, table_rows: Matrix) -> None:
        ops = self.ops
        v = ops.dequantize(table_rows)[last(len(stream), table_rows.layout.rows)]
        keys_and_value = self.group.all_reduce(ops.linear(v, w.wkv))
        ops.engram_update(stream, keys_and_value.unflatten(1, (STREAMS + 1, -1)), w.gate)

    def _attention(self, layer: int, x: Tensor, step: Step, choices: Choices) -> Tensor | None:
        """Stores the rows that later tokens need. Returns the output for the layer's tail, if it has one."""
        ops, w, tail = self.ops, self.weights.layers[layer].attention, step.tails[layer]

        def ending(count: int) -> tuple[Tensor, Rows]:
            return x[last(count, len(x))], step.rows[last(count, len(step.rows))]

        if w.compressor is not None:
            indexer.compress(ops, w.compressor, x, step.rows, w.frequencies, self.kv.sources[layer])
        if tail.window == 0:
            return None
        with self.kv.window(layer, step.span, ops.workspace) as window:
            window_x, rows = ending(tail.window)
            ops.store_rows(window, ops.linear(window_x, w.wkv), w.kv_norm, rows, 1, w.frequencies, Rounding.WINDOW)
            if tail.full == 0:
                return None
            o = self._attend(layer, *ending(tail.full), window, choices.tail(tail.full))
        groups = w.wo_a.layout.rows // ops.geometry.output_rank
        t = ops.grouped_linear(o.reshape(len(o), groups, -1), w.wo_a)
        return self.group.all_reduce(ops.linear(t, w.wo_b))

    def _attend(self, layer: int, x: Tensor, rows: Rows, window: Tensor, choices: Choices) -> Tensor:
        ops, w = self.ops, self.weights.layers[layer].attention
        u = ops.rms_norm(ops.linear(x, w.wq_a), w.q_norm)
        selection = None
        if (source := ops.geometry.kv_source(layer)) is not None:
            global_rows = self.kv.sources[source]
            if w.indexer is not None:
                indexer.select(ops, layer, w.indexer, x, u, rows, w.frequencies, global_rows.keys, choices)
            selection = Selection(global_rows.latents, choices.selection)
        q = ops.linear(u, w.wq_b).unflatten(1, (-1, ops.geometry.head_dim))
        q = ops.rotate(q, rows, w.frequencies, Rounding.NONE)
        return ops.attend(q, w.sinks, window, selection, rows, w.frequencies)

    def _moe(self, w: MoeWeights, x: Tensor) -> Tensor:
        ops = self.ops
        routing = ops.route(ops.linear(x, w.router), w.router_bias)
        hidden = self.group.gather_columns(ops.experts_up(x, routing, w.experts), ops.workspace)
        return self.group.gather_columns(ops.experts_down(hidden, routing, w.experts), ops.workspace)
