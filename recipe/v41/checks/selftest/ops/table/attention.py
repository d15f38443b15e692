"""Cases for attention."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import FP16_BYTES, Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import FP16, Rule
from v41.checks.selftest.ops.table.sizes import (
    BATCH,
    CONTEXT,
    LAST_DECODE,
    MIXED_DECODE,
    MIXED_PREFILL,
    RANKS,
    TIMED,
    release_cost,
)
from v41.checks.selftest.ops.tokens import Tokens, at, ending
from v41.model.rope import compressed_frequencies
from v41.ops.operands import SEQUENCE_ROWS, Rounding, Rows, Selection
from v41.ops.reference.backend import ReferenceOps

_WIDTH = RELEASE.head_dim
_REACH = RELEASE.window - 1
_HELD_COPIES = 4  # copies of a large operand that the harness holds at once

# The deviation of the logits: ordinary, and so large that exp() overflows unless the maximum is taken out.
_LOGIT_STD, _LARGE_LOGIT_STD = 2.0, 40.0
_SINK_MEAN = 5.0  # near the logarithm of the keys' total weight, so that the sink matters
_LARGE_SINK = 300.0


@dataclass(frozen=True, kw_only=True)
class Attend(Case):
    op = "attend"
    per_token: ClassVar[tuple[str, ...]] = ("queries", "selection.indices", "rows")

    tokens: Tokens
    heads: int = RELEASE.heads // RANKS
    ratio: int = 1  # 0 for the window alone
    top_k: int = RELEASE.index_top_k
    latents: int = 4096  # selections are drawn from no more rows than these, to keep the cache small
    one_ring: bool = False  # for all slots, as in a long prefill
    large: bool = False
    packed: bool = False
    gathered: bool = False
    block: bool = False  # all tokens see the same window, which ends at the last of them, as the drafter's do

    @property
    def geometry(self) -> Geometry:
        return replace(RELEASE, index_top_k=self.top_k, window=RELEASE.window + self.block * len(self.tokens))

    @property
    def needs_free_bytes(self) -> int:
        whole_context = self._latent_capacity == CONTEXT
        return _HELD_COPIES * self.tokens.slot_count * CONTEXT * _WIDTH * FP16_BYTES if whole_context else 0

    @property
    def token_count(self) -> int:
        return len(self.tokens)

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP16}

    @property
    def work(self) -> Work:
        lengths = [position + 1 for run in self.tokens.runs for position in run.positions()]
        in_window = sum(min(length, RELEASE.window) for length in lengths)
        selected = sum(min(length // self.ratio, self.top_k) for length in lengths) if self.ratio else 0
        distinct = min(in_window, len(lengths) + _REACH) + min(selected, self._latent_capacity)
        vectors = distinct + 3 * len(lengths) * self.heads  # a query is FP32
        return Work(vectors * _WIDTH * FP16_BYTES, 4 * (in_window + selected) * self.heads * _WIDTH)

    def operands(self, draw: Draw) -> Operands:
        rows = draw.rows(self.tokens)
        if self.block:
            rows = replace(rows, window_ends=rows.positions[-1:].repeat(len(rows)))
        sinks = (draw.arange(self.heads) % 3 - 1) * _LARGE_SINK if self.large else draw.normal(self.heads) + _SINK_MEAN
        frequencies = compressed_frequencies(RELEASE).to(draw.device)
        # The rotated queries are exact in FP16, or large logits would magnify their rounding past any tolerance.
        turned = draw.halves(len(rows), self.heads, _WIDTH, std=_LARGE_LOGIT_STD if self.large else _LOGIT_STD)
        backwards = replace(rows, positions=-rows.positions)
        return {
            "queries": ReferenceOps(RELEASE, draw.device).rotate(turned.float(), backwards, frequencies, Rounding.NONE),
            "sinks": sinks,
            "window": self._window(draw, rows),
            "selection": self._selection(draw, rows) if self.ratio else None,
            "rows": rows,
            "frequencies": frequencies,
        }

    @property
    def _latent_capacity(self) -> int:
        return min(self.latents, max(1, self.tokens.max_seq_len // self.ratio)) if self.ratio else 0

    def _window(self, draw: Draw, rows: Rows) -> Tensor:
        slots = self.tokens.slot_count
        capacity = max(2 * RELEASE.window, *(run.count + _REACH for run in self.tokens.runs))
        positions = (rows.positions if rows.window_ends is None else rows.window_ends)[:, None]
        positions = positions - draw.arange(self.geometry.window)
        readable = draw.marks(slots, capacity, rows.slots, (positions % capacity).where(positions >= 0, -1))
        if self.one_ring:
            readable = readable.any(0, keepdim=True)
        return draw.cache(readable, _WIDTH, Rounding.WINDOW).expand(slots, -1, -1)

    def _selection(self, draw: Draw, rows: Rows) -> Selection:
        capacity = self._latent_capacity
        indices = draw.subsets(((rows.positions + 1) // self.ratio).clamp(max=capacity), capacity, self.top_k)
        readable = indices >= 0 if self.gathered else draw.marks(self.tokens.slot_count, capacity, rows.slots, indices)
        return Selection(draw.cache(readable, _WIDTH, Rounding.LATENT, packed=self.packed), indices, self.gathered)


class AttendToGathered(Attend):
    per_token = (*Attend.per_token, "selection.latents")


_DEPTH = 16 << 10

CASES: list[Case] = [
    *(
        Attend(tokens=tokens, heads=2, ratio=ratio, top_k=40, cost=Cost.QUICK)
        for tokens in (at(255, 2, slot=2) + at(0, 1), at(250, 7, slot=2) + at(0, 2))
        for ratio in (0, 2)
    ),
    Attend(tokens=at(250, 7, slot=1), heads=2, ratio=2, top_k=40, packed=True, cost=Cost.QUICK),
    AttendToGathered(tokens=MIXED_DECODE, heads=2, top_k=40, packed=True, gathered=True, cost=Cost.QUICK),
    *(Attend(tokens=tokens, ratio=ratio) for tokens in (MIXED_DECODE, MIXED_PREFILL) for ratio in (0, 2)),
    *(Attend(tokens=tokens, ratio=2, packed=True) for tokens in (MIXED_DECODE, MIXED_PREFILL)),
    *(Attend(tokens=at(start, 5), ratio=0, block=True) for start in (3, 254)),
    *(Attend(tokens=at(300, count), heads=heads, top_k=16) for heads in (4, 8, 24, 32, 64) for count in (2, 7)),
    *(Attend(tokens=at(0, 1), ratio=ratio) for ratio in (0, 1, 2)),
    Attend(tokens=at(RELEASE.window - 3, SEQUENCE_ROWS)),  # the window fills
    Attend(tokens=at(RELEASE.index_top_k - 3, SEQUENCE_ROWS)),  # the selection fills
    Attend(tokens=at(2000, 2), heads=5, top_k=700),  # more splits than are joined at once
    Attend(tokens=at(0, 140), heads=8, ratio=2, top_k=32),
    Attend(tokens=at(1000, 131, slot=2), heads=2, top_k=32, one_ring=True),
    *(Attend(tokens=at(2000, count), large=True) for count in (3, 9)),
    *(Attend(tokens=tokens) for tokens in (LAST_DECODE, ending(CONTEXT, 9))),
    Attend(tokens=at(2000, 2), heads=RELEASE.heads),
    *(Attend(tokens=at(0, count), heads=RELEASE.heads, ratio=2, cost=Cost.GPU) for count in (SEQUENCE_ROWS, 1500)),
    # The last slot's latents lie past 2³¹ values.
    *(Attend(tokens=ending(CONTEXT, count, slot=4), latents=CONTEXT, cost=Cost.GPU) for count in (2, 9)),
    *(
        Attend(tokens=ending(_DEPTH, count), ratio=ratio, packed=bool(ratio), cost=release_cost(count), timed=True)
        for ratio in (0, 1)
        for count in TIMED
    ),
    *(Attend(tokens=BATCH, heads=8, ratio=ratio, top_k=100, packed=bool(ratio), in_round=True) for ratio in (0, 2)),
    AttendToGathered(tokens=BATCH, packed=True, gathered=True, in_round=True, cost=Cost.GPU),
]
