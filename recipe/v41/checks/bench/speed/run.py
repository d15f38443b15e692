"""Runs the parts of the benchmark. One that fails is recorded, and the others still run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter

from v41.checks.bench.rehearsal.rank import LoneRank
from v41.checks.bench.speed.ceilings import measure_ceilings
from v41.checks.bench.speed.kernels import KernelRows, peer_figures
from v41.checks.bench.speed.model import ModelRows, Sizes
from v41.checks.bench.speed.result import Part, Result, Row
from v41.checks.selftest.ops.rig import Rig

Measure = Callable[[], Iterable[Row]]


class Benchmark:
    """Collects a `Result`. Each row and failure goes to `tell` at once, so an interrupted run leaves something."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self.result = Result(targets_for="a whole H100")
        self._tell = tell
        self._began = perf_counter()

    def measure(self, name: str, rows: Measure) -> None:
        with self._recording_failure(name):
            for row in rows():
                self.result.rows.append(row)
                self._progress(f"{row.label}: {row.median:,.3f} {row.unit}" + (row.note and f" ({row.note})"))

    def measure_kernels(self, rig: Rig, parts: Collection[Part]) -> None:
        """Measures the card's ceilings, and those of `parts` that need no model."""
        result = self.result
        result.card, result.multiprocessors, result.code = rig.card, rig.launcher.limited_to, rig.code
        with self._recording_failure("ceilings"):
            result.ceilings = measure_ceilings(rig)
        if result.ceilings is not None:
            kernels = KernelRows(rig, result.ceilings, peer_figures(result))
            self._measure_chosen(parts, (Part.EXPERTS, kernels.experts), (Part.DENSE, kernels.dense))

    def measure_card(
        self,
        rig: Rig,
        load: Callable[[], AbstractContextManager[LoneRank]],
        parts: Collection[Part],
        timeline: Path | None,
        sizes: Sizes,
    ) -> None:
        result = self.result
        self.measure_kernels(rig, parts)
        if result.ceilings is None:
            return
        with self._recording_failure("model"):
            rig.free_bytes()  # gives back what the kernels' operands took
            with load() as rank:
                self._progress(f"loaded one rank in {rank.load_seconds:.1f} s")
                self._measure_model(ModelRows(rank, result.ceilings, result, sizes), parts, timeline)

    def _measure_model(self, model: ModelRows, parts: Collection[Part], timeline: Path | None) -> None:
        self._measure_chosen(
            {*parts, Part.PREFILL} if Part.LONGEST in parts else parts,
            (Part.ROUND, model.rounds),
            (Part.BATCH, model.batched_rounds),
            (Part.MISS, model.miss),
            (Part.FOLLOW_UP, model.follow_ups),
            (Part.PREFILL, model.long_prompt),
            (Part.ROUND, model.launches),
            (Part.ROUND, model.profiled_rounds),
            (Part.FOLLOW_UP, model.profiled_follow_ups),
            (Part.PREFILL, model.profiled_prompts),
            (Part.PREFILL, model.prompt_without_cublas),
            (Part.LONGEST, model.longest_prompt),
        )
        if timeline is not None:
            self.measure("timeline", partial(model.write_timeline, timeline))

    def _measure_chosen(self, parts: Collection[Part], *steps: tuple[Part, Measure]) -> None:
        for part, rows in steps:
            if part in parts:
                self.measure(rows.__name__, rows)

    @contextmanager
    def _recording_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.result.failed[name] = f"{type(error).__name__}: {error}"
            self._progress(f"FAILED {name}: {self.result.failed[name]}")

    def _progress(self, words: str) -> None:
        self._tell(f"[{perf_counter() - self._began:4.0f} s] {words}")
