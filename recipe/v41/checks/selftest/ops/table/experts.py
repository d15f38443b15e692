"""Cases for the router and the experts."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.nn.functional import softplus

from v41.checkpoint.formats import MXFP8, SUPPORTED_TYPES
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import FP16_BYTES, FP32_BYTES, Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import EXACT, FP16, FP32, INT8, Rule
from v41.checks.selftest.ops.table.sizes import BATCH_ROWS, PREFILL, RANKS, TIMED, release_cost
from v41.memory.experts.staging import TILE_EXPERTS
from v41.ops.cuda.moe import FEW_MEAN_PICKS
from v41.ops.matrix import MATRIX_ALIGNMENT, ExpertLayout, Layout, Matrix, RoutedExperts
from v41.ops.operands import SEQUENCE_ROWS, Experts, ExpertTile, Routing
from v41.ops.reference.backend import ReferenceOps

_NEAR_TIE = 1e-4  # two backends may rank scores this close differently, and both be right
_OVERLAPPING_EXPERTS = 31
_NAN_BYTE = 0xFF  # as the scale of any block, and as any float
_PACKED_AT_ONCE = 32  # experts; bounds the temporaries
_FAR_ARENA_BYTES = 5 << 30
_GROUP, _TOP_CODE = 32, 127  # of the activations that are rounded to 8 bits
_HELD_COPIES = 4  # copies of the arena that the harness holds at once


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
    OVERLAPPING = auto()  # as six consecutive tokens do: about 21 experts, one of them for every token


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
class _RoutedCase(_MoeCase):
    picks: Picks = Picks.RANDOM

    @property
    def _pick_count(self) -> int:
        return self.tokens * self.picks_of[0]

    def _routing(self, draw: Draw) -> Routing:
        k, experts = self.picks_of
        if self.picks is Picks.DISJOINT:
            chosen = draw.arange(self._pick_count).view(self.tokens, k) % experts
        else:
            merit = draw.uniform(1 if self.picks is Picks.SAME else self.tokens, experts)
            merit[:, -1] += self.picks in (Picks.SKEWED, Picks.OVERLAPPING)
            merit[:, -_OVERLAPPING_EXPERTS:] += self.picks is Picks.OVERLAPPING
            chosen = merit.topk(k).indices.expand(self.tokens, k)
        return Routing(chosen.sort().values.int().contiguous(), draw.uniform(self.tokens, k) / 2 + 0.1)


class SortPicks(_RoutedCase):
    op = "sort_picks"
    per_token = ()

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result.sorted_ids": EXACT, "result.rows": EXACT, "result.starts": EXACT}

    @property
    def work(self) -> Work:
        return Work(3 * self._pick_count * FP32_BYTES, 0)

    def operands(self, draw: Draw) -> Operands:
        return {"routing": self._routing(draw)}


@dataclass(frozen=True, kw_only=True)
class _ExpertsCase(_RoutedCase):
    type: Type
    shared: Type = Type.Q5_K
    shape: tuple[int, int] = (RELEASE.expert_width, RELEASE.hidden_size)  # F and D
    ranks: int = RANKS
    by_input: bool = False  # `down` is the second rank's columns, which start inside a block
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
    def _layout(self) -> ExpertLayout:
        width, hidden = self.shape
        gate_up, own = Layout(self.type, 2 * width // self.ranks, hidden), width // self.ranks
        if self.by_input:
            return ExpertLayout(gate_up, Layout(self.type, hidden, width), range(own, 2 * own))
        return ExpertLayout(gate_up, Layout(self.type, hidden // self.ranks, width), range(width))

    @property
    def _up_gain(self) -> float:
        return RELEASE.swiglu_limit if self.large else 1.0  # a third of the large ones reach a clamp

    @property
    def _down_gain(self) -> float:
        return 4096.0 if self.large else 1.0  # each expert's output passes FP16's range

    def _shared_half(self, draw: Draw, gain: float) -> Matrix:
        gate_up = self._layout.gate_up
        return draw.matrix(replace(gate_up, type=self.shared, rows=gate_up.rows // 2), gain)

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
        slots = 1 + draw.permutation(held)[picked.cumsum(0) % held]
        return RoutedExperts(layout, arena.flatten(), slots * picked * stride)


class SharedUp(_ExpertsCase):
    op = "shared_up"
    per_token = ("x",)

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP16}

    @property
    def work(self) -> Work:
        layout = replace(self._layout.gate_up, type=self.shared)
        values = self.tokens * (layout.columns + layout.rows // 2)
        return Work(layout.nbytes + values * FP16_BYTES, 2 * self.tokens * layout.rows * layout.columns)

    def operands(self, draw: Draw) -> Operands:
        gate, up = (self._shared_half(draw, self._up_gain) for _ in range(2))
        return {"x": draw.halves(self.tokens, self.shape[1]), "gate": gate, "up": up}


class _DecodeCase(_ExpertsCase):
    shared_experts = 1

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": INT8}

    def copies(self, operands: Operands, count: int) -> list[Operands]:
        """Operands for timed calls. They share the arena, which outgrows any cache, and each uses other experts."""
        experts = operands["experts"]
        copies = super().copies(operands | {"experts": replace(experts, routed=None)}, count)
        for index, copy in enumerate(copies):
            copy["experts"] = replace(copy["experts"], routed=_rolled(experts.routed, index * self._pick_count))
        return copies

    def _work(self, layout: Layout, activation_bytes: int) -> Work:
        """The work if the picks reach as many experts as they can, as in every timed case but OVERLAPPING."""
        routed = min(self._pick_count, self.picks_of[1]) * layout.nbytes
        shared = self.shared_experts * replace(layout, type=self.shared).nbytes
        rows = self._pick_count + self.shared_experts * self.tokens
        return Work(routed + shared + activation_bytes, 2 * rows * layout.rows * layout.columns)

    def _hidden_rows_of(self, token: int, hidden: Tensor) -> Tensor:
        k = self.picks_of[0]
        return torch.cat([hidden[token * k : (token + 1) * k], hidden[self._pick_count + token][None]])

    def _routing_and_experts(self, draw: Draw, gain: float) -> Operands:
        routing, layout = self._routing(draw), self._layout
        gate, up = (self._shared_half(draw, gain) for _ in range(2))
        down = replace(draw.matrix(replace(layout.down, type=self.shared), gain), inputs=layout.down_inputs)
        return {"routing": routing, "experts": Experts(self._routed(draw, routing, gain), gate, up, down)}


class ExpertsUp(_DecodeCase):
    op = "experts_up"
    per_token = ("x", "routing")

    @property
    def work(self) -> Work:
        layout = self._layout.gate_up
        values = self.tokens * layout.columns + (self._pick_count + self.tokens) * layout.rows // 2
        return self._work(layout, values * FP16_BYTES)

    def operands(self, draw: Draw) -> Operands:
        return {"x": draw.halves(self.tokens, self.shape[1]), **self._routing_and_experts(draw, self._up_gain)}

    def share_of(self, token: int, path: str, tensor: Tensor) -> Tensor:
        return self._hidden_rows_of(token, tensor) if path == "result" else super().share_of(token, path, tensor)


class ExpertsDown(_DecodeCase):
    op = "experts_down"
    per_token = ("hidden", "routing")

    @property
    def work(self) -> Work:
        layout = self._layout.down
        read = (self._pick_count + self.tokens) * layout.columns * FP16_BYTES
        return self._work(layout, read + self.tokens * layout.rows * FP32_BYTES)

    def operands(self, draw: Draw) -> Operands:
        hidden = draw.halves(
            self._pick_count + self.tokens, len(self._layout.down_inputs), std=25.0 if self.large else 1.0
        )
        return {"hidden": hidden, **self._routing_and_experts(draw, self._down_gain)}

    def share_of(self, token: int, path: str, tensor: Tensor) -> Tensor:
        return self._hidden_rows_of(token, tensor) if path == "hidden" else super().share_of(token, path, tensor)


@dataclass(frozen=True, kw_only=True)
class _TileCase(_ExpertsCase):
    """A case on one tile: the last experts, leaving out at least the first."""

    per_token = ()

    inexact: bool = False  # with few picks, the activations are otherwise ones that 8 bits hold exactly

    @property
    def _rule(self) -> Rule:
        return INT8 if self.inexact else FP16

    def _activations(self, draw: Draw, rows: int, columns: int, size: float = 1.0) -> Tensor:
        """Values of about `size`, which is a power of two."""
        if self.inexact or self._pick_count > FEW_MEAN_PICKS * self.picks_of[1]:
            return draw.halves(rows, columns, std=size)
        groups = rows, columns // _GROUP
        codes = draw.normal(*groups, _GROUP, std=_TOP_CODE / 3).round_().clamp_(-_TOP_CODE, _TOP_CODE)
        codes.scatter_(2, draw.integers(0, _GROUP, *groups, 1), -_TOP_CODE)
        return (codes * draw.powers_of_two(-6, -4, *groups, 1) * size).flatten(1).half()

    @property
    def _experts(self) -> range:
        return range(1, self.picks_of[1])[-TILE_EXPERTS:]

    def copies(self, operands: Operands, count: int) -> list[Operands]:
        copies = super().copies(operands | {"routed": None}, count)
        return [
            copy | {"routed": _rolled(operands["routed"], index * TILE_EXPERTS)} for index, copy in enumerate(copies)
        ]

    @property
    def _expected_picks(self) -> int:
        return self._pick_count * len(self._experts) // self.picks_of[1]

    def _work(self, layout: Layout, bytes_per_pick: int) -> Work:
        picks = self._expected_picks
        return Work(
            len(self._experts) * layout.nbytes + picks * bytes_per_pick, 2 * picks * layout.rows * layout.columns
        )

    def _routing(self, draw: Draw) -> Routing:
        """The same routing for every draw, since the tile's size follows from the picks."""
        return super()._routing(self.draw(draw.device))

    def _tile(self, draw: Draw, routing: Routing, gain: float) -> Operands:
        picks = ReferenceOps(self.geometry, draw.device).sort_picks(routing)
        # A dry run has no values, and takes the expected number of picks.
        first = (
            self._pick_count - self._expected_picks if picks.starts.is_meta else int(picks.starts[self._experts.start])
        )
        rows = range(first, self._pick_count)
        return {"picks": picks, "tile": ExpertTile(self._experts, rows), "routed": self._routed(draw, routing, gain)}


