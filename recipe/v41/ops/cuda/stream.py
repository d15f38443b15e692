"""The residual stream: stream.cu."""

from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.ops.cuda.base import KernelOps, contiguous, vectors
from v41.ops.operands import COEFFICIENTS, Mixer, ResidualStream, SublayerInput
from v41.ops.rounds import row_wise
from v41.ops.toolchain.arguments import Argument

DECODE_TILE_TOKENS = 3
"""Tokens in a decode tile, each of which reads all of `fn`. With three, a round has a block for each V100 SM."""

MOST_TILE_STEPS = 16
MULTIPROCESSOR_BLOCKS = 2
"""The blocks of `mix_stream` that fit on one multiprocessor, as its registers allow."""


class StreamOps(KernelOps):
    def expand_stream(self, embedding: Tensor, stream: ResidualStream) -> None:
        tokens, _, width = stream.copies.shape
        self.launcher.launch(
            "expand_stream", (tokens,), embedding=contiguous(embedding, tokens, width), **_operands(stream)
        )

    def mix_stream(self, stream: ResidualStream, mixer: Mixer, sublayer: SublayerInput) -> None:
        self._mix(stream, None, mixer, sublayer)

    def advance_stream(self, stream: ResidualStream, y: Tensor, mixer: Mixer, sublayer: SublayerInput) -> None:
        self._mix(stream, contiguous(y, *sublayer.x.shape), mixer, sublayer)

    def update_stream(self, stream: ResidualStream, y: Tensor, coefficients: Tensor) -> None:
        tokens, _, width = stream.copies.shape
        self.launcher.launch(
            "update_stream",
            (tokens, self._blocks(width, "update_stream")),
            **_operands(stream),
            y=contiguous(y, tokens, width),
            coefficients=vectors(coefficients, tokens, COEFFICIENTS),
        )

    def collapse_stream(self, stream: ResidualStream, norm: Tensor) -> Tensor:
        tokens, _, width = stream.copies.shape
        out = self._halves(tokens, width)
        self.launcher.launch(
            "collapse_stream",
            (tokens,),
            **_operands(stream),
            norm=vectors(norm, width),
            eps=self.geometry.norm_eps,
            out=out,
        )
        return out

    def engram_update(self, stream: ResidualStream, keys_and_value: Tensor, gate: Tensor) -> None:
        tokens, _, width = stream.copies.shape
        self.launcher.launch(
            "engram_update",
            (tokens, STREAMS),
            copies=contiguous(stream.copies, tokens, STREAMS, width),
            keys_and_value=contiguous(keys_and_value, tokens, STREAMS + 1, width),
            gate=contiguous(gate, STREAMS, width),
            width=width,
            eps=self.geometry.norm_eps,
        )

    def _mix(self, stream: ResidualStream, y: Tensor | None, mixer: Mixer, sublayer: SublayerInput) -> None:
        tokens, _, width = stream.copies.shape
        segments = self._blocks(width, "mix_stream", "SEGMENT")
        steps = self._blocks(tokens, "mix_stream", "STEP_TOKENS")
        in_one_launch = row_wise(tokens)
        tile_tokens = DECODE_TILE_TOKENS if in_one_launch else self._prefill_tile_tokens(steps, segments)
        tiles = -(-tokens // tile_tokens)
        with self.workspace.scope():
            finishing: dict[str, Argument] = {
                "segment_sums": self._floats(tokens, segments, self.launcher.constant("mix_stream", "SEGMENT_SUMS")),
                "weighted": self._floats(tokens, width),
                "base": contiguous(mixer.base, COEFFICIENTS),
                "scale": contiguous(mixer.scale, 3),
                "tokens": tokens,
                "eps": self.geometry.norm_eps,
                "iterations": self.geometry.sinkhorn_iterations,
                "eta": self.geometry.mixing_eps,
                "x": vectors(sublayer.x, tokens, width),
                "coefficients": contiguous(sublayer.coefficients, tokens, COEFFICIENTS),
            }
            self.launcher.launch(
                "mix_stream",
                (segments, tiles),
                **_operands(stream),
                y=y,
                fn=vectors(mixer.fn, COEFFICIENTS, STREAMS * width),
                norm=contiguous(mixer.norm, width),
                tile_tokens=tile_tokens,
                arrivals=self._counters(tiles) if in_one_launch else None,
                **finishing,
            )
            if not in_one_launch:
                self.launcher.launch("finish_mix", (steps,), segments=segments, width=width, **finishing)

    def _prefill_tile_tokens(self, steps: int, segments: int) -> int:
        """Sizes tiles to fill whole waves of blocks, as a few blocks more cost a wave. No bit depends on it."""
        at_once = max(1, MULTIPROCESSOR_BLOCKS * self.launcher.multiprocessors // segments)
        waves = -(-steps // (at_once * MOST_TILE_STEPS))
        return -(-steps // (at_once * waves)) * self.launcher.constant("mix_stream", "STEP_TOKENS")


def _operands(stream: ResidualStream) -> dict[str, Tensor | int]:
    tokens, _, width = stream.copies.shape
    return {
        "copies": vectors(stream.copies, tokens, STREAMS, width),
        "pending": contiguous(stream.pending, tokens, STREAMS),
        "width": width,
    }
