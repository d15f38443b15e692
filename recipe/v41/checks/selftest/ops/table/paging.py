"""Cases for the ops on the host pool. The pool lies on the device here; `v41 bench kv` has it on the host."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import EXACT, Rule
from v41.checks.selftest.ops.table.sizes import BATCH, CHUNK, DECODE, MIXED_DECODE
from v41.checks.selftest.ops.tokens import Tokens, at, ending
from v41.memory.kv.pages import pages_for
from v41.ops.interface import Ops
from v41.ops.operands import PAGE_TOKENS, SEQUENCE_ROWS, HotLatents, PagedPool, Rounding, RowCache, Strip, packed_bytes

_LATENT_BYTES = packed_bytes(RELEASE.head_dim, Rounding.LATENT)
_KEY_BYTES = packed_bytes(RELEASE.index_head_dim, Rounding.INDEX)
_SPARE_PAGES = 3


def _noise(draw: Draw, *shape: int) -> Tensor:
    *leading, nbytes = shape
    return draw.integers(-(2**62), 2**62, *leading, -(-nbytes // 8)).view(torch.uint8)[..., :nbytes].contiguous()


def _pool(draw: Draw, slots: int, length: int, page_bytes: int) -> PagedPool:
    count = slots * pages_for(length)
    pages = draw.permutation(count + _SPARE_PAGES)[:count].int().view(slots, -1)
    out_of_bounds = torch.zeros(1, dtype=torch.int32, device=draw.device)
    return PagedPool(_noise(draw, count + _SPARE_PAGES, page_bytes), pages, out_of_bounds)


@dataclass(frozen=True, kw_only=True)
class MoveRows(Case):
    op = "move_rows"
    per_token = ()

    positions: range
    outward: bool = False
    row_bytes: tuple[int, ...] = (_LATENT_BYTES, _KEY_BYTES)  # the first kind of row is in a ring
    ring_pages: int = 2
    shifted: bool = False  # each position comes from the device, as in a round, and the second slot's are one later
    short_of: str = ""  # "table", "pool" or "memory"

    @property
    def token_count(self) -> int:
        return 1 if self.shifted else SEQUENCE_ROWS + 1  # only shifted cases are replayed, and no token runs alone

    @property
    def rules(self) -> dict[str, Rule]:
        return {"pool.memory" if self.outward else "memory": EXACT, "pool.out_of_bounds": EXACT}

    @property
    def work(self) -> Work:
        return Work(2 * sum(len(self.positions) // ratio * sum(self.row_bytes) for ratio in (2, 1)), 0)

    def operands(self, draw: Draw) -> Operands:
        tokens = at(self.positions.start, len(self.positions))
        if self.shifted:
            tokens = at(self.positions.start + 1, len(self.positions), slot=1) + tokens
        strips, memory_bytes, page_bytes = [], 0, 0
        for ratio in (2, 1):
            for kind, row_bytes in enumerate(self.row_bytes):
                page_rows = PAGE_TOKENS // ratio
                capacity = page_rows * (pages_for(tokens.max_seq_len) if kind else self.ring_pages)
                strips.append(Strip(memory_bytes, capacity, row_bytes, ratio, page_bytes))
                memory_bytes += capacity * row_bytes
                page_bytes += page_rows * row_bytes
        pool = _pool(draw, tokens.slot_count, tokens.max_seq_len, page_bytes)
        if self.short_of == "table":
            pool = replace(pool, pages=pool.pages[:, :-1].contiguous())
        elif self.short_of == "pool":
            pool.pages[0, -2], pool.pages[0, -1] = -1, len(pool.memory)
        elif self.short_of == "memory":
            memory_bytes -= PAGE_TOKENS * self.row_bytes[-1]
        return {
            "memory": _noise(draw, tokens.slot_count, memory_bytes),
            "strips": torch.tensor(strips, device=draw.device),
            "pool": pool,
            "positions": range(1) if self.shifted else self.positions,
            "origins": draw.rows(tokens) if self.shifted else None,
            "outward": self.outward,
        }


@dataclass(frozen=True, kw_only=True)
class GatherLatents(Case):
    """Gathers twice, the second time from the cache that the first left, as any row may win a line.

    A timed case has a line for each row, so its cache is checked too. All but its first call find their rows there.
    """

    op = "gather_latents"
    per_token = ("indices", "rows", "out")

    tokens: Tokens
    ratio: int = 1
    top_k: int = RELEASE.index_top_k
    hot: int = PAGE_TOKENS
    lines: int = 101
    then_without_pool: bool = False  # needs a line for each row

    @property
    def token_count(self) -> int:
        return len(self.tokens)

    @property
    def rules(self) -> dict[str, Rule]:
        cache = ("latents.older.rows", "latents.older.tags", "latents.older.lookups") if self.timed else ()
        return dict.fromkeys(("out", *cache), EXACT)

    @property
    def work(self) -> Work:
        return Work(2 * len(self.tokens) * self.top_k * _LATENT_BYTES, 0)

    def operands(self, draw: Draw) -> Operands:
        rows, slots, length = draw.rows(self.tokens), self.tokens.slot_count, self.tokens.max_seq_len
        page_bytes = PAGE_TOKENS // self.ratio * (_KEY_BYTES + _LATENT_BYTES)
        cache = RowCache(
            _noise(draw, self.lines, _LATENT_BYTES),
            torch.full((self.lines,), -1, dtype=torch.int32, device=draw.device),
            torch.zeros(2, dtype=torch.int64, device=draw.device),
        )
        ring = _noise(draw, slots, pages_for(self.hot + SEQUENCE_ROWS) * PAGE_TOKENS // self.ratio, _LATENT_BYTES)
        pool, page_offset = _pool(draw, slots, length, page_bytes), PAGE_TOKENS // self.ratio * _KEY_BYTES
        return {
            "latents": HotLatents(ring, self.hot // self.ratio, cache, pool, page_offset),
            "indices": draw.subsets((rows.positions + 1) // self.ratio, length // self.ratio, self.top_k),
            "rows": rows,
            "ratio": self.ratio,
            "out": draw.unwritten(len(rows), self.top_k, _LATENT_BYTES, dtype=torch.uint8),
        }

    def copies(self, operands: Operands, count: int) -> list[Operands]:
        return [operands] * count

    def run(self, ops: Ops, operands: Operands) -> Any:
        if self.timed:
            return super().run(ops, operands)
        latents = operands["latents"]
        latents = replace(latents, older=RowCache(*(part.clone() for part in vars(latents.older).values())))
        super().run(ops, operands | {"latents": latents})
        if self.then_without_pool:
            latents = replace(latents, pool=replace(latents.pool, memory=torch.zeros_like(latents.pool.memory)))
        return super().run(ops, operands | {"latents": latents})


_EITHER = (False, True)
_DEPTH = 128 << 10

CASES: list[Case] = [
    *(MoveRows(positions=range(251, 531), outward=outward, cost=Cost.QUICK) for outward in _EITHER),
    MoveRows(positions=range(510, 516), outward=True, shifted=True, cost=Cost.QUICK),
    *(MoveRows(positions=range(start, start + 1), outward=True, shifted=True) for start in (0, 255, 256)),
    *(MoveRows(positions=range(7, 519), outward=outward, row_bytes=(6, 1024)) for outward in _EITHER),
    *(
        MoveRows(positions=range(300, 800), outward=outward, short_of=what)
        for outward in _EITHER
        for what in ("table", "pool", "memory")
    ),
    MoveRows(positions=range(5, 5)),
    MoveRows(positions=range(CHUNK, 2 * CHUNK), outward=True, ring_pages=64, cost=Cost.GPU, timed=True),
    *(GatherLatents(tokens=MIXED_DECODE, ratio=ratio, top_k=40, lines=7, cost=Cost.QUICK) for ratio in (1, 2)),
    *(
        GatherLatents(tokens=at(2000, SEQUENCE_ROWS), ratio=ratio, lines=2048, then_without_pool=True)
        for ratio in (1, 2)
    ),
    GatherLatents(tokens=BATCH, top_k=40, lines=7, in_round=True),
    *(GatherLatents(tokens=at(start, SEQUENCE_ROWS), hot=300) for start in (0, 298, 1021)),
    *(
        GatherLatents(tokens=ending(_DEPTH, count), hot=32768, lines=_DEPTH, cost=Cost.GPU, timed=True)
        for count in DECODE
    ),
]