class TileUp(_TileCase):
    op = "tile_up"

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": self._rule}

    @property
    def work(self) -> Work:
        layout = self._layout.gate_up
        return self._work(layout, (layout.columns + layout.rows // 2) * FP16_BYTES)

    def operands(self, draw: Draw) -> Operands:
        x = self._activations(draw, self.tokens, self.shape[1])
        return {"x": x, **self._tile(draw, self._routing(draw), self._up_gain)}


class TileDown(_TileCase):
    op = "tile_down"

    @property
    def rules(self) -> dict[str, Rule]:
        return {"total": self._rule}

    @property
    def work(self) -> Work:
        layout = self._layout.down
        return self._work(layout, layout.columns * FP16_BYTES + 2 * layout.rows * FP32_BYTES)

    def operands(self, draw: Draw) -> Operands:
        routing = self._routing(draw)
        tile = self._tile(draw, routing, self._down_gain)
        total = draw.normal(self.tokens, self._layout.down.rows, std=0.1)
        rows, inputs = len(tile["tile"].rows), len(self._layout.down_inputs)
        hidden = self._activations(draw, rows, inputs, size=32.0 if self.large else 1.0)
        return {"hidden": hidden, "weights": routing.weights, **tile, "total": total}


def _rolled(routed: RoutedExperts, experts: int) -> RoutedExperts:
    return replace(routed, slots=routed.slots.roll(experts))


_IQ_TYPES = [type for type in SUPPORTED_TYPES if type.name.startswith("IQ")]
_RELEASE_TYPES = (Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS)
_FEW = (2, 4)  # with these, the shorter cases are multiplied by dp4a
_SMALL = (256, 256)


def _common_cases(small: _ExpertsCase, one_size_a_kernel: tuple[int, ...], timed: list[int]) -> list[Case]:
    release = type(small)(type=Type.IQ2_XXS, tokens=one_size_a_kernel[0])
    # Even loads would fill every tile of a prefill exactly, and flatter it.
    timed_picks = Picks.DISJOINT if isinstance(small, _DecodeCase) else Picks.RANDOM
    of_each_kernel = [replace(small, tokens=tokens) for tokens in one_size_a_kernel]
    return [
        *(
            replace(case, type=each, shared=each, cost=Cost.QUICK)
            for each in SUPPORTED_TYPES
            for case in of_each_kernel
        ),
        # Several blocks in a row, and rows that fill no tile.
        *(replace(of_each_kernel[0], type=each, shape=(768, 768), ranks=8) for each in _IQ_TYPES),
        *(replace(case, type=Type.IQ4_NL, shared=Type.Q8_0, shape=(160, 352)) for case in of_each_kernel),
        *(replace(case, picks_of=(4, 4), ranks=1) for case in of_each_kernel),
        *(replace(case, large=True) for case in of_each_kernel),
        *(replace(case, shape=(768, 256), by_input=True) for case in of_each_kernel),
        *(
            replace(release, picks_of=(6, 12), picks=Picks.DISJOINT, far=True, tokens=tokens, cost=Cost.GPU)
            for tokens in one_size_a_kernel
        ),
        *(
            replace(release, type=each, picks=timed_picks, tokens=tokens, cost=Cost.GPU, timed=True)
            for each in _IQ_TYPES
            for tokens in timed
        ),
    ]


def _decode_cases(kind: type[ExpertsUp] | type[ExpertsDown]) -> list[Case]:
    small = kind(type=Type.IQ2_XXS, shape=_SMALL, picks_of=_FEW, tokens=SEQUENCE_ROWS)
    release = kind(type=Type.IQ2_XXS, tokens=SEQUENCE_ROWS)
    drafter = kind(type=Type.MXFP4, shared=MXFP8, picks_of=(3, 128), tokens=5)
    return [
        *_common_cases(small, (3,), [tokens for tokens in TIMED if tokens <= SEQUENCE_ROWS]),
        *(replace(small, picks=Picks.SAME, tokens=tokens) for tokens in (1, SEQUENCE_ROWS)),
        replace(small, picks=Picks.SKEWED, picks_of=(3, 19)),
        replace(small, tokens=17, in_round=True, cost=Cost.QUICK),
        replace(small, tokens=17, picks_of=(6, 19), in_round=True),  # so many picks that x is rounded only once
        replace(small, shared=Type.Q8_0, picks=Picks.SAME, tokens=9, in_round=True),
        *(
            replace(release, type=type, tokens=BATCH_ROWS, in_round=True, cost=Cost.GPU, timed=True)
            for type in _RELEASE_TYPES
        ),
        replace(small, picks_of=release.picks_of),
        *(replace(release, type=type, distinct=3, tokens=1) for type in _RELEASE_TYPES),
        *(replace(release, picks=picks, distinct=16, cost=Cost.GPU) for picks in (Picks.SAME, Picks.SKEWED)),
        replace(release, ranks=1, picks_of=(6, 12), cost=Cost.GPU),
        *(replace(release, type=type, picks=Picks.OVERLAPPING, cost=Cost.GPU, timed=True) for type in _RELEASE_TYPES),
        replace(drafter, shape=(160, 352), picks_of=_FEW, cost=Cost.QUICK),
        replace(drafter, shape=(768, 256), picks_of=(3, 4), by_input=True),
        replace(drafter, shape=_SMALL, picks_of=(3, 4), large=True),
        replace(drafter, picks=Picks.DISJOINT, cost=Cost.GPU, timed=True),
    ]


def _tile_cases(kind: type[TileUp] | type[TileDown]) -> list[Case]:
    small = kind(type=Type.IQ2_XXS, shape=_SMALL, picks_of=_FEW, tokens=33)
    release = kind(type=Type.IQ2_XXS, tokens=7)
    return [
        # The most popular expert takes the large tile. The others take dp4a at 15 tokens, and the medium tile at 39.
        *_common_cases(replace(small, picks=Picks.SKEWED), (15, 39), [64, *PREFILL]),
        *(
            replace(small, picks=Picks.SAME, tokens=tokens)
            for tokens in (7, 8, 14, 15, 25, 32, 33, 64, 65, 97, 128, 129, 193)
        ),
        *(replace(small, picks=Picks.SAME, picks_of=(2, 17), tokens=tokens) for tokens in (29, 128, 129, 160, 161)),
        replace(small, picks=Picks.SAME, picks_of=(2, 24), tokens=130),  # a popular expert's short last run
        *(replace(small, picks=Picks.SKEWED, picks_of=(3, 19), tokens=tokens) for tokens in (70, 259)),
        replace(small, picks_of=(3, 19), tokens=40, cost=Cost.QUICK),  # so many picks that x is rounded only once
        replace(small, picks_of=(3, 19), tokens=40, shape=(768, 256), by_input=True),
        replace(small, picks_of=(3, 19), tokens=40, shape=(768, 768), ranks=1, inexact=True),
        replace(small, picks_of=release.picks_of),
        replace(release, picks=Picks.SAME, picks_of=(2, 12), distinct=2),
        *(
            replace(release, picks=Picks.SKEWED, distinct=16, tokens=tokens, cost=Cost.GPU)
            for tokens in (100, 600, 1100, 2100)
        ),
        replace(release, distinct=16, tokens=300, inexact=True, cost=Cost.GPU),
        *(replace(release, ranks=1, picks_of=(6, 12), tokens=tokens, cost=Cost.GPU) for tokens in (20, 300)),
    ]


CASES: list[Case] = [
    *(Route(tokens=tokens, picks_of=(2, 8), logits=Logits.TIED, cost=Cost.QUICK) for tokens in (4, 36)),
    *(Route(tokens=tokens, logits=logits) for logits in Logits for tokens in (5, 67)),
    *(Route(tokens=9, picks_of=picks_of) for picks_of in ((2, 4), (6, 6), (3, 37), (3, 128))),
    *(Route(tokens=tokens, cost=release_cost(tokens), timed=True) for tokens in TIMED),
    SortPicks(tokens=173, picks_of=(3, 19), cost=Cost.QUICK),
    *(SortPicks(tokens=tokens, picks=picks) for picks in Picks for tokens in (7, 259)),
    *(SortPicks(tokens=tokens, cost=Cost.GPU, timed=True) for tokens in TIMED if tokens > SEQUENCE_ROWS),
    SharedUp(type=Type.Q5_K, shape=_SMALL, tokens=19, large=True, cost=Cost.QUICK),
    SharedUp(type=Type.Q5_K, shape=_SMALL, tokens=65, large=True),
    SharedUp(type=Type.Q5_K, tokens=7),
    *(SharedUp(type=Type.Q5_K, tokens=tokens, cost=Cost.GPU, timed=True) for tokens in TIMED[1:]),
    *_decode_cases(ExpertsUp),
    *_decode_cases(ExpertsDown),
    *_tile_cases(TileUp),
    *_tile_cases(TileDown),
]
