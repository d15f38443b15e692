"""Cases for norm, RoPE, the three roundings and the compressor."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import FP16_BYTES, FP32_BYTES, Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import EXACT, FP16, FP32, ROUNDED, Rule
from v41.checks.selftest.ops.table.sizes import (
    BATCH,
    CHUNK,
    LAST_DECODE,
    MIXED_DECODE,
    MIXED_PREFILL,
    TIMED,
    release_cost,
)
from v41.checks.selftest.ops.tokens import Tokens, at
from v41.memory.kv.global_rows import WAITING_ROWS
from v41.model.rope import compressed_frequencies, window_frequencies
from v41.ops.operands import Rounding, Rows, packed_bytes
from v41.ops.reference.rounding import E2M1_MAX

_RING_ROWS = 2 * RELEASE.window
_ROPE_FLOPS = 3 * RELEASE.rope_dim


def _width(rounding: Rounding) -> int:
    return RELEASE.index_head_dim if rounding is Rounding.INDEX else RELEASE.head_dim


def _frequencies(draw: Draw, rounding: Rounding) -> Tensor:
    table = window_frequencies if rounding is Rounding.WINDOW else compressed_frequencies
    return table(RELEASE).to(draw.device)


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Case):
    op = "rms_norm"
    per_token = ("x",)

    tokens: int
    width: int
    extreme: bool = False

    @property
    def token_count(self) -> int:
        return self.tokens

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP16}

    @property
    def work(self) -> Work:
        return Work(self.tokens * self.width * (FP32_BYTES + FP16_BYTES), 4 * self.tokens * self.width)

    def operands(self, draw: Draw) -> Operands:
        x = draw.normal(self.tokens, self.width) * draw.magnitudes(self.tokens, self.extreme)[:, None]
        return {"x": x, "norm": draw.norm(self.width)}


@dataclass(frozen=True, kw_only=True)
class _RowsCase(Case):
    tokens: Tokens

    @property
    def token_count(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, kw_only=True)
class Rotate(_RowsCase):
    op = "rotate"
    per_token = ("x", "rows")

    heads: int
    rounding: Rounding = Rounding.NONE

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP16 if self.rounding is Rounding.NONE else ROUNDED[self.rounding]}

    @property
    def work(self) -> Work:
        vectors = len(self.tokens) * self.heads
        return Work(vectors * _width(self.rounding) * (FP32_BYTES + FP16_BYTES), vectors * _ROPE_FLOPS)

    def operands(self, draw: Draw) -> Operands:
        x = draw.normal(len(self.tokens), self.heads, _width(self.rounding))
        frequencies = _frequencies(draw, self.rounding)
        return {"x": x, "rows": draw.rows(self.tokens), "frequencies": frequencies, "rounding": self.rounding}


@dataclass(frozen=True, kw_only=True)
class RoundTies(Rotate):
    """Rounds blocks that are full of ties. At position 0 RoPE turns nothing, so the result must be exact."""

    tokens: Tokens = at(0, 1)  # noqa: RUF009 (it is frozen)

    @property
    def name(self) -> str:
        return f"{super().name} ties"

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": EXACT}

    def operands(self, draw: Draw) -> Operands:
        block = ROUNDED[self.rounding].block
        blocks = self.heads * _width(self.rounding) // block
        # Sixteenths include every midpoint of E2M1, and many of E4M3. A planted 6 makes the drawn scale the true one.
        sixteenths = int(16 * E2M1_MAX)
        codes = draw.integers(-sixteenths, sixteenths + 1, blocks, block) / 16
        codes[::2, 0] = E2M1_MAX
        codes[1::4] = draw.normal(blocks, block)[1::4]
        codes[::17] = 0
        # From below every floor on the scale to above E4M3's largest, with each of E4M3's mantissas.
        scales = (1 + draw.integers(0, 8, blocks, 1) / 8) * draw.powers_of_two(-22, 12, blocks, 1)
        origin = torch.zeros(1, dtype=torch.int32, device=draw.device)
        x = (codes * scales).view(1, self.heads, -1)
        return super().operands(draw) | {"x": x, "rows": Rows(origin, origin.clone(), max_seq_len=1)}


@dataclass(frozen=True, kw_only=True)
class StoreRows(_RowsCase):
    op = "store_rows"
    per_token: ClassVar[tuple[str, ...]] = ("x", "rows")

    rounding: Rounding
    ratio: int = 1
    capacity: int = _RING_ROWS
    one_ring: bool = False  # for all slots, as in a long prefill
    extreme: bool = False
    packed: bool = False

    @property
    def rules(self) -> dict[str, Rule]:
        return {"cache": ROUNDED[self.rounding]}

    @property
    def work(self) -> Work:
        stored, width = len(self.tokens) // self.ratio, _width(self.rounding)
        return Work(stored * width * (FP32_BYTES + FP16_BYTES), stored * (4 * width + _ROPE_FLOPS))

    def operands(self, draw: Draw) -> Operands:
        count, width, slots = len(self.tokens), _width(self.rounding), self.tokens.slot_count
        entries, dtype = (packed_bytes(width, self.rounding), torch.uint8) if self.packed else (width, torch.float16)
        cache = draw.unwritten(1 if self.one_ring else slots, self.capacity, entries, dtype=dtype)
        return {
            "cache": cache.expand(slots, -1, -1),
            "x": draw.normal(count, width) * draw.magnitudes(count, self.extreme)[:, None],
            "norm": draw.norm(width),
            "rows": draw.rows(self.tokens),
            "ratio": self.ratio,
            "frequencies": _frequencies(draw, self.rounding),
            "rounding": self.rounding,
        }


@dataclass(frozen=True, kw_only=True)
class StoreAndNorm(StoreRows):
    op = "store_and_norm"
    per_token = (*StoreRows.per_token, "other")

    width: int = RELEASE.query_rank

    @property
    def _norm(self) -> RmsNorm:
        return RmsNorm(tokens=len(self.tokens), width=self.width, extreme=self.extreme)

    @property
    def rules(self) -> dict[str, Rule]:
        return super().rules | self._norm.rules

    @property
    def work(self) -> Work:
        storing, norming = super().work, self._norm.work
        return Work(storing.moved_bytes + norming.moved_bytes, storing.flops + norming.flops)

    def operands(self, draw: Draw) -> Operands:
        other = self._norm.operands(draw)
        return super().operands(draw) | {"other": other["x"], "other_norm": other["norm"]}


@dataclass(frozen=True, kw_only=True)
class PoolPairs(_RowsCase):
    op = "pool_pairs"
    per_token = ("values", "gates", "rows")

    extreme: bool = False

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP32, "waiting": EXACT}

    @property
    def work(self) -> Work:
        values = len(self.tokens) * RELEASE.head_dim
        return Work(3 * values * FP32_BYTES, 4 * values)

    def operands(self, draw: Draw) -> Operands:
        shape, slots, rows = (len(self.tokens), RELEASE.head_dim), self.tokens.slot_count, draw.rows(self.tokens)
        starts_a_run = (rows.slots != rows.slots.roll(1)) | (draw.arange(len(rows)) == 0)
        partners = ((rows.positions - 1) % WAITING_ROWS).where(starts_a_run & (rows.positions % 2 == 1), -1)
        unread = ~draw.marks(slots, WAITING_ROWS, rows.slots, partners[:, None])
        waiting = draw.normal(slots, WAITING_ROWS, 2, RELEASE.head_dim).masked_fill_(unread[..., None, None], torch.nan)
        return {
            "values": draw.normal(*shape) * draw.magnitudes(len(rows), self.extreme)[:, None],
            "gates": draw.normal(*shape, std=100 if self.extreme else 1),
            "rows": rows,
            "waiting": waiting,
        }


_STORED = ((Rounding.WINDOW, 1), (Rounding.LATENT, 1), (Rounding.LATENT, 2), (Rounding.INDEX, 1), (Rounding.INDEX, 2))

CASES: list[Case] = [
    RmsNorm(tokens=5, width=288, extreme=True, cost=Cost.QUICK),
    *(RmsNorm(tokens=67, width=width, extreme=True) for width in (32, 128, 512, 1280, 5120)),
    *(RmsNorm(tokens=tokens, width=RELEASE.query_rank, cost=release_cost(tokens), timed=True) for tokens in TIMED),
    *(Rotate(tokens=MIXED_DECODE, heads=3, rounding=rounding, cost=Cost.QUICK) for rounding in Rounding),
    *(Rotate(tokens=MIXED_PREFILL, heads=5, rounding=rounding) for rounding in Rounding),
    *(Rotate(tokens=LAST_DECODE, heads=RELEASE.heads, rounding=rounding) for rounding in Rounding),
    *(RoundTies(heads=63, rounding=rounding, cost=Cost.QUICK) for rounding in ROUNDED),
    *(
        Rotate(
            tokens=at(CHUNK, tokens),
            heads=RELEASE.index_heads,
            rounding=Rounding.INDEX,
            cost=release_cost(tokens),
            timed=True,
        )
        for tokens in TIMED
    ),
    *(
        case
        for rounding, ratio in _STORED
        for case in (
            StoreRows(tokens=MIXED_DECODE, rounding=rounding, ratio=ratio, cost=Cost.QUICK),
            StoreRows(tokens=MIXED_PREFILL, rounding=rounding, ratio=ratio, capacity=41, extreme=True),
            StoreRows(tokens=LAST_DECODE, rounding=rounding, ratio=ratio, capacity=1000),
        )
    ),
    *(
        StoreRows(tokens=tokens, rounding=rounding, ratio=ratio, extreme=True, packed=True, cost=cost)
        for rounding, ratio in ((Rounding.LATENT, 1), (Rounding.INDEX, 2))
        for tokens, cost in ((MIXED_DECODE, Cost.QUICK), (MIXED_PREFILL, Cost.SHIM))
    ),
    StoreRows(tokens=at(0, 1), rounding=Rounding.LATENT, ratio=2),  # completes no pair
    StoreRows(tokens=at(1000, 200, slot=2), rounding=Rounding.WINDOW, capacity=327, one_ring=True),
    *(
        StoreRows(tokens=at(1, tokens), rounding=rounding, capacity=tokens + 1, cost=release_cost(tokens), timed=True)
        for rounding in ROUNDED
        for tokens in TIMED[1::2]
    ),
    StoreAndNorm(tokens=MIXED_DECODE, rounding=Rounding.WINDOW, width=288, extreme=True, cost=Cost.QUICK),
    StoreAndNorm(tokens=MIXED_PREFILL, rounding=Rounding.LATENT, ratio=2, width=2336, packed=True),
    *(
        StoreAndNorm(
            tokens=at(1, tokens), rounding=Rounding.WINDOW, capacity=tokens + 1, cost=release_cost(tokens), timed=True
        )
        for tokens in TIMED[1::2]
    ),
    *(PoolPairs(tokens=tokens, cost=Cost.QUICK) for tokens in (MIXED_DECODE, at(7, 20))),
    *(PoolPairs(tokens=tokens, extreme=True) for tokens in (MIXED_PREFILL, LAST_DECODE)),
    # Round the ring's size, where the last tokens overwrite the place of the first one's partner.
    *(
        PoolPairs(tokens=at(start, count))
        for start in (0, 1)
        for count in (1, 2, *range(WAITING_ROWS - 1, WAITING_ROWS + 2))
    ),
    *(PoolPairs(tokens=at(CHUNK + 1, tokens), cost=release_cost(tokens), timed=True) for tokens in TIMED),
    PoolPairs(tokens=BATCH, in_round=True),
    StoreRows(tokens=BATCH, rounding=Rounding.LATENT, ratio=2, packed=True, in_round=True),
]
