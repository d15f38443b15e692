"""Estimates the reference box's times from a measurement on another card. docs/performance.md states the method.

Nothing here was fitted. Rates are other projects' figures for V100s, or assumptions that say so.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from v41.checkpoint.synth import RELEASE
from v41.checks.bench.cache.replay import BASELINE_RESIDENT
from v41.checks.bench.speed.result import GIGA, MS_PER_SECOND, TERA, Prefill, Result, RoundDetails, Work
from v41.checks.validate import published
from v41.errors import InputError
from v41.model.step import skipping_pass
from v41.ops.cuda.cublas import CALL_TOKENS

STORED = Path(__file__).with_name("measured.json")


class Range(NamedTuple):
    low: float
    high: float


_HOPPERS = ("H100", "H200", "H800")
ISSUE_RATIO = 2.1  # a V100's time over Hopper's, where instructions bound it (est.)
_HBM_BYTES = Range(290 * GIGA, 879 * GIGA)  # the slowest of the tuned IQ GEMVs; a plain read
_FLOPS = Range(33 * TERA, 94.4 * TERA)  # the slowest of the tuned IQ GEMMs; cuBLAS
UPLINK_BYTES = Range(12.2 * GIGA, 12.9 * GIGA)
NVLINK_BYTES = Range(40 * GIGA, 120 * GIGA)  # from one peer at a time; from three at once (est.)
COLLECTIVE_SECONDS = Range(0, 5.3e-6)  # beyond the launch that stood in for it
_HOST_SECONDS = Range(1e-3, 2e-3)  # our target; the best V100 port
DISK_READS = Range(90e3, 500e3)  # reads a second: another port's cold rows; a good NVMe disk (assumed)

TOKENS_A_ROUND = {"code": 4.7, "prose": 2.17}
"""Another project's figures, for greedy replies with the same weights and drafter."""

_WITH_AND_WITHOUT_CUBLAS = "prefill.gpu", "prefill.gpu.no_cublas"
_CHUNK_OF_1277 = 8192
_EXPERT_BYTES = 8.6e6  # the release's mean


@dataclass(frozen=True)
class Estimate:
    name: str
    unit: str
    total: Range
    terms: dict[str, Range]  # in a prefill they overlap
    published: float | None = None  # by #1277's authors

    @property
    def verdict(self) -> str:
        if self.published is None:
            return ""
        if self.published > self.total.high:
            return f"{self.published / self.total.high - 1:.0%} above the range"
        return (
            f"{1 - self.published / self.total.low:.0%} below the range"
            if self.published < self.total.low
            else "within"
        )


def inputs_of(result: Result) -> Result:
    """The parts that a projection uses."""
    rows = [row for row in result.rows if row.name in ("miss", "host", *_WITH_AND_WITHOUT_CUBLAS)]
    return result.model_copy(update={"rows": rows, "launches": None, "breakdowns": {}, "failed": {}, "peer": {}})


