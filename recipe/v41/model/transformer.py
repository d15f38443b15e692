"""DeepSeek-V4.1's forward pass on one rank. The letters are those of docs/model.md."""

from collections.abc import Callable, Iterator

from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.comm.group import Group
from v41.memory.experts.store import ExpertSource
from v41.memory.kv.store import KvStore
from v41.model.attention import Attention
from v41.model.indexer import TopK
from v41.model.moe import MixtureOfExperts
from v41.model.step import Step, last, tiles
from v41.model.weights import EngramWeights, ModelWeights
from v41.ops.interface import Ops
from v41.ops.matrix import Matrix
from v41.ops.operands import COEFFICIENTS, Mixer, ResidualStream, SublayerInput
from v41.settings.machine import MIB
from v41.settings.switches import Switches

TILE_TOKENS = 2048
"""The embedding, Engram and attention take a chunk in tiles of this many tokens, which bounds their scratch."""

Tap = Callable[[int, ResidualStream], None]
"""Is shown each layer's input."""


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
        self._index_tile_bytes = switches.index_tile_mb * MIB

    def forward(self, step: Step, tap: Tap | None = None) -> Tensor:
        """The head's input for the last `step.outputs` tokens."""
        stream = self.run_layers(step, tap)
        if step.outputs == 0:
            return stream.copies[:0, 0]
        return self.ops.collapse_stream(stream[last(step.outputs, len(stream))], self.weights.norm)

    def run_layers(self, step: Step, tap: Tap | None = None) -> ResidualStream:
        """The stream after the last layer, of the tokens that get so far."""
        ops, rows = self.ops, step.rows
        stream = self._embed(step.tokens)
        take = ops.workspace.take
        sublayer = SublayerInput(
            take(stream.copies[:, 0].shape, ops.activation_dtype), take((len(stream), COEFFICIENTS), ops.accum_dtype)
        )
        top_k = TopK.empty(ops, len(stream))
        attention = Attention(step, self.kv.global_rows, ops, self.group, self._index_tile_bytes)
        entered = False

        for layer, (w, tail) in enumerate(zip(self.weights.layers, step.tails, strict=True)):
            if w.engram is not None:
                if step.fetch_engram is not None:
                    step.fetch_engram(layer, step.engram_rows[layer])
                self._engram(w.engram, stream, step.engram_rows[layer])
            if tap is not None:
                tap(layer, stream)
            if not entered:
                ops.mix_stream(stream, w.attention_mixer, sublayer)

            with ops.workspace.scope(), self.kv.windows.open(layer, step.span, tail.window, ops.workspace) as window:
                u = attention.write_kv(layer, w.attention, sublayer.x, rows, window, tail)
                # Only the tail goes on from here.
                kept = last(tail.full, len(stream))
                stream, sublayer, rows, top_k = stream[kept], sublayer[kept], rows[kept], top_k[kept]
                if tail.full == 0:
                    break
                for tile in self._tiles(len(stream), TILE_TOKENS):
                    y = attention.output(layer, w.attention, sublayer.x[tile], u[tile], rows[tile], window, top_k[tile])
                    ops.advance_stream(stream[tile], y, w.moe_mixer, sublayer[tile])

            with ops.workspace.scope():
                own = self._moe.own_output(layer, w.moe, sublayer.x, decoding=step.span is None)
                entered = self._leave_experts(stream, own, sublayer, self._mixer_straight_after(layer))

        attention.finish()
        return stream

    def logits(self, hidden: Tensor) -> Tensor:
        ops, vocab_size = self.ops, self.ops.geometry.vocab_size
        own = ops.linear(hidden, self.weights.head)
        widest = -(-vocab_size // self.group.world_size)
        if own.shape[1] < widest:  # the last rank of an uneven split
            padded = ops.workspace.take((len(own), widest), own.dtype)
            padded[:, : own.shape[1]] = own
            own = padded
        return self.group.gather_columns(own, ops.workspace)[:, :vocab_size]

    def _mixer_straight_after(self, layer: int) -> Mixer | None:
        """The next layer's, unless Engram or the head comes first."""
        return next((w.attention_mixer for w in self.weights.layers[layer + 1 :][:1] if w.engram is None), None)

    def _leave_experts(
        self, stream: ResidualStream, own: Tensor, sublayer: SublayerInput, following: Mixer | None
    ) -> bool:
        """Says whether it has also entered `following`. Tiles do not, since their size must change no bit."""
        if following is not None and len(tiles(len(stream), self._update_tokens)) == 1:
            self.ops.advance_stream(stream, self._moe.whole_output(own), following, sublayer)
            return True
        for tile in self._tiles(len(stream), self._update_tokens):
            self.ops.update_stream(stream[tile], self._moe.whole_output(own[tile]), sublayer.coefficients[tile])
        return False

    def _embed(self, tokens: Tensor) -> ResidualStream:
        ops, weights = self.ops, self.weights
        shape = (len(tokens), STREAMS, ops.geometry.hidden_size)
        stream = ResidualStream(
            ops.workspace.take(shape, ops.accum_dtype), ops.workspace.take(shape[:2], ops.accum_dtype)
        )
        for tile in self._tiles(len(tokens), TILE_TOKENS):
            embedding = self.group.all_reduce(ops.embed(weights.embed, tokens[tile], weights.vocabulary.start))
            ops.expand_stream(embedding, stream[tile])
        return stream

    def _engram(self, w: EngramWeights, stream: ResidualStream, table_rows: Matrix) -> None:
        ops = self.ops
        with ops.workspace.scope():
            v = ops.dequantize(table_rows)[last(len(stream), table_rows.layout.rows)]
            for tile in self._tiles(len(stream), TILE_TOKENS):
                keys_and_value = self.group.all_reduce(ops.linear(v[tile], w.wkv))
                ops.engram_update(stream[tile], keys_and_value.unflatten(1, (STREAMS + 1, -1)), w.gate)

    def _tiles(self, tokens: int, size: int) -> Iterator[slice]:
        """Each tile's scratch is given back before the next."""
        for tile in tiles(tokens, size):
            with self.ops.workspace.scope():
                yield tile
