"""Estimates the release's speed on any box of V100s, by scaling the projection. docs/hardware.md states the method."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from v41.checkpoint.synth import RELEASE
from v41.checks.bench.speed import projection
from v41.checks.bench.speed.projection import Projection, Range, first_token_seconds, link_seconds, seconds_for, times
from v41.checks.bench.speed.result import GIGA, MS_PER_SECOND, Prefill, Result, read_results
from v41.engine.plan.planner import Plan

_MISSES = {0.05: 583, 0.15: 325, 0.3: 156, 0.45: 75.6, 0.6: 35.5, 0.75: 16.1, 0.85: 8.04, 0.95: 2.23}
"""Misses in a round of six rows, by residency, from `v41 bench cache --rounds 2000 --resident F`."""

_ROUND_EXPERTS = 22.2 * RELEASE.layers  # the distinct experts that six rows pick
_REAL_MISSES = Range(1, 1.6)  # over those counts: a real trace has a third more, and the rehearsal 1.6 times as many

# The share of a rank's kernel time at TP 4 that is spent on split weights, heads or tokens, from the measured profiles.
_SPLIT_IN_ROUNDS, _SPLIT_IN_FOLLOW_UPS, _SPLIT_IN_PROMPTS = 0.5, 0.72, 0.9
_ONE_ROW_KERNELS = 0.6  # of a round of six rows: a quarter of its experts, and no drafter (assumed)
_ONE_ROW_MISSES = Range(1 / 6, 6 / 22.2)  # if no missed expert is picked twice; if it is picked as often as any
_SHORT_CHUNK_EXPONENT = 0.2  # a token costs 1.3 times as much in a chunk of 2,048 as in one of 8,192 (assumed)

_PCIE_COLLECTIVE_SECONDS = Range(30.8e-6, 64e-6)  # other ports' all-reduce over PCIe: their own kernel; NCCL
_PCIE_PEER_BYTES = Range(3 * GIGA, 11 * GIGA)  # through RAM; between two Gen3 x16 slots (assumed)
_NVLINKED_CARDS = 4  # on a board; of more, some pairs have no link

# The share of the cold experts that 512 new tokens pick, by residency: another project's count, and ours.
_FOLLOW_UP_PICKS = {0: 0.75, 0.85: 0.071}
_FOLLOW_UP_TOKENS = 512
_MEASURED_CHUNK = 8192


@dataclass(frozen=True)
class Wiring:
    """What a box's speed depends on beside its memory."""

    nvlink: bool = True
    uplink_bytes: Range = projection.UPLINK_BYTES  # a second, for all cards together
    disk_reads: Range = projection.DISK_READS  # a second


@dataclass(frozen=True)
class Setup:
    """What the speed depends on in a memory plan."""

    ranks: int
    resident: float
    expert_bytes: float = 8.6e6  # the mean of a whole expert
    drafts: bool = True
    chunk: int = _MEASURED_CHUNK
    engram_share: float = 0
    decoder_skip: bool = True
    max_model_len: int = RELEASE.context_length

    @classmethod
    def of(cls, plan: Plan) -> "Setup":
        return cls(
            ranks=len(plan.ranks),
            resident=plan.resident_expert_fraction,
            expert_bytes=sum(float(np.mean(rank.footprint.expert_bytes)) for rank in plan.ranks),
            drafts=bool(plan.ranks[0].footprint.drafter_bytes),
            chunk=plan.chunk,
            engram_share=plan.engram_share,
            decoder_skip=plan.inputs.switches.decoder_skip,
            max_model_len=plan.max_model_len,
        )