class Projection:
    def __init__(self, result: Result, disk_reads: Range = DISK_READS) -> None:
        self._on_volta = "V100" in result.card
        if result.ceilings is None or (result.round is None and not result.prefills):
            raise InputError("the measurement has no round and no prefill; make one with `v41 bench speed --json`")
        if not self._on_volta and not any(name in result.card for name in _HOPPERS):
            raise InputError(f"the measurement is from {result.card}; the method scales only Hopper's or a V100's")
        if result.multiprocessors is not None:
            raise InputError(f"the measurement is from {result.hardware}; the method scales only a whole card's")
        self._result, self._ceilings, self._disk_reads = result, result.ceilings, disk_reads
        self._prefills = sorted((each for each in result.prefills if each.gpu_seconds), key=lambda each: each.tokens)

    def ours(self) -> Iterator[Estimate]:
        ranks = self._result.ranks
        if (round := self._result.round) is not None:
            yield from self._rounds(round, round.fresh_misses, ranks * round.miss_bytes)
        for prefill in self._prefills:
            yield self._first_token(prefill, 1, ranks * prefill.inward_bytes, prefill.chunk)

    def tokens_per_second(self) -> dict[str, Range]:
        """One request's speed on fresh text, by the kind of text. It is empty if no round was measured."""
        if (round := self._result.round) is None:
            return {}
        _, fresh = self._rounds(round, round.fresh_misses, self._result.ranks * round.miss_bytes)
        return {text: seconds_for(fresh.total, MS_PER_SECOND * tokens) for text, tokens in TOKENS_A_ROUND.items()}

    def of_1277(self) -> Iterator[Estimate]:
        """Estimates for our kernels in #1277's setup: its misses, no decoder skip, and cold experts in each chunk."""
        if (round := self._result.round) is not None:
            known = published.REPEATED_MS_A_ROUND, published.FRESH_MS_A_ROUND
            yield from self._rounds(round, published.FRESH_MISSES_A_ROUND, _EXPERT_BYTES, known)
        cold_bytes = (1 - BASELINE_RESIDENT) * RELEASE.layers * RELEASE.experts * _EXPERT_BYTES
        for prefill in self._prefills:
            if (seconds := published.TTFT_SECONDS.get(prefill.tokens)) is not None:
                tokens = prefill.tokens
                passes = (skipping_pass(RELEASE, chunk, tokens - 1) for chunk in _chunks(tokens, prefill.chunk))
                work = tokens * RELEASE.layers / sum(tail.full for tails in passes for tail in tails)
                streamed = len(_chunks(tokens, _CHUNK_OF_1277)) * cold_bytes
                yield self._first_token(prefill, work, streamed, _CHUNK_OF_1277, seconds)

    def _rounds(
        self, round: RoundDetails, misses: float, miss_bytes: float, known: tuple[float | None, ...] = (None, None)
    ) -> Iterator[Estimate]:
        host, miss = self._result.row("host"), self._result.row("miss")
        beyond_wire = 0 if miss is None else max(0, miss.median) / MS_PER_SECOND
        warm = {
            "kernels": self.kernels(round.warm_ms / MS_PER_SECOND, round.work),
            "NVLink": times(COLLECTIVE_SECONDS, round.work.collectives),
            "host": _HOST_SECONDS if host is None else times(Range(1, 2), host.median / MS_PER_SECOND),
        }
        fresh = warm | {
            "uplink": seconds_for(UPLINK_BYTES, misses * miss_bytes),
            "lane": times(Range(1, ISSUE_RATIO), misses * beyond_wire),
            "disk": seconds_for(self._disk_reads, self._result.ranks * round.engram_rows),
        }
        names = "a warm round", f"a round on fresh text, with {misses:.1f} misses"
        for name, terms, theirs in zip(names, (warm, fresh), known, strict=True):
            in_ms = {term: times(seconds, MS_PER_SECOND) for term, seconds in terms.items()}
            yield Estimate(name, "ms", Range(*map(sum, zip(*in_ms.values(), strict=True))), in_ms, theirs)

    def _first_token(
        self, prefill: Prefill, work: float, uplink_bytes: float, chunk: int, theirs: float | None = None
    ) -> Estimate:
        """Estimates a first token for `work` times the measured work."""
        assert prefill.gpu_seconds is not None
        kernels = times(self.prefill_kernels(prefill), work)
        nvlink = times(link_seconds(NVLINK_BYTES, prefill.work), work)
        uplink = seconds_for(UPLINK_BYTES, uplink_bytes)
        disk = seconds_for(self._disk_reads, self._result.ranks * prefill.disk_reads)
        host = Range(0, work * max(0, prefill.own_seconds - prefill.gpu_seconds))
        low, high = first_token_seconds(kernels, nvlink, uplink, host, disk, len(_chunks(prefill.tokens, chunk)))
        total = Range(max(low, prefill.own_seconds), max(high, prefill.own_seconds))  # no V100 box is faster
        name = f"first token after {prefill.tokens:,} {'new ' * prefill.follows}tokens"
        terms = {"kernels": kernels, "NVLink": nvlink, "host": host, "uplink": uplink, "disk": disk}
        return Estimate(name, "s", total, terms, theirs)

    def prefill_kernels(self, prefill: Prefill) -> Range:
        """Leaves out what cuBLAS gained on Hopper, where it has instructions that a V100 lacks."""
        assert prefill.gpu_seconds is not None
        seconds, (usual, without) = prefill.gpu_seconds, map(self._result.row, _WITH_AND_WITHOUT_CUBLAS)
        if usual and without and prefill.tokens >= CALL_TOKENS and not self._on_volta:
            seconds *= without.median / usual.median
        return self.kernels(seconds, prefill.work)

    def kernels(self, seconds: float, work: Work) -> Range:
        """Scales kernel time to a V100. At best products hide behind other instructions; at worst they add to them."""
        if self._on_volta:
            return Range(seconds, seconds)
        products = Range(*map(max, seconds_for(_HBM_BYTES, work.weight_bytes), seconds_for(_FLOPS, work.flops)))
        rest = max(0, seconds - self._ceilings.least_seconds(work.weight_bytes, work.flops))
        return Range(max(ISSUE_RATIO * seconds, products.low), products.high + ISSUE_RATIO * rest)


def first_token_seconds(kernels: Range, links: Range, uplink: Range, host: Range, disk: Range, chunks: int) -> Range:
    """Joins a prefill's terms. At best the uplink runs beside the kernels. Only the first chunk's reads never do."""
    overlapping = max(kernels.low + links.low, uplink.low)
    in_turn = kernels.high + links.high + uplink.high + host.high
    return Range(
        *(d / chunks + max(rest, d - d / chunks) for d, rest in zip(disk, (overlapping, in_turn), strict=True))
    )


def link_seconds(rate: Range, work: Work) -> Range:
    """What a prefill's collectives add to its kernels. At best, those that run beside kernels add nothing."""
    return Range((work.received_bytes - work.overlapped_bytes) / rate.high, work.received_bytes / rate.low)


def _chunks(tokens: int, chunk: int) -> list[range]:
    return [range(start, min(start + chunk, tokens)) for start in range(0, tokens, chunk)]


def seconds_for(rate: Range, amount: float) -> Range:
    return Range(amount / rate.high, amount / rate.low)


def times(each: Range, factor: float) -> Range:
    return Range(factor * each.low, factor * each.high)
