"""Cases for the drafter's own ops."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.checkpoint.synth import RELEASE
from v41.checkpoint.synth.drafter import RELEASE_DRAFTER
from v41.checks.selftest.ops.case import FP32_BYTES, Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import EXACT, FP32, Rule
from v41.checks.selftest.ops.table.sizes import CONTEXT, DECODE, RANKS
from v41.ops.drafting import NO_DRAFT, PROPOSAL_HEADER, Markov
from v41.ops.interface import Ops
from v41.ops.matrix import Layout
from v41.ops.operands import Draws, ResidualStream

_RANK = RELEASE_DRAFTER.markov_rank
_SHARE = RELEASE.vocab_size // RANKS


class Scores(Enum):
    NORMAL = auto()
    TIED = auto()
    ONE_NAN = auto()


@dataclass(frozen=True, kw_only=True)
class _StreamCase(Case):
    tokens: int
    width: int = RELEASE.hidden_size
    extreme: bool = False

    @property
    def token_count(self) -> int:
        return self.tokens

    def _stream(self, draw: Draw) -> ResidualStream:
        copies = (
            draw.normal(self.tokens, STREAMS, self.width) * draw.magnitudes(self.tokens, self.extreme)[:, None, None]
        )
        return ResidualStream(copies, draw.uniform(self.tokens, STREAMS))


class TapStream(_StreamCase):
    """Taps the stream into the middle one of three taps."""

    op = "tap_stream"
    per_token = ("stream", "out")

    @property
    def rules(self) -> dict[str, Rule]:
        return {"out": FP32}

    @property
    def work(self) -> Work:
        return Work(self.tokens * (STREAMS + 1) * self.width * FP32_BYTES, self.tokens * STREAMS * self.width)

    def operands(self, draw: Draw) -> Operands:
        return {"stream": self._stream(draw), "out": draw.unwritten(self.tokens, 3, self.width)[:, 1]}


@dataclass(frozen=True, kw_only=True)
class JudgeDrafts(_StreamCase):
    """Judges drafts of which the last is NO_DRAFT, and the one before it has a NaN in its embedding."""

    op = "judge_drafts"
    per_token = ("stream", "embeddings", "drafts")

    rank: int = _RANK

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result.0": FP32, "result.1": FP32}

    @property
    def work(self) -> Work:
        return Work(self.tokens * (STREAMS + 2) * self.width * FP32_BYTES, 2 * self.tokens * (STREAMS + 1) * self.width)

    def operands(self, draw: Draw) -> Operands:
        drafts, embeddings = (
            draw.integers(0, RELEASE.vocab_size, self.tokens).int(),
            draw.normal(self.tokens, self.rank),
        )
        drafts[-1], embeddings[-2, -1] = NO_DRAFT, math.nan
        projection = draw.normal(self.width + self.rank)
        return {"stream": self._stream(draw), "embeddings": embeddings, "drafts": drafts, "projection": projection}


@dataclass(frozen=True, kw_only=True)
class _ChainCase(Case):
    per_token = ()

    rank: int = _RANK
    scores: Scores = Scores.NORMAL
    sequences: int = 1  # their rows lie apart, as in a block of drafts

    @property
    def token_count(self) -> int:
        return 1

    def _scores(self, draw: Draw, count: int) -> Tensor:
        scores = draw.normal(self.sequences, 2, count, std=2.0)[:, 0]
        if self.scores is Scores.TIED:
            scores.clamp_(max=0)
            scores[:, 0], scores[:, -2:] = -1, 0
        if self.scores is Scores.ONE_NAN:
            scores[-1, -1] = math.nan
        return scores


@dataclass(frozen=True, kw_only=True)
class ProposeDraft(_ChainCase):
    """Proposes a draft from the second rank's share of the vocabulary."""

    op = "propose_draft"

    count: int
    temperature: float = 0.0

    @property
    def rules(self) -> dict[str, Rule]:
        return {"logits": FP32, "result.0": FP32, "result.1": EXACT}

    @property
    def work(self) -> Work:
        head = Layout(Type.BF16, self.count, self.rank)
        return Work(head.nbytes + 2 * self.count * FP32_BYTES, 2 * self.count * self.rank)

    def operands(self, draw: Draw) -> Operands:
        layout = Layout(Type.BF16, self.count, self.rank)
        sequences = self.sequences
        seeds, temperatures = (
            draw.integers(-(2**63), 2**63 - 1, sequences),
            self.temperature * (1 + draw.arange(sequences)),
        )
        return {
            "logits": self._scores(draw, self.count),
            "embeddings": draw.normal(sequences, 2, self.rank, std=0.0 if self.scores is Scores.TIED else 1.0)[:, 1],
            "markov": Markov(draw.matrix(layout), draw.matrix(layout), first_token=self.count),
            "positions": draw.integers(0, CONTEXT, sequences, 2).int()[:, 1],
            "slots": draw.arange(sequences).flip(0).int(),
            "draws": Draws(seeds, temperatures.float()),
        }

    def run(self, ops: Ops, operands: Operands) -> Any:
        """Splits the proposal, as its score is a rounded sum but its token and embedding must be exact."""
        return super().run(ops, operands).tensor_split([1], dim=1)