class Forecast:
    """One request's speed, on text that the server has not seen."""

    def __init__(self, setup: Setup, wiring: Wiring) -> None:
        self._setup, self._wiring, self._measured = setup, wiring, _measured()
        self._projection = Projection(self._measured)

    def tokens_per_second(self, tokens_a_round: float) -> Range:
        """The better of verifying all drafts and verifying none, as the server verifies only those that pay."""
        choices = [(1.0, False), *([(tokens_a_round, True)] if self._setup.drafts else [])]
        rates = [seconds_for(self.round_seconds(drafts), tokens) for tokens, drafts in choices]
        return Range(*map(max, zip(*rates, strict=True)))

    def round_seconds(self, drafts: bool = True) -> Range:
        round, miss, host = self._measured.round, self._measured.row("miss"), self._measured.row("host")
        assert round is not None and miss is not None and host is not None
        misses, scale = self._misses(), self._kernel_scale(_SPLIT_IN_ROUNDS)
        if not drafts:
            misses, scale = _product(misses, _ONE_ROW_MISSES), scale * _ONE_ROW_KERNELS
        lane = times(Range(1, projection.ISSUE_RATIO), miss.median / MS_PER_SECOND)
        collective, _ = self._links()
        return _total(
            times(self._projection.kernels(round.warm_ms / MS_PER_SECOND, round.work), scale),
            times(collective, round.work.collectives * (self._setup.ranks > 1)),
            times(Range(1, 2), host.median / MS_PER_SECOND),
            _product(misses, _total(lane, seconds_for(self._wiring.uplink_bytes, self._setup.expert_bytes))),
            self._disk(round.engram_rows * (1 if drafts else _ONE_ROW_MISSES.low)),
        )

    def follow_up_seconds(self) -> Range:
        """To the first token, when 512 tokens are added to a cached conversation."""
        prefill = next(each for each in self._measured.prefills if each.tokens == _FOLLOW_UP_TOKENS)
        picked = float(np.interp(self._setup.resident, [*_FOLLOW_UP_PICKS], [*_FOLLOW_UP_PICKS.values()]))
        chunks = math.ceil(prefill.tokens / self._setup.chunk)
        seconds = self._prefill(prefill, chunks, picked * chunks, work=1)
        # So short a pass is bound by Python's launches, which no card makes faster.
        return Range(*(max(end, prefill.own_seconds) for end in seconds))

    def prompt_seconds(self) -> dict[int, Range]:
        """To the first token of a new prompt, by its length: the measured lengths that the context allows."""
        setup, seconds = self._setup, {}
        for prefill in self._measured.prefills:
            if prefill.follows or prefill.tokens > setup.max_model_len:
                continue
            chunks = math.ceil(prefill.tokens / setup.chunk)
            # Each chunk streams the cold experts of the layers that it runs: with the skip, half, but for the last.
            sweeps = (chunks + 1) / 2 if setup.decoder_skip else chunks
            shortening = max(1, min(prefill.chunk, prefill.tokens) / setup.chunk)
            work = shortening**_SHORT_CHUNK_EXPONENT * (1 if setup.decoder_skip else 2)
            seconds[prefill.tokens] = self._prefill(prefill, chunks, sweeps, work)
        return seconds

    def _prefill(self, prefill: Prefill, chunks: int, sweeps: float, work: float) -> Range:
        """`sweeps` is how often it copies all cold experts, and `work` scales the measured pass."""
        assert prefill.gpu_seconds is not None
        setup, (_, link_bytes) = self._setup, self._links()
        cold_bytes = (1 - setup.resident) * RELEASE.layers * RELEASE.experts * setup.expert_bytes
        received = (1 - 1 / setup.ranks) / (1 - 1 / self._measured.ranks)  # over the measured pass's bytes
        received *= 1 if setup.decoder_skip or prefill.follows else 2
        scale = self._kernel_scale(_SPLIT_IN_FOLLOW_UPS if prefill.follows else _SPLIT_IN_PROMPTS)
        return first_token_seconds(
            kernels=times(self._projection.prefill_kernels(prefill), work * scale),
            links=times(link_seconds(link_bytes, prefill.work), received),
            uplink=seconds_for(self._wiring.uplink_bytes, sweeps * cold_bytes),
            host=Range(0, work * max(0, prefill.own_seconds - prefill.gpu_seconds)),
            disk=self._disk(prefill.disk_reads),
            chunks=chunks,
        )

    def _misses(self) -> Range:
        """In a round of six rows. Between the counted points, the misses for each cold expert fall exponentially."""
        cold = 1 - self._setup.resident
        rates = {0.0: _ROUND_EXPERTS} | {resident: count / (1 - resident) for resident, count in _MISSES.items()}
        rate = math.exp(np.interp(self._setup.resident, [*rates], np.log([*rates.values()])))
        return Range(*(cold * min(end, _ROUND_EXPERTS) for end in times(_REAL_MISSES, rate)))

    def _links(self) -> tuple[Range, Range]:
        """The seconds of a round's collective, and a prefill's bytes a second."""
        if not self._wiring.nvlink:
            return _PCIE_COLLECTIVE_SECONDS, _PCIE_PEER_BYTES
        if self._setup.ranks <= _NVLINKED_CARDS:
            return projection.COLLECTIVE_SECONDS, projection.NVLINK_BYTES
        return (
            Range(projection.COLLECTIVE_SECONDS.high, _PCIE_COLLECTIVE_SECONDS.high),
            Range(_PCIE_PEER_BYTES.high, projection.NVLINK_BYTES.high),
        )

    def _kernel_scale(self, split_share: float) -> float:
        return 1 - split_share + split_share * self._measured.ranks / self._setup.ranks

    def _disk(self, rows_of_a_rank: float) -> Range:
        rows = self._measured.ranks * rows_of_a_rank * (1 - self._setup.engram_share)
        return seconds_for(self._wiring.disk_reads, rows)


@cache
def _measured() -> Result:
    return read_results([projection.STORED])


def _total(*terms: Range) -> Range:
    return Range(*map(sum, zip(*terms, strict=True)))


def _product(left: Range, right: Range) -> Range:
    return Range(left.low * right.low, left.high * right.high)
