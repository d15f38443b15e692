"""The residual stream of one pass, and the way into and out of each sublayer."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from v41.model.step import last
from v41.model.weights import LayerWeights
from v41.ops.interface import Ops
from v41.ops.operands import COEFFICIENTS, Mixer, ResidualStream, SublayerInput


class Residual:
    """The residual stream between sublayers. Each sublayer is entered, reads `x`, and adds its output.

    One launch can add an output and mix the next sublayer's input. `enter` then finds its work already done.
    """

    def __init__(self, ops: Ops, stream: ResidualStream, layers: Sequence[LayerWeights]) -> None:
        self.stream = stream
        self._ops = ops
        x = ops.workspace.take(stream.copies[:, 0].shape, ops.activation_dtype)
        self._input = SublayerInput(x, ops.workspace.take((len(stream), COEFFICIENTS), ops.accum_dtype))
        self._successors = _successors(layers)
        self._next_mixer: Mixer | None = None
        self._already_mixed = False

    def __len__(self) -> int:
        return len(self.stream)

    @property
    def x(self) -> Tensor:
        """The input of the sublayer that was entered last, [T, D]."""
        return self._input.x

    def enter(self, mixer: Mixer) -> None:
        if not self._already_mixed:
            self._ops.mix_stream(self.stream, mixer, self._input)
        self._next_mixer = self._successors.get(id(mixer))

    def add(self, y: Tensor, tile: slice, fuse: bool = True) -> None:
        """Adds the sublayer's output for the tokens of `tile`. All its tiles must agree on `fuse`."""
        self._already_mixed = False
        if fuse and self._next_mixer is not None:
            self._ops.advance_stream(self.stream[tile], y, self._next_mixer, self._input[tile])
            self._already_mixed = True
        else:
            self._ops.update_stream(self.stream[tile], y, self._input.coefficients[tile])

    def keep_last(self, tokens: int) -> None:
        """Drops all but the last `tokens`, as the earlier ones can no longer affect the pass's result."""
        kept = last(tokens, len(self))
        self.stream, self._input = self.stream[kept], self._input[kept]


def _successors(layers: Sequence[LayerWeights]) -> dict[int, Mixer]:
    """By a mixer's id, the next sublayer's mixer. There is none where Engram or the head reads the stream first."""
    within = {id(w.attention_mixer): w.moe_mixer for w in layers}
    return within | {id(w.moe_mixer): above.attention_mixer for w, above in pairwise(layers) if above.engram is None}
