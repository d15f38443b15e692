"""The rows that need the whole model: rounds, misses, follow-up turns and long prompts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from time import perf_counter
from unittest.mock import patch

from v41.checks.bench.rehearsal.conversation import Conversation, Pass
from v41.checks.bench.rehearsal.rank import LoneRank
from v41.checks.bench.rehearsal.timeline import record_timeline
from v41.checks.bench.speed.breakdown import Breakdown
from v41.checks.bench.speed.launches import count_launches
from v41.checks.bench.speed.misses import MOST_REPEATS, excess, miss_rows
from v41.checks.bench.speed.observing import marked_range, observing
from v41.checks.bench.speed.result import (
    GIGA,
    MS_PER_SECOND,
    Ceilings,
    Figure,
    Prefill,
    Result,
    RoundDetails,
    Row,
    Work,
)
from v41.checks.bench.speed.work import WorkCounter
from v41.errors import FaultError
from v41.ops.cuda.base import KernelOps

K = 1024
_SETTLING_ROUNDS = 3
"""The rounds that a miss affects: its own, the next, which starts its write-back, and the third, which ends it."""
_NEW_NGRAM_ROUNDS = 2
"""How many rounds with the same tokens still read Engram rows from the disk. That wait would pass for a miss's."""

# The targets, for one rank of four on an H100.
_WARM_ROUND_MS = 5.2
_FOLLOW_UP_MS = {64: 35, 512: 90, 2 * K: 190}
_LONG_GPU_SECONDS = 3.3
_LONG_UPLINK_GB, _LONG_RECEIVED_GB = 80, 170
_LONG_OVERLAPPED_PERCENT = 100 * 2 / 3


@dataclass(frozen=True)
class Sizes:
    shallow: int = 8 * K
    long: int = 128 * K
    longest: int = 500 * K
    follow_ups: tuple[int, ...] = tuple(_FOLLOW_UP_MS)
    turns: int = 3  # of each size, after one to warm up
    warm_up_rounds: int = 10
    rounds: int = 40
    fresh_rounds: int = 100
    profiled_rounds: int = 5


@dataclass(frozen=True)
class _Sample:
    seconds: float
    counts: dict[str, float]

    @property
    def inward_bytes(self) -> int:
        return self._sum("expert_loaded_bytes", "staged_bytes", "kv_loaded_bytes")

    @property
    def outward_bytes(self) -> int:
        return self._sum("expert_written_bytes", "kv_mirrored_bytes")

    @property
    def engram_rows(self) -> int:
        return self._sum("engram_reads", "engram_cache_hits")

    @property
    def disk_wait_seconds(self) -> float:
        return self.counts["prefill_engram_wait_seconds"] + self.counts["round_engram_wait_seconds"]

    def _sum(self, *names: str) -> int:
        return int(sum(self.counts[name] for name in names))


def _combined(samples: Sequence[_Sample], combine: Callable[[Iterable[float]], float]) -> _Sample:
    counts = {name: combine(each.counts[name] for each in samples) for name in samples[0].counts}
    return _Sample(combine(each.seconds for each in samples), counts)


