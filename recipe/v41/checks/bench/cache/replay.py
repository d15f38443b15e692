"""Replays a trace through the real placement and policy, as the expert store drives them, and through their rivals."""

from dataclasses import dataclass

import numpy as np

from v41.checkpoint.geometry import Geometry
from v41.checks.bench.cache.rivals import belady_misses, per_layer_lru_misses, used_ids
from v41.engine.plan.planner import Plan
from v41.errors import InputError
from v41.memory.experts.placement import Placement
from v41.memory.experts.slots import StorePlan, largest_offload, plan_store
from v41.memory.experts.staging import first_ring_slots
from v41.memory.experts.trace import Prompt, Round, Trace
from v41.model.step import skipping_pass
from v41.ops.operands import SEQUENCE_ROWS
from v41.settings.switches import Switches

BASELINE_RESIDENT = 0.67
"""The share of experts that 1Cat-vLLM #1277 keeps resident on the reference box, in an LRU for each layer."""

WARM_UP_SHARE = 0.25
"""The share of rounds that are replayed but not counted, as every cache starts cold."""


@dataclass(frozen=True)
class Caches:
    """Each cache's means for a round, at one residency. A miss stalls the round; a background load does not."""

    resident: float
    lru_misses: float
    belady_misses: float
    misses: float
    background_loads: float
    write_backs: float
    swaps: float  # write-backs that were part of a miss


@dataclass(frozen=True)
class CacheReport:
    warm_up_rounds: int
    counted_rounds: int
    counted_prompts: int
    baseline: Caches
    ours: Caches

    def ratios(self) -> dict[str, float | None]:
        """The gains over the rivals. The first two multiply to the third. None stands for a division by zero misses."""
        baseline, ours = self.baseline, self.ours
        fractions = {
            "gain_from_residency": (baseline.lru_misses, ours.lru_misses),
            "gain_from_policy": (ours.lru_misses, ours.misses),
            "gain": (baseline.lru_misses, ours.misses),
            "gain_in_loads": (baseline.lru_misses, ours.misses + ours.background_loads),
            "misses_over_belady": (ours.misses, ours.belady_misses),
        }
        return {name: above / below if below else None for name, (above, below) in fractions.items()}


class Replay:
    """Simulates rank 0's cache under `plan`. The ranks hold equal shares of each expert, so all behave alike."""

    def __init__(self, geometry: Geometry, plan: Plan, switches: Switches) -> None:
        self._geometry = geometry
        self._chunk, self._sequences = plan.chunk, plan.sequences
        self._footprint = plan.ranks[0].footprint
        self._planned_store = plan.ranks[0].store
        self._switches = switches

    def compare(self, trace: Trace, resident: float | None = None) -> CacheReport:
        """Compares the caches at the baseline's residency, and at `resident` or else the plan's."""
        self._check(trace)
        stores = self._store(BASELINE_RESIDENT), self._planned_store if resident is None else self._store(resident)
        places = [place for place, event in enumerate(trace.events) if isinstance(event, Round)]
        rounds = [used_ids(event.picks, trace.experts) for event in trace.events if isinstance(event, Round)]
        warm_up = int(WARM_UP_SHARE * len(rounds))
        first_counted = places[warm_up - 1] + 1 if warm_up else 0
        counted = len(rounds) - warm_up

        def caches(store: StorePlan) -> Caches:
            placement = Placement(store)
            self._run(placement, store, trace, slice(first_counted))
            before = placement.counters()
            self._run(placement, store, trace, slice(first_counted, None))
            own = {name: (count - before[name]) / counted for name, count in placement.counters().items()}
            slots = max(1, round(store.resident_fraction * trace.experts))
            return Caches(
                resident=store.resident_fraction,
                lru_misses=float(per_layer_lru_misses(rounds, trace.layers, trace.experts, slots)[warm_up:].mean()),
                belady_misses=float(belady_misses(rounds, store)[warm_up:].mean()),
                misses=own["misses"],
                background_loads=own["admissions"],
                write_backs=own["write_backs"],
                swaps=own["swaps"],
            )

        return CacheReport(warm_up, counted, len(trace.events) - first_counted - counted, *map(caches, stores))

    def profile(self, trace: Trace) -> np.ndarray:
        """The hot-expert profile that a server would have after `trace`."""
        placement = Placement(self._planned_store)
        self._run(placement, self._planned_store, trace, slice(None))
        return placement.scores.copy()

    def _run(self, placement: Placement, store: StorePlan, trace: Trace, events: slice) -> None:
        """Replays `events`. Background moves are taken to finish within one round, however many there are."""
        for event in trace.events[events]:
            placement.finish_background()
            if isinstance(event, Prompt):
                self._prefill(placement, store, event)
                continue
            placement.give_back()
            placement.start_background()
            for layer, picks in enumerate(event.picks):
                placement.route(layer, picks)

    def _prefill(self, placement: Placement, store: StorePlan, prompt: Prompt) -> None:
        positions = range(prompt.tokens)
        for chunk in (positions[start : start + self._chunk] for start in positions[:: self._chunk]):
            logits_from = prompt.tokens - 1 if self._switches.decoder_skip else 0
            layer_tokens = [tail.full for tail in skipping_pass(self._geometry, chunk, logits_from)]
            ring_slots = first_ring_slots(store, layer_tokens, self._switches)  # a trace cannot tell when the ring grew
            loan = store.loan_bytes(self._footprint.workspace_for(len(chunk)), ring_slots)
            placement.lend(loan, idle_layer=sum(map(bool, layer_tokens)))
        for layer, picks in enumerate(prompt.tail):
            placement.end_prompt(layer, picks)

    def _store(self, resident: float) -> StorePlan:
        least = round(1 - largest_offload(self._geometry, self._sequences), 3)
        if not least <= resident <= 1:
            raise InputError(f"a residency of {resident:g} is not possible; this model takes {least:g} to 1")
        return plan_store(
            self._geometry,
            self._footprint.expert_bytes,
            min(1 - resident, largest_offload(self._geometry, self._sequences)),
            sequences=self._sequences,
            decode_bytes=self._footprint.decode_bytes,
            prefill_bytes=self._footprint.workspace_for(self._chunk),
            stage_slots=self._switches.stage_slots,
            lend=self._switches.lend_workspace,
        )

    def _check(self, trace: Trace) -> None:
        shape, geometry = "{} layers that pick {} of {} experts", self._geometry
        recorded = shape.format(trace.layers, trace.experts_per_token, trace.experts)
        expected = shape.format(geometry.layers, geometry.experts_per_token, geometry.experts)
        if recorded != expected:
            raise InputError(f"the trace has {recorded}, but the model has {expected}; name its model with --model")
        rows = [event.picks.shape[1] for event in trace.events if isinstance(event, Round)]
        if not rows:
            raise InputError("the trace has no decode round")
        if max(rows) > (most := self._sequences * SEQUENCE_ROWS):
            raise InputError(f"the trace has a round of {max(rows)} rows; the cache is planned for {most}")
