"""The residual stream of one pass, and the way into and out of each sublayer."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from v41.comm.group import Wait
from v41.model.shards import Sharded, Shards, Tile
from v41.model.step import last
from v41.model.weights import LayerWeights
from v41.ops.interface import Ops
from v41.ops.operands import COEFFICIENTS, Mixer, ResidualStream, SublayerInput
from v41.ops.playback import ChangingOperand
from v41.ops.toolchain.recording import host_call


class Residual(ChangingOperand):
    """The residual stream between sublayers. Each sublayer is entered, reads `x`, and adds its output.

    `stream` and `x` have only this rank's own rows of `shards`. One launch can add an output and mix the next
    sublayer's input. `enter` then finds its work already done.
    """

    shards: Shards
    stream: ResidualStream
    _input: SublayerInput

    def __init__(self, ops: Ops, shards: Shards, stream: ResidualStream, layers: Sequence[LayerWeights]) -> None:
        self._ops = ops
        self._successors = _successors(layers)
        self._next_mixer: Mixer | None = None
        self._hold(shards, stream)
        gathered_rows = shards.padding + shards.tokens if isinstance(shards, Sharded) else 0
        self._gathered_x = ops.workspace.take((gathered_rows, ops.geometry.hidden_size), ops.activation_dtype)
        self._gathers: list[Wait] = []

    def __len__(self) -> int:
        """The tokens that are left, on all ranks together."""
        return self.shards.tokens

    @property
    def x(self) -> Tensor:
        """The input of the sublayer that was entered last, [rows, D]."""
        return self._input.x

    def as_operands(self) -> tuple[object, ...]:
        return self.stream, self._input, self._next_mixer

    def share_x(self, tile: Tile) -> None:
        """Starts to give all ranks the next sublayer's input for a tile, whose `add` has mixed it."""
        if isinstance(self.shards, Sharded):
            self._gathers.append(self.shards.start_gather(tile, self.x, self._gathered_x))

    def shared_x(self) -> Tensor:
        """`x` of every token, once each tile has been shared."""
        if not isinstance(self.shards, Sharded):
            return self.x
        while self._gathers:
            self._gathers.pop(0)()
        return self._gathered_x[self.shards.padding :][: len(self)]

    def enter(self, mixer: Mixer) -> None:
        if not self._already_mixed:
            self._ops.mix_stream(self.stream, mixer, self._input)
        self._next_mixer = self._successors.get(id(mixer))

    def add(self, y: Tensor, tile: slice, fuse: bool = True) -> None:
        """Adds the sublayer's output for the rows of `tile`. All its tiles must agree on `fuse`."""
        if (mixer := self._next_mixer if fuse else None) is not None:
            self._ops.advance_stream(self.stream[tile], y, mixer, self._input[tile])
        else:
            self._ops.update_stream(self.stream[tile], y, self._input.coefficients[tile])
        host_call(self._note_mixed, mixer is not None)

    def keep_last(self, tokens: int) -> None:
        """Drops all but the last `tokens`, as the earlier ones can no longer affect the pass's result."""
        self.shards = self.shards.last(tokens)
        kept = last(self.shards.rows, len(self.stream))
        self.stream, self._input = self.stream[kept], self._input[kept]

    def last(self, tokens: int) -> ResidualStream:
        """The stream of the last `tokens`, whichever ranks have them. All ranks must ask for it."""
        shards = self.shards.last(tokens)
        copies, pending = (shards.gather(shards.own(part)) for part in (self.stream.copies, self.stream.pending))
        return ResidualStream(copies, pending)

    def unshard_below(self, tokens: int) -> None:
        """Gives every rank the whole stream, if fewer than `tokens` are left. Call it outside any scope."""
        if isinstance(self.shards, Sharded) and len(self) < tokens:
            self._hold(self.shards.replicated(), self.last(len(self)))

    def _note_mixed(self, mixed: bool) -> None:
        self._already_mixed = mixed

    def _hold(self, shards: Shards, stream: ResidualStream) -> None:
        self.shards, self.stream = shards, stream
        x = self._ops.workspace.take(stream.copies[:, 0].shape, self._ops.activation_dtype)
        self._input = SublayerInput(x, self._ops.workspace.take((len(stream), COEFFICIENTS), self._ops.accum_dtype))
        self._already_mixed = False


def _successors(layers: Sequence[LayerWeights]) -> dict[int, Mixer]:
    """By a mixer's id, the next sublayer's mixer. There is none where Engram or the head reads the stream first."""
    within = {id(w.attention_mixer): w.moe_mixer for w in layers}
    return within | {id(w.moe_mixer): above.attention_mixer for w, above in pairwise(layers) if above.engram is None}
