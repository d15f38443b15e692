"""The memory plan: what each card and the host will hold. A rank allocates what its plan says, once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel, ConfigDict

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.slices import rank_slices, share
from v41.comm.peer import peer_memory_bytes
from v41.engine.plan import allowances
from v41.engine.plan.footprint import Footprint, measure
from v41.engine.speculation.lookup import lookup_bytes
from v41.errors import InputError
from v41.memory.engram.reader import CACHE_BYTES, engram_host_bytes
from v41.memory.experts.slots import SPARE_SHARE, StorePlan, largest_offload, plan_store, ring_size
from v41.memory.kv.pages import PoolPlan
from v41.ops.cuda.backend import check_geometry
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.toolchain.sources import kernel_table
from v41.settings.machine import GIB, Machine
from v41.settings.switches import Switches

_OFFLOAD_STEPS = 1000  # an automatic offload is a multiple of a thousandth

AUTO_CACHE_BYTES = 8 * GIB
AUTO_CACHE_SEQUENCES = 64
"""An automatic prefix cache takes the spare RAM, up to AUTO_CACHE_BYTES or this many sequences."""

AUTO_SEQUENCES = (4, 2, 1)
"""An automatic --max-num-seqs is the first of these that fits."""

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
    problem: str | None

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
        return self.problem is None

    @property
    def resident_expert_fraction(self) -> float:
        """The share of the routed experts' bytes that is on the GPU during decode."""
        return min(rank.store.resident_fraction for rank in self.ranks)

    def summary(self) -> str:
        card = f"{_gib(sum(self.gpu_bytes.values()))} on each card, " if self.gpu_bytes else ""
        return (
            f"{self.resident_expert_fraction:.1%} of the routed experts resident, {card}"
            f"{_gib(sum(self.host_bytes.values()))} of host memory, {self.max_model_len:,} tokens of context, "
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
    sequences: int | None = 1,
) -> Plan:
    """Plans memory without using CUDA.

    `offload` defaults to the least that fits the cards, `cache_bytes` to what RAM allows, and `sequences`, if None,
    to the most of AUTO_SEQUENCES that fit.
    """
    geometry = checkpoint.geometry
    most = kernel_table()["fetch_experts"].constants["MAX_PICKS"] // (SEQUENCE_ROWS * geometry.experts_per_token)
    if sequences is not None and sequences > most:
        raise InputError(f"--max-num-seqs is {sequences}, but this model takes up to {most}")
    possible = (
        count for count in AUTO_SEQUENCES if count <= most and (offload or 0) <= largest_offload(geometry, count)
    )
    for count in [sequences] if sequences else [*possible] or [1]:
        inputs = PlanInputs(machine, max_model_len, min(chunk, max_model_len), offload, cache_bytes, switches, count)
        plan = _Planner(
            checkpoint, inputs, _footprints(checkpoint, drafter, world_size, inputs), AUTO_CACHE_BYTES
        ).best()
        if plan.fits:
            break
    return plan


def replan(plan: Plan, checkpoint: Checkpoint, free_bytes: int) -> Plan:
    """`plan` for cards that have `free_bytes` once the context, the kernels, NCCL and the peer buffers exist.

    The KV pool has been made by then, so an automatic prefix cache can shrink but not grow.
    """
    card_bytes = free_bytes + allowances.CONTEXT_BYTES + plan.gpu_bytes["peer buffers"]
    if plan.inputs.offload is not None:  # the user's figure may use up the margin
        card_bytes += allowances.MARGIN_BYTES
    inputs = replace(plan.inputs, machine=replace(plan.inputs.machine, gpu_bytes=card_bytes))
    return _Planner(checkpoint, inputs, [rank.footprint for rank in plan.ranks], plan.host_bytes["prefix cache"]).best()


def _footprints(
    checkpoint: Checkpoint, drafter: DrafterFiles | None, world_size: int, inputs: PlanInputs
) -> list[Footprint]:
    on_gpus, switches = inputs.machine.gpu_bytes is not None, inputs.switches
    if on_gpus:
        for geometry in (checkpoint.geometry, *([] if drafter is None else [drafter.geometry.stages])):
            check_geometry(geometry, down_parts=1 if switches.down_rows else world_size)
    # Ranks usually hold slices of the same shapes, and measuring takes a second.
    by_shapes: dict[object, Footprint] = {}
    footprints = []
    for rank in range(world_size):
        slices = rank_slices(checkpoint, rank, world_size, switches.down_rows).values()
        shapes = tuple((len(part.rows), len(part.columns), part.nbytes) for part in slices)
        if shapes not in by_shapes:
            by_shapes[shapes] = measure(
                checkpoint,
                drafter,
                rank,
                world_size,
                inputs.max_model_len,
                inputs.chunk,
                switches,
                on_gpus,
                inputs.sequences,
            )
        footprints.append(by_shapes[shapes])
    return footprints