class ModelRows:
    """Measures the whole model. Each method yields its rows, and adds its details to `result`.

    Those that use the profiler should come last: once it has been on, launches may stay slower.
    """

    def __init__(self, rank: LoneRank, ceilings: Ceilings, result: Result, sizes: Sizes) -> None:
        self._rank = rank
        self._engine = rank.engine
        self._ranks = len(rank.engine.plan.ranks)
        self._ceilings = ceilings
        self._result = result
        self._sizes = sizes
        self._timed: dict[int, _Sample] = {}  # the prefills that ran without the profiler, by new tokens
        self._ongoing: Conversation | None = None
        result.ranks = self._ranks

    def rounds(self) -> Iterator[Row]:
        conversation = self._shallow()
        fresh = self._run(conversation.rounds(self._sizes.fresh_rounds))
        samples, work = self._warm_rounds(conversation)
        yield (warm := self._round_row(samples, work, self._sizes.shallow, target=_WARM_ROUND_MS))
        misses = mean(each.counts["expert_misses"] for each in fresh)
        loads = sum(each.counts["expert_misses"] + each.counts["expert_admissions"] for each in fresh)
        self._result.round = RoundDetails(
            warm_ms=warm.median,
            work=work,
            fresh_misses=misses,
            miss_bytes=sum(each.counts["expert_loaded_bytes"] for each in fresh) / max(loads, 1),
            engram_rows=mean(each.engram_rows for each in fresh),
        )
        times = [each.seconds for each in fresh]
        yield Row(
            name="round.fresh",
            label="a round on fresh text",
            unit="ms",
            **Figure.of(times, MS_PER_SECOND).model_dump(),
            note=f"mean {MS_PER_SECOND * mean(times):.2f} ms, with {misses:.1f} misses; no rank shares the link",
        )
        conversation.check_logits()

    def batched_rounds(self) -> Iterator[Row]:
        """Times rounds in which every slot has six rows, beside rounds of one slot."""
        sizes, sequences = self._sizes, self._engine.plan.sequences
        first = self._shallow()
        others = [self._rank.conversation(sizes.shallow, slot) for slot in range(1, sequences)]
        for other in others:
            _run_all(other.chunks())
        fresh = self._run(first.rounds(sizes.fresh_rounds, beside=others))
        warm = sizes.warm_up_rounds + sizes.rounds
        together, alone = (
            [each.seconds for each in self._run(first.rounds(warm, warm=True, beside=beside))[sizes.warm_up_rounds :]]
            for beside in (others, [])
        )
        label = f"{sequences} sequences"
        figure = Figure.of(together, MS_PER_SECOND)
        yield Row(name="batch.warm", label=f"a warm round of {label}", unit="ms", **figure.model_dump())
        ratio = median(together) / median(alone)
        yield Row(name="batch.ratio", label="that, over a warm round of one", unit="", median=ratio, target=2.3)
        misses = mean(each.counts["expert_misses"] for each in fresh)
        yield Row(
            name="batch.fresh",
            label=f"a round of {label} on fresh text",
            unit="ms",
            **Figure.of([each.seconds for each in fresh], MS_PER_SECOND).model_dump(),
            note=f"with {misses:.1f} misses; no rank shares the link",
        )
        first.check_logits()

    def launches(self) -> Iterator[Row]:
        launches = self._result.launches = count_launches(self._rank, next(self._shallow().rounds(1, True, eager=True)))
        by_layer = launches.by_layer
        yield Row(
            name="launches",
            label="kernel launches a layer in decode, mean",
            unit="",
            median=mean(by_layer),
            baseline="33 in the best V100 port",
            target=20,
            note=f"{min(by_layer)} to {max(by_layer)}, and {sum(launches.median_layer.values())} in the median layer; "
            f"{launches.in_round:,} in the whole round",
        )

    def miss(self) -> Iterator[Row]:
        """Measures a miss's cost: each fresh round is repeated until no expert moves, and the extra time is counted."""
        conversation = self._shallow()
        excesses = [
            excess(self._sample(each).counts for each in conversation.repeated_round(MOST_REPEATS))
            for _ in range(_NEW_NGRAM_ROUNDS + self._sizes.fresh_rounds)
        ]
        yield from miss_rows(excesses[_NEW_NGRAM_ROUNDS:], self._ceilings.pinned_gb_per_s)

    def follow_ups(self) -> Iterator[Row]:
        conversation = self._shallow()
        for tokens in self._sizes.follow_ups:
            turns = [self._sample(self._next_turn(conversation, tokens)) for _ in range(1 + self._sizes.turns)][1:]
            typical = self._timed[tokens] = _combined(turns, median)
            inward = Figure.of([turn.inward_bytes for turn in turns], self._ranks / GIGA)
            yield Row(
                name=f"follow_up.{tokens}",
                label=f"a follow-up of {tokens:,} tokens, to its first token",
                unit="ms",
                **Figure.of([turn.seconds for turn in turns], MS_PER_SECOND).model_dump(),
                roofline_share=inward.median / self._ranks / self._ceilings.pinned_gb_per_s / typical.seconds,
                note="the roofline is this rank's time on the wire",
            )
            yield from self._disk_rows(f"follow_up.{tokens}", turns, tokens, "ms", _FOLLOW_UP_MS.get(tokens))
            label = f"bytes that it stages, all {self._ranks} ranks"
            note = "without write-backs, or the refill of the slots that it borrowed"
            yield Row(name=f"follow_up.{tokens}.bytes", label=label, unit="GB", note=note, **inward.model_dump())

    def long_prompt(self) -> Iterator[Row]:
        self._shallow()  # to warm up
        tokens = self._sizes.long
        conversation = self._begin(tokens)
        whole = self._timed[tokens] = _combined(self._run(conversation.chunks()), sum)
        yield Row(name="prefill.wall", label=f"{_named(tokens)} prefill, wall time", unit="s", median=whole.seconds)
        yield from self._disk_rows("prefill", [whole], tokens, "s")
        inward = self._ranks * whole.inward_bytes / GIGA
        experts_out, kv_out = (whole.counts[name] / GIGA for name in ("expert_written_bytes", "kv_mirrored_bytes"))
        outward = self._ranks * experts_out + kv_out  # rank 0 alone writes the KV pool
        yield Row(
            name="prefill.bytes",
            label=f"bytes over the uplink for {_named(tokens)}, all {self._ranks} ranks",
            unit="GB",
            median=inward + outward,
            baseline="#1277 about 700 GB (est.)",
            target=_LONG_UPLINK_GB,
            note=f"{inward:.1f} GB to the GPUs and {outward:.1f} back; {self._ranks} times this rank's",
        )
        yield self._round_row(*self._warm_rounds(conversation), tokens)

    def profiled_rounds(self) -> Iterator[Row]:
        conversation, count = self._shallow(), self._sizes.profiled_rounds
        self._run(conversation.rounds(_SETTLING_ROUNDS + 1, warm=True))
        breakdown = Breakdown(self._rank)
        breakdown.run(lambda: _run_all(conversation.rounds(count, warm=True)))
        kernels = self._result.breakdowns["a warm round"] = breakdown.kernels(count)
        if breakdown.gpu_seconds is not None:
            yield Row(
                name="round.gpu",
                label="a warm round, GPU time",
                unit="ms",
                median=MS_PER_SECOND * breakdown.gpu_seconds / count,
                note=f"the profiler saw {sum(each.launches for each in kernels):,.0f} launches, with scripted routing",
            )

    def profiled_follow_ups(self) -> Iterator[Row]:
        conversation = self._shallow()
        for tokens in self._sizes.follow_ups:
            title = f"a follow-up of {tokens:,} tokens"
            prefill = self._profile([self._next_turn(conversation, tokens)], tokens, title, follows=True)
            yield from self._gpu_time_row(prefill, f"follow_up.{tokens}.gpu", title)

    def profiled_prompts(self) -> Iterator[Row]:
        shallow, long = self._sizes.shallow, self._sizes.long
        for tokens, name, target in ((shallow, "prefill.chunk", None), (long, "prefill.gpu", _LONG_GPU_SECONDS)):
            title = f"{_named(tokens)} prefill"
            prefill = self._profile(self._begin(tokens).chunks(), tokens, title)
            yield from self._gpu_time_row(prefill, name, title, target)
        yield Row(
            name="prefill.received",
            label=f"bytes that a rank receives from the others for {_named(long)}",
            unit="GB",
            median=prefill.work.received_bytes / GIGA,
            target=_LONG_RECEIVED_GB,
            note=f"counted from the arguments of {prefill.work.collectives:,} collectives",
        )
        yield Row(
            name="prefill.overlapped",
            label="of those, beside kernels",
            unit="%",
            median=100 * prefill.work.overlapped_bytes / max(prefill.work.received_bytes, 1),
            target=_LONG_OVERLAPPED_PERCENT,
            at_least=True,
            note="counted from the order of launches; only real links show whether the kernels last long enough",
        )

    def prompt_without_cublas(self) -> Iterator[Row]:
        """Profiles the long prompt on our kernels alone. On Hopper, cuBLAS uses instructions that a V100 lacks."""
        ops, tokens = self._engine.model.ops, self._sizes.long
        if not (isinstance(ops, KernelOps) and ops.uses_cublas):
            return
        breakdown, title = Breakdown(self._rank), f"{_named(tokens)} prefill without cuBLAS"
        with patch.object(ops, "uses_cublas", False):
            for chunk in self._begin(tokens).chunks():
                breakdown.run(chunk)
        self._result.breakdowns[title] = breakdown.kernels()
        if breakdown.gpu_seconds is not None:
            yield Row(name="prefill.gpu.no_cublas", label=f"{title}, GPU time", unit="s", median=breakdown.gpu_seconds)

    def longest_prompt(self) -> Iterator[Row]:
        """Times the longest prompt once, under the profiler, and compares it with the profiled long prompt."""
        long = next((each for each in self._result.prefills if each.tokens == self._sizes.long), None)
        if long is None:
            raise FaultError(f"there is no {_named(self._sizes.long)} prefill to compare with")
        tokens, title = self._sizes.longest, f"{_named(self._sizes.longest)} prefill"
        conversation = self._begin(tokens)
        longest = self._profile(conversation.chunks(), tokens, title)
        yield from self._gpu_time_row(longest, "longest.gpu", title)
        if longest.gpu_seconds and long.gpu_seconds:
            yield Row(
                name="longest.ratio",
                label=f"{title} against {_named(long.tokens)}, GPU time",
                unit="times",
                median=longest.gpu_seconds / long.gpu_seconds,
                baseline="#1277 5.9 times",
                target=5,
            )
        yield self._round_row(*self._warm_rounds(conversation), tokens)

    def write_timeline(self, path: Path) -> Iterable[Row]:
        """Records a chunk, a round call by call, and a round as its graph, which can have no ranges within it."""
        device, conversation = self._engine.device, self._shallow()
        self._run(conversation.rounds(_SETTLING_ROUNDS + 1, warm=True))

        def work() -> None:
            for name, passes in (
                ("a warm round, as a graph", conversation.rounds(1, warm=True)),
                ("a warm round, call by call", conversation.rounds(1, warm=True, eager=True)),
                ("a prefill", self._rank.conversation(self._sizes.shallow).chunks()),
            ):
                with marked_range(name, device):
                    _run_all(passes)

        with observing(self._engine.model, lambda call: marked_range(call.name, device)):
            self._ongoing = None
            record_timeline(work, device, path, with_host=True)
        return ()

    def _shallow(self) -> Conversation:
        """A conversation with a short prompt. It goes on from part to part, so that its fresh text stays fresh."""
        if self._ongoing is None:
            conversation = self._begin(self._sizes.shallow)
            _run_all(conversation.chunks())
            self._ongoing = conversation
        self._settle()
        return self._ongoing

    def _begin(self, tokens: int) -> Conversation:
        self._ongoing = None
        self._settle()
        return self._rank.conversation(tokens)

    def _settle(self) -> None:
        """Refills the slots that a prefill borrowed, as the rounds of a long reply would."""
        self._engine.experts.restart(self._engine.experts.scores())

    def _next_turn(self, conversation: Conversation, tokens: int) -> Pass:
        self._settle()
        return conversation.follow_up(tokens)

    def _warm_rounds(self, conversation: Conversation) -> tuple[list[_Sample], Work]:
        self._settle()
        self._run(conversation.rounds(self._sizes.warm_up_rounds, warm=True))
        samples = self._run(conversation.rounds(self._sizes.rounds, warm=True))
        counter = WorkCounter(self._ranks)
        with observing(self._engine.model, counter):
            _run_all(conversation.rounds(1, warm=True, eager=True))
        return samples, counter.work

    def _round_row(self, samples: list[_Sample], work: Work, depth: int, target: float | None = None) -> Row:
        warm = Figure.of([each.seconds for each in samples], MS_PER_SECOND)
        graph, engram, store = (
            MS_PER_SECOND * median(each.counts[name] for each in samples)
            for name in ("round_seconds", "round_engram_wait_seconds", "expert_host_seconds")
        )
        note = f"it reads {work.weight_bytes / GIGA:.2f} GB of weights; "
        note += f"the graph takes {graph:.2f} ms, of which it waits {engram:.2f} for the host's Engram reads; "
        note += f"the expert store takes {store:.3f} around it; "
        note += f"{sum(each.counts['engram_reads'] for each in samples):,.0f} reads of the disk"
        return Row(
            name="round.warm" if target else f"round.warm.{depth}",
            label=f"a warm round at {_named(depth)}: verify 6 rows, draft 5, sample",
            unit="ms",
            **warm.model_dump(),
            target=target,
            roofline_share=MS_PER_SECOND * self._ceilings.least_seconds(work.weight_bytes, work.flops) / warm.median,
            note=note if target else "",
        )

    def _disk_rows(
        self, name: str, samples: Sequence[_Sample], tokens: int, unit: str, target: float | None = None
    ) -> Iterator[Row]:
        """Splits the wall time of `samples` into the waits for the disk, and the rest."""
        scale = MS_PER_SECOND if unit == "ms" else 1
        waits = Figure.of([each.disk_wait_seconds for each in samples], scale)
        rest = Figure.of([each.seconds - each.disk_wait_seconds for each in samples], scale)
        reads = median(each.counts["engram_reads"] for each in samples)
        note = f"{reads:,.0f} reads; all {self._ranks} ranks would make {self._ranks * reads / tokens:.1f} a token"
        yield Row(name=f"{name}.disk", label="of that, waits for the disk", unit=unit, note=note, **waits.model_dump())
        yield Row(name=f"{name}.own", label="of that, all the rest", unit=unit, target=target, **rest.model_dump())

    def _profile(self, passes: Iterable[Pass], tokens: int, title: str, follows: bool = False) -> Prefill:
        """Profiles a prefill. Its wall time and counts are the timed run's, if any, which the rows reported."""
        breakdown, counter = Breakdown(self._rank), WorkCounter(self._ranks)

        def run() -> None:
            for each in passes:
                breakdown.run(each)

        with observing(self._engine.model, counter):
            counts = self._sample(run).counts
        whole = self._timed.get(tokens, _Sample(breakdown.wall_seconds, counts))
        prefill = Prefill(
            tokens=tokens,
            follows=follows,
            wall_seconds=whole.seconds,
            gpu_seconds=breakdown.gpu_seconds,
            inward_bytes=whole.inward_bytes,
            outward_bytes=whole.outward_bytes,
            engram_rows=whole.engram_rows,
            work=counter.work,
            engram_reads=int(whole.counts["engram_reads"]),
            disk_wait_seconds=whole.disk_wait_seconds,
            chunk=self._engine.plan.chunk,
        )
        self._result.prefills.append(prefill)
        self._result.breakdowns[title] = breakdown.kernels()
        return prefill

    def _gpu_time_row(self, prefill: Prefill, name: str, title: str, target: float | None = None) -> Iterator[Row]:
        if prefill.gpu_seconds is None:
            if self._engine.device.type == "cuda":
                self._result.failed[name] = "the profiler saw no kernels: CUPTI may not trace here"
            return
        least = self._ceilings.least_seconds(prefill.work.weight_bytes, prefill.work.flops)
        profiled = f"{prefill.wall_seconds:.2f} s of wall time under the profiler"
        yield Row(
            name=name,
            label=f"{title}, GPU time",
            unit="ms" if prefill.follows else "s",
            median=prefill.gpu_seconds * (MS_PER_SECOND if prefill.follows else 1),
            target=target,
            roofline_share=least / prefill.gpu_seconds,
            note="" if prefill.tokens in self._timed else profiled,
        )

    def _run(self, passes: Iterable[Pass]) -> list[_Sample]:
        return [self._sample(each) for each in passes]

    def _sample(self, work: Pass) -> _Sample:
        before, began = self._engine.counters(), perf_counter()
        work()
        seconds = perf_counter() - began
        return _Sample(seconds, {name: total - before[name] for name, total in self._engine.counters().items()})


def _run_all(passes: Iterable[Pass]) -> None:
    for run in passes:
        run()


def _named(tokens: int) -> str:
    return f"{tokens // K}K" if tokens % K == 0 else f"{tokens:,} tokens"
