"""The memory plan: what each card and the host will hold. A rank allocates what its plan says, once."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.projector import VisionGeometry
from v41.checkpoint.slices import share
from v41.comm.peer import peer_memory_bytes
from v41.engine.plan import allowances
from v41.engine.plan.advice import Advice, in_words, more_memory
from v41.engine.plan.footprint import Footprint, Footprints
from v41.engine.speculation.lookup import lookup_bytes
from v41.memory.engram.reader import CACHE_BYTES, engram_host_bytes
from v41.memory.experts.slots import SPARE_SHARE, StorePlan, largest_offload, plan_store, ring_size
from v41.memory.kv.pages import PoolPlan
from v41.settings.machine import GIB, Machine
from v41.settings.switches import Switches

_OFFLOAD_STEPS = 10_000  # of an automatic offload; one step is 3 MiB of a card of the reference box

AUTO_CACHE_BYTES = 8 * GIB
"""The spare RAM that an automatic prefix cache takes before the Engram table gets any."""

AUTO_CACHE_SEQUENCES = 64
"""An automatic prefix cache never grows past this many full contexts."""

_CACHE_SHARE_OF_SURPLUS = 1 / 4  # the rest is the Engram table's
_UNTOUCHED_SHARE = 0.05  # of the free RAM, which the surplus leaves to the system on top of SYSTEM_BYTES
_LEAST_AUTO_ENGRAM_SHARE = 0.1  # less would save too few reads to be worth the RAM

CONTEXT_ITEM = "context, NCCL and graphs"


@dataclass(frozen=True)
class PlanInputs:
    """What a plan is made from, beside the model. None leaves a size to the plan."""

    machine: Machine
    max_model_len: int
    chunk: int
    offload: float | None
    cache_bytes: int | None
    switches: Switches
    sequences: int = 1
    engram_bytes: int | None = 0


class RankPlan(BaseModel):
    model_config = ConfigDict(frozen=True)

    footprint: Footprint
    store: StorePlan


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    inputs: PlanInputs
    offload: float
    ranks: tuple[RankPlan, ...]
    pool: PoolPlan
    gpu_bytes: dict[str, int]  # of the fullest card; empty on a CPU
    host_bytes: dict[str, int]  # of all ranks together
    least_host_bytes: int = 0  # their sum without what only takes spare RAM
    engram_share: float = 0  # of the Engram table's rows, which the ranks hold in RAM
    shortfall: str | None = None  # what does not fit
    advice: tuple[Advice, ...] = ()

    @property
    def max_model_len(self) -> int:
        return self.inputs.max_model_len

    @property
    def chunk(self) -> int:
        return self.inputs.chunk

    @property
    def sequences(self) -> int:
        return self.inputs.sequences

    @property
    def overtaking_tokens(self) -> int:
        return self.ranks[0].footprint.overtaking_tokens

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    @property
    def problem(self) -> str | None:
        """Why it does not fit, and what would."""
        return self.shortfall and self.shortfall + in_words(self.advice)

    @property
    def resident_expert_fraction(self) -> float:
        """The share of the routed experts' bytes that is on the GPU during decode."""
        return min(rank.store.resident_fraction for rank in self.ranks)

    def summary(self) -> str:
        card = f"{_gib(sum(self.gpu_bytes.values()))} on each card, " if self.gpu_bytes else ""
        engram = f"{self.engram_share:.0%} of the Engram table in RAM, " if self.engram_share else ""
        return (
            f"{self.resident_expert_fraction:.1%} of the routed experts resident, {card}"
            f"{_gib(sum(self.host_bytes.values()))} of host memory, {engram}"
            f"{self.max_model_len:,} tokens of context, "
            f"{self.sequences} request{'s' * (self.sequences > 1)} at once"
        )


def make_plan(
    checkpoint: Checkpoint,
    machine: Machine,
    *,
    world_size: int,
    max_model_len: int,
    chunk: int,
    offload: float | None,
    switches: Switches,
    cache_bytes: int | None = None,
    drafter: DrafterFiles | None = None,
    sequences: int = 1,
    engram_bytes: int | None = 0,
    vision: VisionGeometry | None = None,
) -> Plan:
    """Plans memory for these very settings, without using CUDA.

    If None, `offload` is the least that fits the cards, and `cache_bytes` and `engram_bytes` are what RAM allows.
    """
    chunk = min(chunk, max_model_len)
    inputs = PlanInputs(machine, max_model_len, chunk, offload, cache_bytes, switches, sequences, engram_bytes)
    footprints = Footprints(checkpoint, drafter, world_size, switches, machine.gpu_bytes is not None, vision)
    return Planner(checkpoint, inputs, footprints.of(max_model_len, chunk, sequences)).final()