@dataclass(frozen=True, kw_only=True)
class ChooseDraft(_ChainCase):
    op = "choose_draft"

    ranks: int = RANKS

    @property
    def rules(self) -> dict[str, Rule]:
        return {"tokens": EXACT, "embeddings": EXACT}

    @property
    def work(self) -> Work:
        return Work(2 * self.rank * FP32_BYTES, 0)

    def operands(self, draw: Draw) -> Operands:
        proposals = draw.normal(self.sequences, self.ranks, PROPOSAL_HEADER + self.rank)
        proposals[:, :, 0] = self._scores(draw, self.ranks)
        proposals[:, :, 1] = draw.arange(self.ranks) * _SHARE + draw.integers(0, _SHARE, self.ranks)
        return {
            "proposals": proposals,
            "tokens": draw.unwritten(self.sequences, 2, dtype=torch.int32)[:, 1],
            "embeddings": draw.normal(self.sequences, 2, self.rank)[:, 1],
        }


CASES: list[Case] = [
    TapStream(tokens=5, width=296, extreme=True, cost=Cost.QUICK),
    *(TapStream(tokens=tokens, timed=True) for tokens in DECODE),
    TapStream(tokens=RELEASE.window, cost=Cost.GPU),
    ProposeDraft(count=173, temperature=0.7, cost=Cost.QUICK),
    *(ProposeDraft(count=300, scores=scores) for scores in Scores),
    ProposeDraft(count=300, scores=Scores.ONE_NAN, temperature=1.0),
    *(ProposeDraft(count=count, rank=rank, temperature=50.0) for count, rank in ((1, 32), (129, 352))),
    *(ProposeDraft(count=_SHARE, temperature=temperature, cost=Cost.GPU, timed=True) for temperature in (0.0, 1.0)),
    *(ProposeDraft(count=RELEASE.vocab_size, scores=scores, cost=Cost.GPU) for scores in Scores),
    ChooseDraft(rank=168, ranks=3, cost=Cost.QUICK),
    *(ChooseDraft(scores=scores, timed=scores is Scores.NORMAL) for scores in Scores),
    ChooseDraft(ranks=1),
    ChooseDraft(scores=Scores.ONE_NAN, sequences=3),
    ProposeDraft(count=300, scores=Scores.ONE_NAN, temperature=2.0, sequences=3),
    JudgeDrafts(tokens=5, width=552, rank=40, cost=Cost.QUICK),
    JudgeDrafts(tokens=5, timed=True),
    JudgeDrafts(tokens=6, extreme=True),
]
