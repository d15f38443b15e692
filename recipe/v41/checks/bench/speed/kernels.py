"""The rows that time kernels by themselves, put together from op cases so that they cover what llama.cpp's do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import cast

from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.checkpoint.synth import RELEASE
from v41.checks.bench.ops import Timing, time_case
from v41.checks.bench.speed.result import GIGA, US_PER_SECOND, Ceilings, Row
from v41.checks.selftest.ops.case import Case, Cost, Operands
from v41.checks.selftest.ops.rig import Rig
from v41.checks.selftest.ops.table.experts import ExpertsDown, ExpertsUp, Picks, Route, SortPicks, TileDown, TileUp
from v41.checks.selftest.ops.table.matrices import Linear
from v41.checks.selftest.ops.table.sizes import RANKS
from v41.memory.experts.staging import TILE_EXPERTS
from v41.ops.cuda.moe import MoeOps
from v41.ops.interface import Ops
from v41.ops.operands import SEQUENCE_ROWS

# llama.cpp's µs on an H200, and our target. In a prefill the target is the same for every type.
_DECODE = {Type.IQ1_M: (93, 62), Type.IQ2_XXS: (92, 61), Type.IQ2_XS: (100, 66)}
_PREFILL = {1024: (2594, 1730), 8192: (8612, 6600)}
_DENSE = {(8192, 1280): 11.5, (5120, 2048): 9.4}
_HEAD_PERCENT = 60


class _RoutedUp(ExpertsUp):
    shared_experts = 0

    def run(self, ops: Ops, operands: Operands) -> Tensor:
        return cast(MoeOps, ops).routed_up(operands["x"], operands["routing"], operands["experts"].routed)


class _RoutedDown(ExpertsDown):
    shared_experts = 0

    def run(self, ops: Ops, operands: Operands) -> Tensor:
        hidden, routed = operands["hidden"], operands["experts"].routed
        outputs = ops.workspace.take((len(hidden), routed.layout.down.rows), ops.accum_dtype)
        return cast(MoeOps, ops).routed_down(hidden, operands["routing"], routed, outputs)


@dataclass(frozen=True)
class _Sum:
    """A weighted sum of op cases' timings."""

    terms: Sequence[tuple[float, Timing]]

    @property
    def us(self) -> float:
        return sum(factor * timing.median_us for factor, timing in self.terms)

    def row(self, ceilings: Ceilings, name: str, label: str, baseline: str, target: float, note: str = "") -> Row:
        moved = sum(factor * timing.bytes for factor, timing in self.terms)
        flops = sum(factor * timing.flops for factor, timing in self.terms)
        return Row(
            name=name,
            label=label,
            unit="µs",
            median=self.us,
            spread=sum(factor * timing.spread_us for factor, timing in self.terms),
            samples=min(timing.samples for _, timing in self.terms),
            baseline=baseline,
            target=target,
            roofline_share=US_PER_SECOND * ceilings.least_seconds(moved, flops) / self.us,
            note=note,
        )


class KernelRows:
    def __init__(self, rig: Rig, ceilings: Ceilings) -> None:
        self._ceilings = ceilings

        @cache
        def timed(case: Case) -> Timing:
            return time_case(case, rig)

        self._timed = timed

    def decode_experts(self) -> Iterator[Row]:
        """Times a round's experts. llama.cpp's figure has no shared expert, so ours shows it only in the note."""
        rows = SEQUENCE_ROWS
        route = self._timed(Route(tokens=rows, timed=True))
        for type, (peer, target) in _DECODE.items():
            routed_up, routed_down, up, down = (
                self._timed(kind(type=type, tokens=rows, picks=Picks.DISJOINT, cost=Cost.GPU, timed=True))
                for kind in (_RoutedUp, _RoutedDown, ExpertsUp, ExpertsDown)
            )
            yield _Sum([(1, route), (1, routed_up), (1, routed_down)]).row(
                self._ceilings,
                f"experts.{rows}.{type.name}",
                f"routed experts of a layer, {rows} rows, {type.name}",
                f"llama.cpp {peer} µs",
                target,
                f"route {route.median_us:.1f}, up {routed_up.median_us:.1f}, down {routed_down.median_us:.1f}; "
                f"{route.median_us + up.median_us + down.median_us:.1f} µs with the shared expert",
            )

    def prefill_experts(self) -> Iterator[Row]:
        tiles = RELEASE.experts / TILE_EXPERTS
        for tokens, (peer, target) in _PREFILL.items():
            route, sort = (self._timed(kind(tokens=tokens, cost=Cost.GPU, timed=True)) for kind in (Route, SortPicks))
            for type in _DECODE:
                up, down = (
                    self._timed(kind(type=type, tokens=tokens, cost=Cost.GPU, timed=True))
                    for kind in (TileUp, TileDown)
                )
                yield _Sum([(1, route), (1, sort), (tiles, up), (tiles, down)]).row(
                    self._ceilings,
                    f"experts.{tokens}.{type.name}",
                    f"routed experts of a layer, {tokens:,} tokens, {type.name}",
                    f"llama.cpp {peer:,} µs at best",
                    target,
                    f"route and sort {route.median_us + sort.median_us:,.0f} µs, up {tiles * up.median_us:,.0f}, "
                    f"down {tiles * down.median_us:,.0f}",
                )

    def dense(self) -> Iterator[Row]:
        for (rows, columns), peer in _DENSE.items():
            yield _Sum([(1, self._linear(Type.Q8_0, rows, columns))]).row(
                self._ceilings,
                f"dense.{rows}x{columns}",
                f"dense Q8_0, {SEQUENCE_ROWS} rows, {rows} by {columns}",
                f"llama.cpp {peer} µs",
                peer,
            )
        head = self._linear(Type.Q5_K, RELEASE.vocab_size // RANKS, RELEASE.hidden_size)
        share = head.bytes / GIGA / self._ceilings.copy_gb_per_s * US_PER_SECOND / head.median_us
        yield Row(
            name="dense.head",
            label=f"the Q5_K head, {SEQUENCE_ROWS} rows, of the measured bandwidth",
            unit="%",
            median=100 * share,
            spread=100 * share * head.spread_us / head.median_us,
            samples=head.samples,
            target=_HEAD_PERCENT,
            at_least=True,
            roofline_share=share,
            note=f"{head.median_us:.1f} µs, {head.gb_per_s:,.0f} GB/s",
        )

    def _linear(self, type: Type, rows: int, columns: int) -> Timing:
        return self._timed(Linear(type=type, shape=(rows, columns), tokens=SEQUENCE_ROWS, cost=Cost.GPU, timed=True))
