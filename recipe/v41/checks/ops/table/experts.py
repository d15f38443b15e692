"""Cases for the router and the experts."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.nn.functional import softplus

from v41.checkpoint.formats import SUPPORTED_TYPES, block_values
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.synth import RELEASE
from v41.checks.ops.case import FP16_BYTES, FP32_BYTES, Case, Cost, Operands, Work
from v41.checks.ops.draw import Draw
from v41.checks.ops.rules import EXACT, FP16, FP32, INT8, Rule
from v41.checks.ops.table.sizes import RANKS, TIMED, release_cost
from v41.ops.matrix import MATRIX_ALIGNMENT, ExpertLayout, Layout, RoutedExperts
from v41.ops.operands import DECODE_ROWS, Experts, Routing

_NEAR_TIE = 1e-4  # two backends may rank scores this close differently, and both be right
_NAN_BYTE = 0xFF  # as the scale of any block, and as any float
_PACKED_AT_ONCE = 32  # experts; bounds the temporaries
_FAR_ARENA_BYTES = 5 << 30
_HELD_COPIES = 4  # of the arena, while the harness replays and compares


class Logits(Enum):
    NORMAL = auto()
    TIED = auto()
    LARGE = auto()  # exp() overflows
    NEGATIVE = auto()  # 1 + exp() is 1


class Picks(Enum):
    RANDOM = auto()
    DISJOINT = auto()  # tokens share no expert until all are used: even loads, and the most bytes for a decode step
    SAME = auto()  # every token picks the same experts, and the others get none
    SKEWED = auto()  # one expert gets every token, and the others a few


@dataclass(frozen=True, kw_only=True)
class _MoeCase(Case):
    tokens: int
    picks_of: tuple[int, int] = (RELEASE.experts_per_token, RELEASE.experts)  # k and E

    @property
    def geometry(self) -> Geometry:
        return replace(RELEASE, experts_per_token=self.picks_of[0], experts=self.picks_of[1])

    @property
    def token_count(self) -> int:
        return self.tokens


@dataclass(frozen=True, kw_only=True)
class Route(_MoeCase):
    op = "route"
    per_token = ("logits",)

    logits: Logits = Logits.NORMAL

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result.experts": EXACT, "result.weights": FP32}

    @property
    def work(self) -> Work:
        k, experts = self.picks_of
        return Work(self.tokens * (experts + 2 * k) * FP32_BYTES, 4 * self.tokens * experts)

    def operands(self, draw: Draw) -> Operands:
        k, experts = self.picks_of
        logits, bias = draw.normal(self.tokens, experts), draw.normal(experts, std=0.25)
        match self.logits:
            case Logits.TIED:
                logits, bias = logits.round(), bias.sign() / 8
            case Logits.LARGE:
                logits = logits.abs() * 100
            case Logits.NEGATIVE:
                logits = logits - 30
        if k < experts:
            best = (softplus(logits.double()).sqrt() + bias).topk(k + 1)
            margin = best.values[:, k - 1 : k] - best.values[:, k:]
            logits.scatter_add_(1, best.indices[:, k:], -((margin > 0) & (margin < _NEAR_TIE)).float())
        return {"logits": logits, "bias": bias}


@dataclass(frozen=True, kw_only=True)
class _ExpertsCase(_MoeCase):
    type: Type
    shared: Type = Type.Q5_K
    shape: tuple[int, int] = (RELEASE.expert_width, RELEASE.hidden_size)  # F and D
    ranks: int = RANKS
    picks: Picks = Picks.RANDOM
    distinct: int | None = None  # experts share this many slots, to save memory
    far: bool = False  # slots lie past 2³¹ and 2³² bytes
    large: bool = False

    @property
    def geometry(self) -> Geometry:
        return replace(super().geometry, expert_width=self.shape[0], hidden_size=self.shape[1])

    @property
    def needs_free_bytes(self) -> int:
        return _HELD_COPIES * _FAR_ARENA_BYTES if self.far else 0

    @property
    def rules(self) -> dict[str, Rule]:
        on_dp4a = self.tokens <= DECODE_ROWS and block_values(self.type) > 1
        return {"result": INT8 if on_dp4a else FP16}

    def copies(self, operands: Operands, count: int) -> list[Operands]:
        """The arena is far larger than any cache, so it is shared, and each call goes to the next experts in it."""
        experts, routing = operands["experts"], operands["routing"]
        routed, step = experts.routed, routing.experts.numel()
        copies = super().copies(operands | {"experts": replace(experts, routed=None)}, count)
        for index, copy in enumerate(copies):
            copy["experts"] = replace(copy["experts"], routed=replace(routed, slots=routed.slots.roll(index * step)))
        return copies

    @property
    def _layout(self) -> ExpertLayout:
        width, hidden = self.shape
        return ExpertLayout(
            Layout(self.type, 2 * width // self.ranks, hidden), Layout(self.type, hidden // self.ranks, width)
        )

    @property
    def _pick_count(self) -> int:
        return self.tokens * self.picks_of[0]

    def _work(self, layout: Layout, activation_bytes: int) -> Work:
        """If the picks reach as many experts as they can, which those of the timed cases do."""
        weights = min(self._pick_count, self.picks_of[1]) * layout.nbytes + replace(layout, type=self.shared).nbytes
        return Work(weights + activation_bytes, 2 * (self._pick_count + self.tokens) * layout.rows * layout.columns)

    def _hidden_rows_of(self, token: int, hidden: Tensor) -> Tensor:
        k = self.picks_of[0]
        return torch.cat([hidden[token * k : (token + 1) * k], hidden[self._pick_count + token][None]])

    def _routing_and_experts(self, draw: Draw, gain: float) -> Operands:
        routing, layout = self._routing(draw), self._layout
        half = replace(layout.gate_up, type=self.shared, rows=layout.gate_up.rows // 2)
        shared = (draw.matrix(each, gain) for each in (half, half, replace(layout.down, type=self.shared)))
        return {"routing": routing, "experts": Experts(self._routed(draw, routing, gain), *shared)}

    def _routing(self, draw: Draw) -> Routing:
        k, experts = self.picks_of
        if self.picks is Picks.DISJOINT:
            chosen = draw.arange(self._pick_count).view(self.tokens, k) % experts
        else:
            merit = draw.uniform(1 if self.picks is Picks.SAME else self.tokens, experts)
            merit[:, -1] += self.picks is Picks.SKEWED
            chosen = merit.topk(k).indices.expand(self.tokens, k)
        return Routing(chosen.sort().values.int().contiguous(), draw.uniform(self.tokens, k) / 2 + 0.1)

    def _routed(self, draw: Draw, routing: Routing, gain: float) -> RoutedExperts:
        """Slots in a scrambled order, with gaps. The first is NaN, and stands for each expert that no token picks."""
        layout, count = self._layout, self.picks_of[1]
        held = count if self.timed else self.distinct or min(count, self._pick_count)
        room = _FAR_ARENA_BYTES // (held + 1) if self.far else layout.nbytes
        stride = (room // MATRIX_ALIGNMENT + 1) * MATRIX_ALIGNMENT
        arena = torch.full((held + 1, stride), _NAN_BYTE, dtype=torch.uint8, device=draw.device)
        for batch in torch.split(arena[1:], _PACKED_AT_ONCE):
            for part, offset in ((layout.gate_up, 0), (layout.down, layout.down_offset)):
                part.pack(draw.blocks(part, gain / math.sqrt(part.columns), len(batch)), batch[:, offset:])

        picked = torch.full((count,), self.timed, device=draw.device)  # timed calls go through all experts
        picked[routing.experts.long()] = True
        places = 1 + draw.permutation(held)[picked.cumsum(0) % held]
        return RoutedExperts(layout, arena.flatten(), places * picked * stride)


class ExpertsUp(_ExpertsCase):
    op = "experts_up"
    per_token = ("x", "routing")

    @property
    def work(self) -> Work:
        layout = self._layout.gate_up
        values = self.tokens * layout.columns + (self._pick_count + self.tokens) * layout.rows // 2
        return self._work(layout, values * FP16_BYTES)

    def operands(self, draw: Draw) -> Operands:
        gain = RELEASE.swiglu_limit if self.large else 1.0  # a third of the large ones reach a clamp
        return {"x": draw.narrow(self.tokens, self.shape[1]), **self._routing_and_experts(draw, gain)}

    def share_of(self, token: int, path: str, tensor: Tensor) -> Tensor:
        return self._hidden_rows_of(token, tensor) if path == "result" else super().share_of(token, path, tensor)


class ExpertsDown(_ExpertsCase):
    op = "experts_down"
    per_token = ("hidden", "routing")

    @property
    def work(self) -> Work:
        layout = self._layout.down
        read = (self._pick_count + self.tokens) * layout.columns * FP16_BYTES
        return self._work(layout, read + self.tokens * layout.rows * FP32_BYTES)

    def operands(self, draw: Draw) -> Operands:
        std, gain = (25.0, 4096.0) if self.large else (1.0, 1.0)  # each expert's output passes FP16's range
        hidden = draw.narrow(self._pick_count + self.tokens, self.shape[0], std=std)
        return {"hidden": hidden, **self._routing_and_experts(draw, gain)}

    def share_of(self, token: int, path: str, tensor: Tensor) -> Tensor:
        return self._hidden_rows_of(token, tensor) if path == "hidden" else super().share_of(token, path, tensor)


_IQ_TYPES = [type for type in SUPPORTED_TYPES if type.name.startswith("IQ")]
_RELEASE_TYPES = (Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS)
_FEW = (2, 4)  # with these, up to 64 tokens take the short tile
_ONE_SIZE_A_KERNEL = (3, 19, 67)
_SMALL = (256, 256)


def _cases_of(kind: type[ExpertsUp] | type[ExpertsDown]) -> list[Case]:
    small = kind(type=Type.IQ2_XXS, shape=_SMALL, picks_of=_FEW, tokens=1)
    release = kind(type=Type.IQ2_XXS, tokens=1)
    return [
        *(
            replace(small, type=type, shared=type, tokens=tokens, cost=Cost.QUICK)
            for type in SUPPORTED_TYPES
            for tokens in _ONE_SIZE_A_KERNEL
        ),
        # Several blocks in a row, and rows that fill no tile.
        *(
            replace(small, type=type, shape=(768, 768), ranks=8, tokens=tokens)
            for type in _IQ_TYPES
            for tokens in (2, 9)
        ),
        *(
            replace(small, type=Type.IQ4_NL, shared=Type.Q8_0, shape=(160, 352), tokens=tokens)
            for tokens in _ONE_SIZE_A_KERNEL
        ),
        *(replace(small, picks=Picks.SAME, tokens=tokens) for tokens in (1, DECODE_ROWS, 7, 32, 33, 64, 65, 128, 129)),
        *(replace(small, picks=Picks.SKEWED, picks_of=(3, 19), tokens=tokens) for tokens in (DECODE_ROWS, 70, 259)),
        *(replace(small, picks_of=release.picks_of, tokens=tokens) for tokens in (DECODE_ROWS, 33)),
        *(replace(small, picks_of=(4, 4), ranks=1, tokens=tokens) for tokens in _ONE_SIZE_A_KERNEL),
        *(replace(small, large=True, tokens=tokens) for tokens in _ONE_SIZE_A_KERNEL),
        *(replace(release, type=type, distinct=3) for type in _RELEASE_TYPES),
        replace(release, picks=Picks.SAME, distinct=3, tokens=7),
        *(
            replace(release, picks=picks, distinct=16, tokens=tokens, cost=Cost.GPU)
            for picks in (Picks.SAME, Picks.SKEWED)
            for tokens in (DECODE_ROWS, 100, 2100)
        ),
        *(
            replace(release, ranks=1, picks_of=(6, 12), tokens=tokens, cost=Cost.GPU)
            for tokens in (DECODE_ROWS, 40, 300)
        ),
        *(
            replace(release, picks_of=(6, 12), picks=Picks.DISJOINT, far=True, tokens=tokens, cost=Cost.GPU)
            for tokens in _ONE_SIZE_A_KERNEL
        ),
        *(
            replace(release, type=type, picks=_timed_picks(tokens), tokens=tokens, cost=Cost.GPU, timed=True)
            for type in _IQ_TYPES
            for tokens in TIMED
        ),
    ]


def _timed_picks(tokens: int) -> Picks:
    """Even loads would fill every tile of a prefill exactly, and flatter it."""
    return Picks.DISJOINT if tokens <= DECODE_ROWS else Picks.RANDOM


CASES: list[Case] = [
    *(Route(tokens=tokens, picks_of=(2, 8), logits=Logits.TIED, cost=Cost.QUICK) for tokens in (4, 36)),
    *(Route(tokens=tokens, logits=logits) for logits in Logits for tokens in (5, 67)),
    *(Route(tokens=9, picks_of=picks_of) for picks_of in ((2, 4), (6, 6), (3, 37), (3, 128))),
    *(Route(tokens=tokens, cost=release_cost(tokens), timed=True) for tokens in TIMED),
    *_cases_of(ExpertsUp),
    *_cases_of(ExpertsDown),
]
