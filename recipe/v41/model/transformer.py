"""DeepSeek-V4.1's forward pass on one rank. The letters are those of docs/model.md."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property

from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.comm.group import Group
from v41.memory.experts.store import ExpertSource
from v41.memory.kv.store import KvStore
from v41.model.attention import Attention
from v41.model.engram import Engram
from v41.model.moe import MixtureOfExperts
from v41.model.residual import Residual
from v41.model.shards import is_sharded, shards_for
from v41.model.step import TILE_TOKENS, Step, run_to_end
from v41.model.weights import ModelWeights
from v41.ops.interface import Ops
from v41.ops.operands import ResidualStream
from v41.ops.playback import Descriptions, Playback, Recordings, run_directly
from v41.ops.workspace import StackWorkspace
from v41.settings.machine import MIB
from v41.settings.switches import Switches

Tap = Callable[[int, Residual], None]
"""A callback that takes each layer's number and its input."""


class Transformer:
    def __init__(
        self, weights: ModelWeights, kv: KvStore, experts: ExpertSource, ops: Ops, group: Group, switches: Switches
    ) -> None:
        self.weights = weights
        self.kv = kv
        self.ops = ops
        self.group = group
        self._moe = MixtureOfExperts(experts, ops, group, switches.down_rows, switches.hc_window)
        self._index_tile_bytes = switches.index_tile_mb * MIB
        self._shard_tokens = switches.shard_tokens
        self._plays_back = switches.cuda_graphs

    def playback_for(self, tokens: int, memory: Tensor) -> AbstractContextManager[Playback]:
        """A context for a chunk whose workspace is `memory`. A long chunk's kernels outlast its Python anyway."""
        is_short = tokens <= TILE_TOKENS and not is_sharded(self.group, tokens, self._shard_tokens)
        if self._plays_back and is_short and isinstance(self.ops.workspace, StackWorkspace):
            return closing(Recordings(self._weight_descriptions, self.ops.workspace, memory))
        return nullcontext(run_directly)

    def forward(self, step: Step, tap: Tap | None = None) -> Tensor:
        """The head's input for the last `step.outputs` tokens."""
        return self.head_input(run_to_end(self.run_layers(step, tap)), step.outputs)

    def run_layers(self, step: Step, tap: Tap | None = None) -> Generator[int, None, Residual]:
        """Gives the stream after the last layer. It yields each layer's number first, so a prefill can pause there."""
        residual = self._embed(step)
        engram = Engram(step, self.ops)
        attention = Attention(step, self.kv, self.ops, self.group, self._index_tile_bytes)

        for layer, w in enumerate(self.weights.layers):
            yield layer
            residual.unshard_below(self._shard_tokens)
            if w.engram is not None:
                engram.forward(layer, w.engram, residual)
            if tap is not None:
                tap(layer, residual)

            residual.enter(w.attention_mixer)
            attention.forward(layer, w.attention, residual)
            if len(residual) == 0:  # the decoder skip has left no token of this chunk
                break

            residual.enter(w.moe_mixer)
            self._moe.forward(layer, w.moe, residual, step)

        attention.finish()
        return residual

    def head_input(self, residual: Residual, outputs: int) -> Tensor:
        residual.keep_last(outputs)
        if outputs == 0:
            return residual.stream.copies[:, 0]
        return residual.shards.gather(self.ops.collapse_stream(residual.stream, self.weights.norm))

    def logits(self, hidden: Tensor) -> Tensor:
        ops, vocab_size = self.ops, self.ops.geometry.vocab_size
        own = ops.linear(hidden, self.weights.head)
        widest = -(-vocab_size // self.group.world_size)
        if own.shape[1] < widest:  # the last rank of an uneven split
            padded = ops.workspace.take((len(own), widest), own.dtype)
            padded[:, : own.shape[1]] = own
            own = padded
        return self.group.gather_columns(own, ops.workspace)[:, :vocab_size]

    @cached_property
    def _weight_descriptions(self) -> Descriptions:
        return Descriptions.of_weights(self.weights.layers)

    def _embed(self, step: Step) -> Residual:
        ops, weights, tokens, width = self.ops, self.weights, step.tokens, self.ops.geometry.hidden_size
        shards = shards_for(ops, self.group, len(tokens), 0 if step.decoding else self._shard_tokens)
        shape = (shards.rows, STREAMS, width)
        stream = ResidualStream(
            ops.workspace.take(shape, ops.accum_dtype), ops.workspace.take(shape[:2], ops.accum_dtype)
        )
        embeddings = shards.sums(width, lambda run, _: ops.embed(weights.embed, tokens[run], weights.vocabulary.start))
        for tile, embedding in embeddings:
            for rows, image_embeddings in step.image_rows(len(tokens), tile.own_tokens):
                embedding[rows].copy_(image_embeddings)
            ops.expand_stream(embedding, stream[tile.own])
        return Residual(ops, shards, stream, weights.layers)
