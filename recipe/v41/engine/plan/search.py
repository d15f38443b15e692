"""Finds settings that fit a machine, by lowering those that the user left open."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from v41.engine.plan.advice import Advice
from v41.engine.plan.allowances import SYSTEM_BYTES
from v41.engine.plan.footprint import Footprints
from v41.engine.plan.planner import Plan, PlanInputs, Planner
from v41.errors import InputError
from v41.memory.experts.slots import largest_offload
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.toolchain.sources import kernel_table
from v41.settings.choices import flag_name
from v41.settings.machine import Machine
from v41.settings.serve import MAX_CHUNK

logger = logging.getLogger(__name__)

_LONG_CHUNK_COST = 0.001
"""The share of the experts that the longest chunk may cost. Its page tables can tip the plan over a slot or two."""

AUTO_SEQUENCES = 4

_CHOSEN: dict[str, tuple[int, ...]] = {
    "draft": (False,),
    "mmproj": (False,),
    "max_model_len": (128 << 10,),
    "chunk": (4096, 2048),
    "max_num_seqs": (2, 1),
}
"""The values that an open setting may fall to."""

_ADVISED = _CHOSEN | {
    "max_model_len": (*_CHOSEN["max_model_len"], 32 << 10),
    "chunk": (*_CHOSEN["chunk"], 512),
    "max_num_seqs": (AUTO_SEQUENCES, *_CHOSEN["max_num_seqs"]),
}
"""The values that advice may name. The lowest cost too much to be chosen for the user."""

LOWERED_SETTINGS = tuple(_CHOSEN)


@dataclass(frozen=True)
class Sizes:
    """The settings that size a plan, under their own names. None stands for auto."""

    draft: bool
    max_model_len: int
    chunk: int
    max_num_seqs: int
    offload: float | None
    cache_ram: int | None
    engram_ram: int | None
    mmproj: bool = False

    def flags(self, before: "Sizes") -> dict[str, str]:
        """The flags that turn `before` into these."""
        changed = {name: value for name, value in vars(self).items() if value != getattr(before, name)}
        return {
            flag_name(name): "none" if value is False else "auto" if value is None else str(value)
            for name, value in changed.items()
        }


def find_plan(footprints: Footprints, machine: Machine, wanted: Sizes, unset: Collection[str]) -> tuple[Plan, Sizes]:
    """The plan that gives up least of `wanted`, of which it may lower the settings named in `unset`.

    If nothing fits, it is the plan with all of those at their lowest, and has advice. If everything does, an unset
    chunk may be raised.
    """
    return _Search(footprints, machine, wanted, unset).run()


class _Search:
    def __init__(self, footprints: Footprints, machine: Machine, wanted: Sizes, unset: Collection[str]) -> None:
        self._footprints, self._machine, self._wanted = footprints, machine, wanted
        self._may_raise_chunk = "chunk" in unset and footprints.shards and wanted.max_model_len > wanted.chunk
        self._ladders = {
            name: [getattr(wanted, name), *(_below(wanted, name, _CHOSEN) if name in unset else ())] for name in _CHOSEN
        }
        geometry = footprints.checkpoint.geometry
        most = _most_picks() // (SEQUENCE_ROWS * geometry.experts_per_token)
        *higher, fewest = self._ladders["max_num_seqs"]
        if fewest > most:
            raise InputError(f"--max-num-seqs is {fewest}, but this model takes up to {most}")
        possible = (n for n in higher if n <= most and (wanted.offload or 0) <= largest_offload(geometry, n))
        self._ladders["max_num_seqs"] = [*possible, fewest]
        self._planner = cache(self._make_planner)
        self._least = cache(lambda sizes: self._planner(sizes).least())

    def run(self) -> tuple[Plan, Sizes]:
        first, floor = (
            replace(self._wanted, **{name: ladder[end] for name, ladder in self._ladders.items()}) for end in (0, -1)
        )
        if self._has_room(first):
            return self._with_longest_chunk(first)
        if first != floor:
            logger.info("The default settings leave too little memory; trying smaller ones")
        # The drafter, the context and images are given up only where the server could not start otherwise.
        whole = replace(floor, draft=first.draft, max_model_len=first.max_model_len, mmproj=first.mmproj)
        if not (self._fits(whole) or self._fits(floor)):
            return self._refusal(floor, whole), floor
        kept = next(filter(self._fits, self._variants(floor, "draft", "max_model_len", "mmproj")))
        best = kept
        if self._has_room(kept):
            best = next(filter(self._has_room, self._variants(kept, "chunk", "max_num_seqs")))
        return self._planner(best).final(), best

    def _with_longest_chunk(self, sizes: Sizes) -> tuple[Plan, Sizes]:
        """Each chunk streams the cold experts, so longer ones save the uplink. Sharding makes them take little room."""
        plan, longest = self._planner(sizes).final(), replace(sizes, chunk=MAX_CHUNK)
        if self._may_raise_chunk and self._has_room(longest):
            raised = self._planner(longest).final()
            if raised.resident_expert_fraction >= plan.resident_expert_fraction - _LONG_CHUNK_COST:
                return raised, longest
        return plan, sizes

    def _variants(self, base: Sizes, *names: str) -> Iterator[Sizes]:
        """`base` with each combination of these settings' values, best first. The last one gives way first."""
        for values in product(*(self._ladders[name] for name in names)):
            yield replace(base, **dict(zip(names, values, strict=True)))

    def _fits(self, sizes: Sizes) -> bool:
        return self._least(sizes).fits

    def _has_room(self, sizes: Sizes) -> bool:
        """Whether it leaves the system its share of the free RAM. With less, the kernel might kill the server."""
        return self._fits(sizes) and self._least(sizes).least_host_bytes + SYSTEM_BYTES <= self._machine.free_bytes

    def _make_planner(self, sizes: Sizes) -> Planner:
        length, sequences, switches = sizes.max_model_len, sizes.max_num_seqs, self._footprints.switches
        chunk = min(sizes.chunk, length)
        inputs = PlanInputs(
            self._machine, length, chunk, sizes.offload, sizes.cache_ram, switches, sequences, sizes.engram_ram
        )
        return Planner(
            self._footprints.checkpoint,
            inputs,
            self._footprints.of(length, chunk, sequences, sizes.draft, sizes.mmproj),
        )

    def _refusal(self, floor: Sizes, whole: Sizes) -> Plan:
        plan = self._planner(floor).advised()
        advice = [*self._lower_settings(floor, any(each.flags for each in plan.advice)), *plan.advice]
        if whole != floor and (ample := next(self._planner(whole).more_memory(self._least(whole)), None)):
            kept = " and ".join(", ".join(whole.flags(floor)).rsplit(", ", 1))
            advice.append(ample.model_copy(update={"text": f"{ample.text}, which also leaves {kept} at the default"}))
        lowered = Advice.of(floor.flags(self._wanted)).text
        shortfall = f"Even {lowered} is not enough. {plan.shortfall}" if lowered else plan.shortfall
        return plan.model_copy(update={"shortfall": shortfall, "advice": tuple(advice)})

    def _lower_settings(self, floor: Sizes, has_other_flags: bool) -> list[Advice]:
        """The highest value that fits for each setting that is enough alone, or else several that are together."""
        lower = {name: values for name in _ADVISED if (values := _below(floor, name, _ADVISED))}
        lowest: dict[str, Any] = {name: values[-1] for name, values in lower.items()}
        together = replace(floor, offload=None, cache_ram=None, engram_ram=None, **lowest)
        if not self._fits(together):
            return []
        found = [
            self._highest(floor, name, values)
            for name, values in lower.items()
            if self._fits(_with(floor, name, values[-1]))
        ]
        if not (found or has_other_flags):
            for name, value in vars(floor).items():
                together = self._highest(together, name, [value, *lower.get(name, [getattr(together, name)])])
            found = [together]
        return [Advice.of(sizes.flags(floor)) for sizes in found]

    def _highest(self, base: Sizes, name: str, values: list[Any]) -> Sizes:
        return next(filter(self._fits, (_with(base, name, value) for value in values)))


@cache
def _most_picks() -> int:
    return kernel_table()["fetch_experts"].constants["MAX_PICKS"]


def _with(sizes: Sizes, name: str, value: Any) -> Sizes:
    return replace(sizes, **{name: value})


def _below(sizes: Sizes, name: str, values: dict[str, tuple[int, ...]]) -> list[int]:
    present = min(sizes.chunk, sizes.max_model_len) if name == "chunk" else getattr(sizes, name)
    return [value for value in values[name] if value < present]
