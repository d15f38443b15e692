"""DeepSeek-V4.1's forward pass on one rank. The letters are those of docs/model.md."""

from collections.abc import Iterator

from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.comm.group import Group
from v41.memory.experts import ExpertSource
from v41.memory.kv import KvStore
from v41.model import indexer
from v41.model.indexer import Choices
from v41.model.moe import MixtureOfExperts
from v41.model.step import Step, last, tiles
from v41.model.weights import AttentionWeights, EngramWeights, ModelWeights
from v41.ops.interface import Ops
from v41.ops.matrix import Matrix
from v41.ops.operands import Rounding, Rows, Selection, Stream
from v41.settings.switches import Switches

TILE_TOKENS = 2048
"""The embedding, Engram and attention take a chunk in tiles of this many tokens, which bounds their scratch."""


class Transformer:
    def __init__(
        self, weights: ModelWeights, kv: KvStore, experts: ExpertSource, ops: Ops, group: Group, switches: Switches
    ) -> None:
        self.weights = weights
        self.kv = kv
        self.ops = ops
        self.group = group
        self._moe = MixtureOfExperts(experts, ops, group, switches.down_rows)
        self._update_tokens = switches.hc_window

    def forward(self, step: Step) -> Tensor:
        """The head's input for the last `step.outputs` tokens."""
        ops, rows = self.ops, step.rows
        stream = self._embed(step.tokens)
        choices = Choices.empty(ops, len(stream))

        for layer, (w, tail) in enumerate(zip(self.weights.layers, step.tails, strict=True)):
            if w.engram is not None:
                self._engram(w.engram, stream, step.engram_rows[layer])

            with ops.workspace.scope(), self.kv.window(layer, step.span, ops.workspace) as window:
                x, coefficients = ops.mix_stream(stream, w.attention_mixer)
                self._remember(layer, w.attention, x, rows, window, tail.window)
                # The decoder skip: only the tail goes on from here.
                kept = last(tail.full, len(stream))
                stream, rows, choices, x, coefficients = (
                    stream[kept],
                    rows[kept],
                    choices[kept],
                    x[kept],
                    coefficients[kept],
                )
                if tail.full == 0:
                    break
                for tile in self._tiles(len(stream), TILE_TOKENS):
                    y = self._attention(layer, w.attention, x[tile], rows[tile], window, choices[tile])
                    ops.update_stream(stream[tile], y, coefficients[tile])

            with ops.workspace.scope():
                x, coefficients = ops.mix_stream(stream, w.moe_mixer)
                own = self._moe.own_output(layer, w.moe, x, decoding=step.span is None)
                for tile in self._tiles(len(stream), self._update_tokens):
                    ops.update_stream(stream[tile], self._moe.whole_output(own[tile]), coefficients[tile])

        if step.outputs == 0:
            return x[:0]
        return ops.collapse_stream(stream[last(step.outputs, len(stream))], self.weights.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        ops, vocab_size = self.ops, self.ops.geometry.vocab_size
        own = ops.linear(hidden, self.weights.head)
        widest = -(-vocab_size // self.group.world_size)
        if own.shape[1] < widest:  # the last rank of an uneven split
            padded = ops.workspace.take((len(own), widest), own.dtype)
            padded[:, : own.shape[1]] = own
            own = padded
        return self.group.gather_columns(own, ops.workspace)[:, :vocab_size]

    def _embed(self, tokens: Tensor) -> Stream:
        ops, weights = self.ops, self.weights
        shape = (len(tokens), STREAMS, ops.geometry.hidden_size)
        stream = Stream(ops.workspace.take(shape, ops.wide), ops.workspace.take(shape[:2], ops.wide))
        for tile in self._tiles(len(tokens), TILE_TOKENS):
            embedding = self.group.all_reduce(ops.embed(weights.embed, tokens[tile], weights.vocabulary.start))
            ops.expand_stream(embedding, stream[tile])
        return stream

    def _engram(self, w: EngramWeights, stream: Stream, table_rows: Matrix) -> None:
        ops = self.ops
        with ops.workspace.scope():
            v = ops.dequantize(table_rows)[last(len(stream), table_rows.layout.rows)]
            for tile in self._tiles(len(stream), TILE_TOKENS):
                keys_and_value = self.group.all_reduce(ops.linear(v[tile], w.wkv))
                ops.engram_update(stream[tile], keys_and_value.unflatten(1, (STREAMS + 1, -1)), w.gate)

    def _remember(self, layer: int, w: AttentionWeights, x: Tensor, rows: Rows, window: Tensor, newest: int) -> None:
        """Stores every token's global rows, and the window rows of the `newest`."""
        ops = self.ops
        if w.compressor is not None:
            indexer.compress(ops, w.compressor, x, rows, w.frequencies, self.kv.sources[layer])
        if newest:
            part = last(newest, len(x))
            with ops.workspace.scope():
                ops.store_rows(
                    window, ops.linear(x[part], w.wkv), w.kv_norm, rows[part], 1, w.frequencies, Rounding.WINDOW
                )

    def _attention(
        self, layer: int, w: AttentionWeights, x: Tensor, rows: Rows, window: Tensor, choices: Choices
    ) -> Tensor:
        ops, geometry = self.ops, self.ops.geometry
        u = ops.rms_norm(ops.linear(x, w.wq_a), w.q_norm)
        selection = None
        if (source := geometry.kv_source(layer)) is not None:
            global_rows = self.kv.sources[source]
            if w.indexer is not None:
                indexer.select(ops, layer, w.indexer, x, u, rows, w.frequencies, global_rows.keys, choices)
            selection = Selection(global_rows.latents, choices.selection)
        q = ops.rotate(ops.linear(u, w.wq_b).unflatten(1, (-1, geometry.head_dim)), rows, w.frequencies, Rounding.NONE)
        o = ops.attend(q, w.sinks, window, selection, rows, w.frequencies)
        t = ops.grouped_linear(o.reshape(len(o), w.wo_a.layout.rows // geometry.output_rank, -1), w.wo_a)
        return self.group.all_reduce(ops.linear(t, w.wo_b))

    def _tiles(self, tokens: int, size: int) -> Iterator[slice]:
        """Each tile's scratch is given back before the next."""
        for tile in tiles(tokens, size):
            with self.ops.workspace.scope():
                yield tile