def replan(plan: Plan, checkpoint: Checkpoint, free_bytes: int) -> Plan:
    """`plan` for cards that have `free_bytes` once the context, the kernels, NCCL and the peer buffers exist.

    The KV pool has been made by then, so an automatic prefix cache can shrink but not grow.
    """
    card_bytes = free_bytes + allowances.context_bytes(len(plan.ranks)) + plan.gpu_bytes["peer buffers"]
    if plan.inputs.offload is not None:  # the user's figure may use up the margin
        card_bytes += allowances.MARGIN_BYTES
    inputs = replace(plan.inputs, machine=replace(plan.inputs.machine, gpu_bytes=card_bytes))
    footprints = [rank.footprint for rank in plan.ranks]
    return Planner(checkpoint, inputs, footprints, plan.host_bytes["prefix cache"]).advised()


class Planner:
    """Divides a machine's memory, given what the ranks need beside their experts."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        inputs: PlanInputs,
        footprints: Sequence[Footprint],
        most_auto_cache_bytes: int = AUTO_CACHE_BYTES,
    ) -> None:
        self._checkpoint = checkpoint
        self._geometry = checkpoint.geometry
        self._inputs = inputs
        self._machine = inputs.machine
        self._switches = inputs.switches
        self._footprints = footprints
        self._on_gpus = inputs.machine.gpu_bytes is not None
        self._table_bytes = checkpoint.engram_table.rows * checkpoint.engram_table.row_bytes
        self._at = cache(lambda step: self._plan(step / _OFFLOAD_STEPS))
        self._most_steps = round(largest_offload(self._geometry, inputs.sequences) * _OFFLOAD_STEPS)
        self._cache_bytes = inputs.cache_bytes if inputs.switches.session_prefix else 0
        self._most_cache_bytes = self._cache_bytes or 0
        if self._cache_bytes is None:
            self._most_cache_bytes = min(
                most_auto_cache_bytes, AUTO_CACHE_SEQUENCES * footprints[0].least_pool.nbytes // inputs.sequences
            )

    def least(self) -> Plan:
        """The plan that takes no spare RAM. It tells whether these settings fit."""
        offload = self._inputs.offload
        plan = self._plan(self._least_offload() if offload is None else offload)
        shortfalls = []
        if self._card_excess(plan) > 0:
            has = f"has {_gib(self._machine.gpu_bytes or 0)}"
            hopeless = " No offload is enough." if offload is None else ""
            shortfalls.append(f"A card needs {_itemised(plan.gpu_bytes)} and {has}.{hopeless}")
        if self._host_excess(plan) > 0:
            allows = f"allows {_gib(self._machine.host_bytes)}"
            shortfalls.append(f"The host needs {_itemised(plan.host_bytes)} and {allows}.")
        return plan.model_copy(
            update={"shortfall": " ".join(shortfalls) or None, "least_host_bytes": sum(plan.host_bytes.values())}
        )

    def advised(self) -> Plan:
        """The plan with its spare RAM in use, or else with advice."""
        plan = self.least()
        if not plan.fits:
            return plan.model_copy(update={"advice": (*self._other_settings(), *self.more_memory(plan))})
        return self._with_spare_ram(plan)

    def final(self) -> Plan:
        """As `advised`, but on a machine with a surplus of RAM an automatic prefix cache grows further."""
        plan = self.advised()
        if not plan.fits or self._cache_bytes is not None:
            return plan
        held = plan.host_bytes["Engram table"] if self._inputs.engram_bytes is None else 0
        if (surplus := self._surplus(plan) + held) <= 0:
            return plan
        # A GiB to spare, so that the table stays whole if the real cards hold a little less than planned.
        for_table = self._table_bytes + GIB if self._inputs.engram_bytes is None else 0
        most = AUTO_CACHE_BYTES + max(int(_CACHE_SHARE_OF_SURPLUS * surplus), surplus - for_table)
        # The cards are planned again, as a larger pool takes more of their page tables.
        planner = Planner(self._checkpoint, self._inputs, self._footprints, most)
        grown = planner.least()
        return planner._with_spare_ram(grown) if grown.fits else plan

    def more_memory(self, plan: Plan) -> Iterator[Advice]:
        """The additions to the cards or the RAM with which the refused `plan` fits."""
        additions = [(max(0, self._card_excess(plan)), max(0, self._host_excess(plan)))]
        if self._on_gpus and self._inputs.offload is None and self._host_excess(plan) > 0:
            steps = range(round(plan.offload * _OFFLOAD_STEPS))
            too_many = bisect_left(steps, True, key=lambda step: self._host_excess(self._at(step)) > 0)
            if too_many:
                additions.append((self._card_excess(self._at(too_many - 1)), 0))
        for advice in (more_memory(*addition) for addition in additions):
            if self._changed(machine=advice.applied_to(self._machine)).least().fits:
                yield advice

    def _other_settings(self) -> Iterator[Advice]:
        """The changes that make it fit and leave the footprints as they are."""
        if self._inputs.offload is not None and (plan := self._changed(offload=None).least()).fits:
            yield Advice(text=f"--offload {plan.offload:g} or auto", flags={"--offload": f"{plan.offload:g}"})
        for flag, name in {"--cache-ram": "cache_bytes", "--engram-ram": "engram_bytes"}.items():
            if getattr(self._inputs, name) and self._changed(**{name: None}).least().fits:
                yield Advice.of({flag: "auto"})

    def _changed(self, **changes: Any) -> "Planner":
        inputs = replace(self._inputs, **changes)
        most = self._most_cache_bytes if self._cache_bytes is None else AUTO_CACHE_BYTES
        return Planner(self._checkpoint, inputs, self._footprints, most)

    def _with_spare_ram(self, least: Plan) -> Plan:
        """Spare RAM goes to spare host slots, then to an automatic prefix cache, and then to the Engram table."""
        offload = least.offload
        plan = self._plan(offload, spare_share := SPARE_SHARE)
        if self._ram_to_spare(plan) < 0:
            plan = self._plan(offload, spare_share := 0)
        cache_bytes = max(0, min(self._ram_to_spare(plan), self._most_cache_bytes))
        plan = self._plan(offload, spare_share, cache_bytes)
        if self._surplus(plan) >= _LEAST_AUTO_ENGRAM_SHARE * self._table_bytes:
            plan = self._plan(offload, spare_share, cache_bytes, self._surplus(plan))
        return plan.model_copy(update={"least_host_bytes": least.least_host_bytes})

    def _least_offload(self) -> float:
        """The least offload that fits the cards, or the largest possible if none does."""
        if self._card_excess(self._at(0)) <= 0:
            return 0
        steps = range(self._most_steps)
        return bisect_left(steps, True, lo=1, key=lambda step: self._card_excess(self._at(step)) <= 0) / _OFFLOAD_STEPS

    def _card_excess(self, plan: Plan) -> int:
        return sum(plan.gpu_bytes.values()) - (self._machine.gpu_bytes or 0)

    def _host_excess(self, plan: Plan) -> int:
        return sum(plan.host_bytes.values()) - self._machine.host_bytes

    def _ram_to_spare(self, plan: Plan) -> int:
        return self._machine.free_bytes - allowances.SYSTEM_BYTES - sum(plan.host_bytes.values())

    def _surplus(self, plan: Plan) -> int:
        """The spare RAM that may go to the Engram table, or to the prefix cache beyond AUTO_CACHE_BYTES."""
        return self._ram_to_spare(plan) - int(_UNTOUCHED_SHARE * self._machine.free_bytes)

    def _plan(
        self, offload: float, spare_share: float = 0, auto_cache_bytes: int = 0, auto_engram_bytes: int = 0
    ) -> Plan:
        engram_bytes = auto_engram_bytes if self._inputs.engram_bytes is None else self._inputs.engram_bytes
        engram_bytes = min(engram_bytes, self._table_bytes)
        least_pool = self._footprints[0].least_pool
        cache_pages = (auto_cache_bytes if self._cache_bytes is None else self._cache_bytes) // least_pool.page_bytes
        pool = replace(least_pool, pages=least_pool.pages + cache_pages)
        by_footprint = {
            footprint: RankPlan(
                footprint=footprint,
                store=plan_store(
                    self._geometry,
                    footprint.expert_bytes,
                    offload,
                    sequences=self._inputs.sequences,
                    decode_bytes=footprint.decode_bytes,
                    prefill_bytes=footprint.largest_workspace_bytes,
                    stage_slots=self._switches.stage_slots,
                    lend=self._switches.lend_workspace,
                    spare_share=spare_share,
                ),
            )
            for footprint in set(self._footprints)
        }
        ranks = tuple(by_footprint[footprint] for footprint in self._footprints)
        held = [_held_by(rank) for rank in ranks]
        host = {
            "offloaded experts": sum(rank.store.host_bytes for rank in ranks),
            "token embedding": sum(rank.footprint.embedding_bytes for rank in ranks),
            "KV pool": least_pool.nbytes + len(ranks) * pool.snapshot_pages * pool.page_bytes * bool(pool.pages),
            "prefix cache": pool.nbytes - least_pool.nbytes,
            "Engram readers": sum(self._engram_bytes(rank) for rank in range(len(ranks))),
            "Engram table": engram_bytes,
            "drafts from the context": self._inputs.sequences
            * lookup_bytes(self._inputs.max_model_len)
            * bool(ranks[0].footprint.drafter_bytes),
            "rank processes": len(ranks) * allowances.RANK_PROCESS_BYTES,
            "vLLM and NCCL": allowances.server_bytes(len(ranks), self._on_gpus),
        }
        if image_bytes := ranks[0].footprint.image_host_bytes:
            host["vision"] = image_bytes
        gpu = {}
        if self._on_gpus:
            gpu = max(held, key=lambda items: sum(items.values())) | self._card_allowances(offload)
        else:
            host = {item: sum(items[item] for items in held) for item in held[0]} | host
        return Plan(
            inputs=self._inputs,
            offload=offload,
            ranks=ranks,
            pool=pool,
            gpu_bytes=gpu,
            host_bytes=host,
            engram_share=engram_bytes / self._table_bytes,
        )

    def _card_allowances(self, offload: float) -> dict[str, int]:
        world_size = len(self._footprints)
        peers = world_size > 1 and self._switches.peer_comm
        message = allowances.decode_message_bytes(self._geometry, world_size, self._inputs.sequences)
        return {
            "page tables": self._most_pinned_bytes(offload) // allowances.PINNED_BYTES_PER_TABLE_BYTE,
            "peer buffers": peer_memory_bytes(world_size, message) if peers else 0,
            "scratch": allowances.SCRATCH_BYTES,
            CONTEXT_ITEM: allowances.context_bytes(world_size) + allowances.graph_bytes(self._inputs.sequences),
            "margin": allowances.MARGIN_BYTES,
        }

    def _most_pinned_bytes(self, offload: float) -> int:
        """An upper bound on one rank's pinned host memory, so that the cards can be planned before the host."""
        footprint = self._footprints[0]
        routed_bytes = self._geometry.experts * sum(footprint.expert_bytes)
        ring_bytes = ring_size(self._geometry, self._switches.stage_slots) * max(footprint.expert_bytes)
        rounding_bytes = 3 * sum(set(footprint.expert_bytes))  # of each size class's missing, spare and lent slots
        host_arena_bytes = int((offload + SPARE_SHARE) * routed_bytes) + footprint.largest_workspace_bytes + ring_bytes
        pool_bytes = footprint.least_pool.nbytes + self._most_cache_bytes
        return host_arena_bytes + rounding_bytes + footprint.embedding_bytes + pool_bytes

    def _engram_bytes(self, rank: int) -> int:
        geometry, world_size = self._geometry, len(self._footprints)
        rows = len(share(geometry.engram_columns, rank, world_size)) * len(geometry.engram_layers)
        readers, chunk = engram_readers(self._switches, world_size), self._inputs.chunk
        return engram_host_bytes(self._checkpoint.engram_table.row_bytes, rows, chunk, readers, CACHE_BYTES)


def engram_readers(switches: Switches, world_size: int) -> int:
    """One rank's share of the Engram readers."""
    return max(1, switches.engram_readers // world_size)


def _held_by(rank: RankPlan) -> dict[str, int]:
    return {
        "resident experts": rank.store.gpu_slot_bytes,
        "dense weights": rank.footprint.dense_bytes,
        "drafter": rank.footprint.drafter_bytes,
        "KV": rank.footprint.kv_bytes,
        "workspace": rank.store.dedicated_bytes + rank.footprint.input_bytes,
    }


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.2f} GiB"


def _itemised(items: dict[str, int]) -> str:
    listed = ", ".join(f"{item} {nbytes / GIB:.2f}" for item, nbytes in items.items() if nbytes)
    return f"{_gib(sum(items.values()))} ({listed})"