class _Planner:
    def __init__(
        self, checkpoint: Checkpoint, inputs: PlanInputs, footprints: Sequence[Footprint], most_auto_cache_bytes: int
    ) -> None:
        self._checkpoint = checkpoint
        self._geometry = checkpoint.geometry
        self._inputs = inputs
        self._machine = inputs.machine
        self._switches = inputs.switches
        self._footprints = footprints
        self._on_gpus = inputs.machine.gpu_bytes is not None
        self._cache_bytes = inputs.cache_bytes if inputs.switches.session_prefix else 0
        self._most_cache_bytes = self._cache_bytes or 0
        if self._cache_bytes is None:
            self._most_cache_bytes = min(
                most_auto_cache_bytes, AUTO_CACHE_SEQUENCES * footprints[0].least_pool.nbytes // inputs.sequences
            )

    def best(self) -> Plan:
        least = self.least_offload()
        plan = self.plan(least if self._inputs.offload is None else self._inputs.offload)
        problems = []
        if self.card_excess(plan) > 0:
            problems.append(self.card_problem(plan, least))
        if self.host_excess(plan) > 0:
            problems.append(self.host_problem(plan, least))
        return plan.model_copy(update={"problem": " ".join(problems) or None})

    def plan(self, offload: float) -> Plan:
        """The plan for `offload`. Spare RAM goes first to spare host slots, then to an automatic prefix cache."""
        plan = self._plan(offload, spare_share := SPARE_SHARE)
        if self._ram_to_spare(plan) < 0:
            plan = self._plan(offload, spare_share := 0)
        if self._cache_bytes is not None:
            return plan
        return self._plan(offload, spare_share, max(0, min(self._ram_to_spare(plan), self._most_cache_bytes)))

    def least_offload(self) -> float:
        """The least offload that fits the cards, or the largest possible if none does."""
        low, high = 0, round(largest_offload(self._geometry, self._inputs.sequences) * _OFFLOAD_STEPS)
        if self.card_excess(self._plan(0, 0)) <= 0:
            return 0
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (
                (middle, high) if self.card_excess(self._plan(middle / _OFFLOAD_STEPS, 0)) > 0 else (low, middle)
            )
        return high / _OFFLOAD_STEPS

    def card_excess(self, plan: Plan) -> int:
        return sum(plan.gpu_bytes.values()) - (self._machine.gpu_bytes or 0)

    def host_excess(self, plan: Plan) -> int:
        return sum(plan.host_bytes.values()) - self._machine.host_bytes

    def _ram_to_spare(self, plan: Plan) -> int:
        machine = self._machine
        free_bytes = machine.host_bytes if machine.host_free_bytes is None else machine.host_free_bytes
        return free_bytes - allowances.SYSTEM_BYTES - sum(plan.host_bytes.values())

    def card_problem(self, plan: Plan, least: float) -> str:
        remedy = f"--offload {least:g} or auto would fit"
        if self.card_excess(self._plan(least, 0)) > 0:
            remedy = (
                "No offload is enough: use more or larger cards, or lower --max-model-len (KV) or --chunk (workspace)"
            )
        return f"A card needs {_itemised(plan.gpu_bytes)} and has {_gib(self._machine.gpu_bytes or 0)}. {remedy}."

    def host_problem(self, plan: Plan, least: float) -> str:
        excess = self.host_excess(plan)
        remedy = f"It would fit with {_gib(excess)} more RAM"
        if plan.offload > least and self.host_excess(self.plan(least)) <= 0:
            remedy += f", or with --offload {least:g} or auto"
        elif excess <= plan.host_bytes["prefix cache"]:
            remedy += ", or with a smaller --cache-ram"
        elif self._on_gpus and excess < sum(rank.store.host_bytes for rank in plan.ranks):
            remedy += f", or about {_gib(math.ceil(excess / len(plan.ranks)))} more on each card"
        return f"The host needs {_itemised(plan.host_bytes)} and allows {_gib(self._machine.host_bytes)}. {remedy}."

    def _plan(self, offload: float, spare_share: float, auto_cache_bytes: int = 0) -> Plan:
        least_pool = self._footprints[0].least_pool
        cache_pages = (self._cache_bytes or auto_cache_bytes) // least_pool.page_bytes
        pool = replace(least_pool, pages=least_pool.pages + cache_pages)
        ranks = tuple(
            RankPlan(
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
            for footprint in self._footprints
        )
        held = [_held_by(rank) for rank in ranks]
        host = {
            "offloaded experts": sum(rank.store.host_bytes for rank in ranks),
            "token embedding": sum(rank.footprint.embedding_bytes for rank in ranks),
            "KV pool": least_pool.nbytes + len(ranks) * pool.snapshot_pages * pool.page_bytes * bool(pool.pages),
            "prefix cache": pool.nbytes - least_pool.nbytes,
            "Engram readers": sum(self._engram_bytes(rank) for rank in range(len(ranks))),
            "drafts from the context": self._inputs.sequences
            * lookup_bytes(self._inputs.max_model_len)
            * bool(ranks[0].footprint.drafter_bytes),
            "rank processes": len(ranks) * allowances.RANK_PROCESS_BYTES,
            "vLLM and NCCL": allowances.server_bytes(len(ranks), self._on_gpus),
        }
        gpu = {}
        if self._on_gpus:
            gpu = max(held, key=lambda items: sum(items.values())) | self._card_allowances(offload)
        else:
            host = {item: sum(items[item] for items in held) for item in held[0]} | host
        return Plan(
            inputs=self._inputs, offload=offload, ranks=ranks, pool=pool, gpu_bytes=gpu, host_bytes=host, problem=None
        )

    def _card_allowances(self, offload: float) -> dict[str, int]:
        world_size = len(self._footprints)
        peers = world_size > 1 and self._switches.peer_comm
        message = allowances.decode_message_bytes(self._geometry, world_size, self._inputs.sequences)
        return {
            "page tables": self._most_pinned_bytes(offload) // allowances.PINNED_BYTES_PER_TABLE_BYTE,
            "peer buffers": peer_memory_bytes(world_size, message) if peers else 0,
            "scratch": allowances.SCRATCH_BYTES,
            CONTEXT_ITEM: allowances.CONTEXT_BYTES + allowances.graph_bytes(self._inputs.sequences),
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
    listed = ", ".join(f"{item} {nbytes / GIB:.2f}" for item, nbytes in items.items())
    return f"{_gib(sum(items.values()))} ({listed})"
