"""Cases for the residual stream."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from v41.checkpoint.geometry import STREAMS, Geometry
from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import FP16_BYTES, FP32_BYTES, Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import EXACT, FP16, FP32, Rule
from v41.checks.selftest.ops.table.sizes import TIMED, release_cost
from v41.ops.operands import COEFFICIENTS, Mixer, ResidualStream, SublayerInput

# The Engram gate takes a signed square root, which magnifies any error in a match this near to zero.
_WEAK_MATCH = 0.01


@dataclass(frozen=True, kw_only=True)
class _StreamCase(Case):
    tokens: int
    width: int = RELEASE.hidden_size
    extreme: bool = False  # tokens past FP16's range, tiny ones, and zeros

    @property
    def geometry(self) -> Geometry:
        return replace(RELEASE, hidden_size=self.width)

    @property
    def token_count(self) -> int:
        return self.tokens

    @property
    def _values(self) -> int:
        """The number of values in one copy of the stream."""
        return self.tokens * self.width

    def _vectors(self, draw: Draw) -> Tensor:
        return draw.normal(self.tokens, self.width) * draw.magnitudes(self.tokens, self.extreme)[:, None]

    def _stream(self, draw: Draw) -> ResidualStream:
        copies = draw.normal(self.tokens, STREAMS, self.width)
        copies *= draw.magnitudes(self.tokens, self.extreme)[:, None, None]
        return ResidualStream(copies, draw.uniform(self.tokens, STREAMS))


class ExpandStream(_StreamCase):
    op = "expand_stream"
    per_token = ("embedding", "stream")

    @property
    def rules(self) -> dict[str, Rule]:
        return {"stream.copies": EXACT, "stream.pending": EXACT}

    @property
    def work(self) -> Work:
        return Work((1 + STREAMS) * self._values * FP32_BYTES, 0)

    def operands(self, draw: Draw) -> Operands:
        return {"embedding": self._vectors(draw), "stream": self._stream(draw)}


class MixStream(_StreamCase):
    op = "mix_stream"
    per_token: ClassVar[tuple[str, ...]] = ("stream", "sublayer")

    @property
    def rules(self) -> dict[str, Rule]:
        return {"sublayer.x": FP16, "sublayer.coefficients": FP32}

    @property
    def work(self) -> Work:
        read = STREAMS * (self._values + COEFFICIENTS * self.width) * FP32_BYTES
        return Work(read + self._values * FP16_BYTES, 2 * (COEFFICIENTS + 2) * STREAMS * self._values)

    def operands(self, draw: Draw) -> Operands:
        flat = STREAMS * self.width
        # At ±100 a softmax that forgets to subtract its maximum overflows. Whole rows of M move, so it stays smooth.
        shifts = (draw.arange(COEFFICIENTS) // STREAMS % 2 * 200 - 100) * (draw.arange(COEFFICIENTS) >= 2 * STREAMS)
        mixer = Mixer(
            fn=draw.normal(COEFFICIENTS, flat, std=1 / math.sqrt(flat)),
            base=draw.normal(COEFFICIENTS) + shifts * self.extreme,
            scale=draw.uniform(3) + 0.5,
            norm=draw.norm(self.width),
        )
        x = draw.unwritten(self.tokens, self.width, dtype=torch.float16)
        sublayer = SublayerInput(x, draw.unwritten(self.tokens, COEFFICIENTS))
        return {"stream": self._stream(draw), "mixer": mixer, "sublayer": sublayer}


class UpdateStream(_StreamCase):
    op = "update_stream"
    per_token = ("stream", "y", "coefficients")

    @property
    def rules(self) -> dict[str, Rule]:
        return {"stream.copies": FP32, "stream.pending": EXACT}

    @property
    def work(self) -> Work:
        return Work((2 * STREAMS + 1) * self._values * FP32_BYTES, 2 * (STREAMS + 1) * STREAMS * self._values)

    def operands(self, draw: Draw) -> Operands:
        coefficients = draw.uniform(self.tokens, COEFFICIENTS) / STREAMS  # so that timed repeats do not overflow
        return {"stream": self._stream(draw), "y": self._vectors(draw), "coefficients": coefficients}


class AdvanceStream(MixStream):
    op = "advance_stream"
    per_token = (*MixStream.per_token, "y")

    @property
    def rules(self) -> dict[str, Rule]:
        return super().rules | {"stream.copies": FP32, "stream.pending": EXACT}

    @property
    def work(self) -> Work:
        mixing, values = super().work, (STREAMS + 1) * self._values
        return Work(mixing.moved_bytes + values * FP32_BYTES, mixing.flops + 2 * STREAMS * values)

    def operands(self, draw: Draw) -> Operands:
        operands = super().operands(draw)
        operands["sublayer"].coefficients.copy_(draw.uniform(self.tokens, COEFFICIENTS))
        return operands | {"y": self._vectors(draw)}


class CollapseStream(_StreamCase):
    op = "collapse_stream"
    per_token = ("stream",)

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP16}

    @property
    def work(self) -> Work:
        return Work(self._values * (STREAMS * FP32_BYTES + FP16_BYTES), 2 * (STREAMS + 2) * self._values)

    def operands(self, draw: Draw) -> Operands:
        return {"stream": self._stream(draw), "norm": draw.norm(self.width)}


class EngramUpdate(_StreamCase):
    op = "engram_update"
    per_token = ("stream", "keys_and_value")

    @property
    def rules(self) -> dict[str, Rule]:
        return {"stream.copies": FP32}

    @property
    def work(self) -> Work:
        return Work((3 * STREAMS + 1) * self._values * FP32_BYTES, 9 * STREAMS * self._values)

    def operands(self, draw: Draw) -> Operands:
        copies, gate = draw.normal(self.tokens, STREAMS, self.width), draw.normal(STREAMS, self.width)
        keys_and_value = draw.normal(self.tokens, STREAMS + 1, self.width)
        keys, direction = keys_and_value[:, :STREAMS], copies * gate / math.sqrt(self.width)
        keys += direction * ((keys * direction).sum(2, keepdim=True).abs() < _WEAK_MATCH)

        magnitudes = draw.magnitudes(self.tokens, self.extreme)[:, None, None]
        copies *= magnitudes
        keys_and_value *= magnitudes.where(magnitudes > 0, 1)  # an empty stream matches by +0, and gains a value
        stream = ResidualStream(copies, draw.uniform(self.tokens, STREAMS))
        return {"stream": stream, "keys_and_value": keys_and_value, "gate": gate}


CASES: list[Case] = [
    case
    for kind in (ExpandStream, MixStream, UpdateStream, AdvanceStream, CollapseStream, EngramUpdate)
    for case in (
        *(kind(tokens=tokens, width=256, extreme=True, cost=Cost.QUICK) for tokens in (4, 19)),
        *(kind(tokens=tokens, width=1056) for tokens in (1, 7, 64, 131)),
        kind(tokens=17, width=1056, in_round=True),
        *(kind(tokens=tokens, extreme=True) for tokens in (5, 33)),
        *(kind(tokens=tokens, cost=release_cost(tokens), timed=True) for tokens in TIMED),
    )
]
CASES.append(AdvanceStream(tokens=2, width=5504))  # a row that takes the last block more than one batch of loads
