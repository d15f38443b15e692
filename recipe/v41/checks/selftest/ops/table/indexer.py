"""Cases for index scores and the two top-k choices."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import FP16_BYTES, FP32_BYTES, Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import EXACT, FP32, Rule
from v41.checks.selftest.ops.table.sizes import BATCH, CONTEXT, DECODE, LAST_DECODE, MIXED_DECODE, MIXED_PREFILL
from v41.checks.selftest.ops.tokens import Tokens, at, ending
from v41.ops.operands import Rounding, Rows, packed_bytes
from v41.ops.reference.rounding import apply_rounding
from v41.settings.machine import MIB
from v41.settings.switches import Switches

SCORE_TILE_VALUES = Switches().index_tile_mb * MIB // FP32_BYTES
_BLOCK = RELEASE.candidate_block_size
_WIDTH = RELEASE.index_head_dim
_ROW_GAP = 3  # odd, so that rows lose their alignment
_LARGE, _TINY = 256.0, 2.0**-24


class Scores(Enum):
    NORMAL = auto()
    NEGATIVE = auto()
    TIED = auto()  # a few levels, so that the cut falls inside a tie
    EQUAL = auto()
    ZEROS = auto()  # the cut falls among +0.0 and -0.0, which are equal
    ADJACENT = auto()  # they differ only in their last bits
    SPREAD = auto()  # over most of FP32's range
    RISING = auto()  # the best lie together at the end
    FALLING = auto()

    def drawn(self, draw: Draw, tokens: int, columns: int) -> Tensor:
        normal = draw.normal(tokens, columns)
        match self:
            case Scores.NORMAL:
                return normal
            case Scores.NEGATIVE:
                return -normal.abs() - 1
            case Scores.TIED:
                return normal.round()
            case Scores.EQUAL:
                return torch.full_like(normal, -2.5)
            case Scores.ZEROS:
                return normal.where(draw.uniform(tokens, columns) < 1 / 128, normal * 0)
            case Scores.ADJACENT:
                return 1 + draw.integers(0, 300, tokens, columns) * torch.finfo(torch.float32).eps
            case Scores.SPREAD:
                return normal * draw.powers_of_two(-90, 100, tokens, columns)
            case Scores.RISING | Scores.FALLING:
                return normal.sort(descending=self is Scores.FALLING).values


@dataclass(frozen=True, kw_only=True)
class _IndexerCase(Case):
    tokens: Tokens
    ratio: int = 1
    blocks: int = RELEASE.candidate_blocks
    among_candidates: bool = False
    horizon: int | None = None  # a `Rows.max_seq_len` far above the positions, as in a graph
    gaps: bool = False  # between the rows of the scores

    @property
    def geometry(self) -> Geometry:
        return replace(RELEASE, candidate_blocks=self.blocks)

    @property
    def token_count(self) -> int:
        return len(self.tokens)

    @property
    def _capacity(self) -> int:
        return max(1, (self.horizon or self.tokens.max_seq_len) // self.ratio)

    def _columns(self, visible: int) -> int:
        return min(visible, self.blocks * _BLOCK) if self.among_candidates else visible

    @property
    def _score_count(self) -> int:
        return sum(self._columns((p + 1) // self.ratio) for run in self.tokens.runs for p in run.positions())

    def _unwritten_scores(self, draw: Draw) -> Tensor:
        columns = self._columns(self._capacity)
        return draw.unwritten(len(self.tokens), columns + _ROW_GAP * self.gaps)[:, :columns]

    def _candidates(self, draw: Draw, rows: Rows) -> Tensor | None:
        if not self.among_candidates:
            return None
        counts = ((rows.positions + 1) // self.ratio + _BLOCK - 1) // _BLOCK
        return draw.subsets(counts, math.ceil(self._capacity / _BLOCK), self.blocks, with_last=True)

    def _rows_behind_columns(self, draw: Draw, rows: Rows, candidates: Tensor | None) -> Tensor:
        """The global row behind each column, [T, columns], with -1 where a token has no such column."""
        behind = draw.arange(self._columns(self._capacity)).expand(len(rows), -1)
        if candidates is not None:
            behind = candidates.gather(1, behind // _BLOCK) * _BLOCK + behind % _BLOCK
        return behind.where((behind >= 0) & (behind < (rows.positions[:, None] + 1) // self.ratio), -1)


@dataclass(frozen=True, kw_only=True)
class IndexScores(_IndexerCase):
    op = "index_scores"
    per_token = ("queries", "weights", "rows", "candidates", "out")

    heads: int = RELEASE.index_heads
    # Makes every score negative. Tokens with few columns need this too, or heads of either sign could cancel and leave
    # a row no size to measure its error by.
    negative: bool = False
    large: bool = False
    tiny: bool = False  # keys whose scales lie about FP16's least number
    packed: bool = False

    @property
    def geometry(self) -> Geometry:
        return replace(super().geometry, index_heads=self.heads)

    @property
    def rules(self) -> dict[str, Rule]:
        return {"out": FP32}  # queries and keys are exact in FP16

    @property
    def work(self) -> Work:
        keys = min(self._score_count, sum(run.positions().stop // self.ratio for run in self.tokens.runs))
        key_bytes = packed_bytes(_WIDTH, Rounding.INDEX) if self.packed else _WIDTH * FP16_BYTES
        read = keys * key_bytes + len(self.tokens) * self.heads * _WIDTH * FP16_BYTES
        return Work(read + self._score_count * FP32_BYTES, 2 * self._score_count * self.heads * _WIDTH)

    def operands(self, draw: Draw) -> Operands:
        rows, size = draw.rows(self.tokens, self.horizon), _LARGE if self.large else 1.0
        candidates = self._candidates(draw, rows)
        behind = self._rows_behind_columns(draw, rows, candidates)
        readable = draw.marks(self.tokens.slot_count, self._capacity, rows.slots, behind)
        weights = draw.normal(len(rows), self.heads)
        return {
            "queries": apply_rounding(draw.normal(len(rows), self.heads, _WIDTH, std=size), Rounding.INDEX).half(),
            "weights": -weights.abs() if self.negative else weights,
            "keys": draw.cache(readable, _WIDTH, Rounding.INDEX, _TINY if self.tiny else size, self.packed),
            "rows": rows,
            "ratio": self.ratio,
            "candidates": candidates,
            "out": self._unwritten_scores(draw),
        }


@dataclass(frozen=True, kw_only=True)
class _ChoiceCase(_IndexerCase):
    per_token = ("scores", "rows", "candidates", "out")

    scores: Scores = Scores.NORMAL

    @property
    def rules(self) -> dict[str, Rule]:
        return {"out": EXACT}

    @property
    def work(self) -> Work:
        return Work(self._score_count * FP32_BYTES, 0)

    def _operands(self, draw: Draw, rows: Rows, candidates: Tensor | None, choices: int) -> Operands:
        scores = self._unwritten_scores(draw)
        live = self._rows_behind_columns(draw, rows, candidates) >= 0
        scores.copy_(self.scores.drawn(draw, *scores.shape).where(live, torch.nan))
        out = draw.unwritten(len(rows), choices, dtype=torch.int32)
        return {"scores": scores, "rows": rows, "ratio": self.ratio, "out": out}


class PickCandidates(_ChoiceCase):
    op = "pick_candidates"

    def operands(self, draw: Draw) -> Operands:
        return self._operands(draw, draw.rows(self.tokens, self.horizon), None, self.blocks)


@dataclass(frozen=True, kw_only=True)
class SelectRows(_ChoiceCase):
    op = "select_rows"

    top_k: int = RELEASE.index_top_k

    @property
    def geometry(self) -> Geometry:
        return replace(super().geometry, index_top_k=self.top_k)

    def operands(self, draw: Draw) -> Operands:
        rows = draw.rows(self.tokens, self.horizon)
        candidates = self._candidates(draw, rows)
        return self._operands(draw, rows, candidates, self.top_k) | {"candidates": candidates}


_DEPTHS = (8 << 10, 128 << 10, 512 << 10)
_TIMED = [ending(depth, count) for depth in _DEPTHS for count in (*DECODE, SCORE_TILE_VALUES // depth)]
_ALL_CANDIDATES = RELEASE.candidate_blocks * _BLOCK
_TIMED_AMONG_CANDIDATES = [ending(_DEPTHS[-1], count) for count in (*DECODE, SCORE_TILE_VALUES // _ALL_CANDIDATES)]
_PAST_ALL_CANDIDATES = at(_ALL_CANDIDATES - 2, 4) + at(20_003, 1, slot=1)
_MIXED = (MIXED_DECODE, MIXED_PREFILL)
_EITHER = (False, True)
_SEGMENT = 8192  # of top_k.cu

CASES: list[Case] = [
    *(
        IndexScores(tokens=tokens, ratio=ratio, blocks=5, among_candidates=among, heads=20, negative=True, cost=cost)
        for tokens in _MIXED
        for ratio, cost in ((1, Cost.SHIM), (2, Cost.QUICK))
        for among in _EITHER
    ),
    *(
        IndexScores(tokens=at(300, count), heads=heads, gaps=True)
        for heads in (4, 8, 16, 32, 48, 64)
        for count in (3, 19)
    ),
    *(
        IndexScores(tokens=tokens, blocks=5, among_candidates=among, heads=4, negative=True, packed=True, cost=cost)
        for tokens, cost in ((MIXED_DECODE, Cost.QUICK), (MIXED_PREFILL, Cost.SHIM))
        for among in _EITHER
    ),
    IndexScores(tokens=at(510, 5), large=True, packed=True),
    IndexScores(tokens=at(510, 5), tiny=True, packed=True),
    *(IndexScores(tokens=at(start, 1), ratio=2, negative=True) for start in (0, 1)),
    *(IndexScores(tokens=at(0, 131), ratio=ratio, negative=True) for ratio in (1, 2)),
    *(IndexScores(tokens=at(510, count), large=True) for count in (5, 33)),
    *(IndexScores(tokens=at(1021, 6), among_candidates=among, horizon=40_000) for among in _EITHER),
    *(IndexScores(tokens=_PAST_ALL_CANDIDATES, among_candidates=among) for among in _EITHER),
    *(IndexScores(tokens=at(45_000, count), heads=4) for count in (2, 7)),  # more tiles than a grid has blocks
    *(IndexScores(tokens=LAST_DECODE, among_candidates=among, cost=Cost.GPU) for among in _EITHER),
    *(IndexScores(tokens=tokens, packed=True, cost=Cost.GPU, timed=True) for tokens in _TIMED),
    *(
        IndexScores(tokens=each, among_candidates=True, packed=True, cost=Cost.GPU, timed=True)
        for each in _TIMED_AMONG_CANDIDATES
    ),
    *(PickCandidates(tokens=tokens, ratio=2, blocks=5, scores=Scores.TIED, cost=Cost.QUICK) for tokens in _MIXED),
    *(PickCandidates(tokens=at(0, 131), blocks=8, scores=scores, gaps=True) for scores in Scores),
    *(PickCandidates(tokens=_PAST_ALL_CANDIDATES, scores=scores) for scores in Scores),
    PickCandidates(tokens=at(_SEGMENT * _BLOCK - 1, 2), scores=Scores.TIED),
    PickCandidates(tokens=at(1021, 6), horizon=CONTEXT),
    PickCandidates(tokens=ending(CONTEXT, 1), scores=Scores.TIED),
    *(PickCandidates(tokens=LAST_DECODE, scores=scores, cost=Cost.GPU) for scores in Scores),
    *(PickCandidates(tokens=tokens, cost=Cost.GPU, timed=True) for tokens in _TIMED),
    *(
        SelectRows(
            tokens=each, ratio=2, blocks=5, among_candidates=among, scores=Scores.TIED, top_k=16, cost=Cost.QUICK
        )
        for each in _MIXED
        for among in _EITHER
    ),
    *(
        SelectRows(tokens=at(0, 131), blocks=8, among_candidates=among, scores=scores, top_k=32, gaps=True)
        for scores in Scores
        for among in _EITHER
    ),
    *(
        SelectRows(tokens=_PAST_ALL_CANDIDATES, among_candidates=among, scores=scores)
        for scores in Scores
        for among in _EITHER
    ),
    *(SelectRows(tokens=at(RELEASE.index_top_k - 3, 6), among_candidates=among, horizon=CONTEXT) for among in _EITHER),
    SelectRows(tokens=at(_SEGMENT - 1, 2), scores=Scores.TIED, cost=Cost.QUICK),
    SelectRows(tokens=at(2 * _SEGMENT, 70), scores=Scores.TIED, top_k=2600),  # more survivors than there is room for
    SelectRows(tokens=LAST_DECODE, among_candidates=True),
    SelectRows(tokens=ending(CONTEXT, 1), ratio=2, scores=Scores.TIED),
    *(SelectRows(tokens=LAST_DECODE, scores=scores, cost=Cost.GPU) for scores in Scores),
    *(SelectRows(tokens=tokens, cost=Cost.GPU, timed=True) for tokens in _TIMED),
    *(SelectRows(tokens=each, among_candidates=True, cost=Cost.GPU, timed=True) for each in _TIMED_AMONG_CANDIDATES),
    *(
        IndexScores(tokens=BATCH, blocks=5, among_candidates=among, heads=4, packed=True, in_round=True)
        for among in _EITHER
    ),
    SelectRows(tokens=BATCH, ratio=2, top_k=16, in_round=True),
]
