"""How a rank's two arenas are cut into expert slots.

The GPU arena is a part set aside for good, then the slots. The rounds' workspace starts at its first byte. Prefills'
workspaces and the staging ring follow, and borrow the slots that they reach into. So the slots of all size classes are
interleaved: any loan takes an equal share of each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from v41.checkpoint.geometry import Geometry
from v41.errors import InputError
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.workspace import aligned

SPARE_SHARE = 0.04
"""Host slots beyond those that are needed, as a share of the experts. They let write-backs run in the background."""

_SLACK = 1e-9  # lets a share such as 1 - 0.8 of ten experts count as two


@dataclass(frozen=True)
class SizeClass:
    """The layers whose experts share one size of slot."""

    layers: tuple[int, ...]
    slot_bytes: int
    gpu_slots: int = 0
    host_slots: int = 0


@dataclass(frozen=True)
class StorePlan:
    expert_bytes: tuple[int, ...]  # by layer
    experts: int  # of a layer
    round_experts: int
    size_classes: tuple[SizeClass, ...]
    decode_bytes: int  # the rounds' workspace, which is part of the next
    dedicated_bytes: int
    ring_slots: int  # at most; none if every expert always stays on the GPU

    @property
    def gpu_slot_bytes(self) -> int:
        return sum(size_class.gpu_slots * size_class.slot_bytes for size_class in self.size_classes)

    @property
    def host_bytes(self) -> int:
        return sum(size_class.host_slots * size_class.slot_bytes for size_class in self.size_classes)

    @property
    def ring_slot_bytes(self) -> int:
        return max(self.expert_bytes)

    def loan_bytes(self, workspace_bytes: int, ring_slots: int) -> int:
        """The bytes that a prefill borrows. Its staging ring comes after its workspace, so that the ring can grow."""
        return self.decode_bytes + aligned(workspace_bytes) + aligned(ring_slots * self.ring_slot_bytes)

    @property
    def resident_fraction(self) -> float:
        """The share of the experts' bytes that is on the GPU during decode."""
        resident = sum(
            size_class.gpu_slots * sum(self.expert_bytes[layer] for layer in size_class.layers) / len(size_class.layers)
            for size_class in self.size_classes
        )
        return resident / (self.experts * sum(self.expert_bytes))

    @cached_property
    def gpu_layout(self) -> NDArray[np.int64]:
        """Each GPU slot's offset and size class, [slots, 2]."""
        return self._layout([size_class.gpu_slots for size_class in self.size_classes], self.dedicated_bytes)

    @cached_property
    def host_layout(self) -> NDArray[np.int64]:
        return self._layout([size_class.host_slots for size_class in self.size_classes], 0)

    def _layout(self, counts: list[int], start: int) -> NDArray[np.int64]:
        places = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
        size_classes = np.repeat(np.arange(len(counts)), counts)[np.argsort(places, kind="stable")]
        sizes = np.array([size_class.slot_bytes for size_class in self.size_classes])[size_classes]
        return np.stack([start + sizes.cumsum() - sizes, size_classes], axis=1).astype(np.int64)


def round_experts(geometry: Geometry, sequences: int) -> int:
    """The most experts that one layer can pick in a decode round. They must all be resident at once."""
    return min(geometry.experts, sequences * SEQUENCE_ROWS * geometry.experts_per_token)


def largest_offload(geometry: Geometry, sequences: int = 1) -> float:
    """The largest offload that leaves room for a round, rounded down to three places so that it can be typed."""
    least_share = round_experts(geometry, sequences) / (geometry.layers * geometry.experts)
    return math.floor(1000 * (1 - least_share) + _SLACK) / 1000


def plan_store(
    geometry: Geometry,
    expert_bytes: Sequence[int],
    offload: float,
    *,
    sequences: int = 1,
    decode_bytes: int = 0,
    prefill_bytes: int = 0,
    stage_slots: int = 0,
    lend: bool = True,
    spare_share: float = SPARE_SHARE,
) -> StorePlan:
    """Sizes a rank's arenas. `decode_bytes` and `prefill_bytes` are the workspaces of the largest passes."""
    needed, largest = round_experts(geometry, sequences), largest_offload(geometry, sequences)
    if not 0 <= offload <= largest:
        raise InputError(
            f"--offload is {offload:g}, but a decode round needs {needed} experts on the GPU at once. "
            f"This model takes 0 to {largest:g}, or auto"
        )
    size_classes = _size_classes(geometry, expert_bytes, 1 - offload, needed)
    ring_slots = ring_size(geometry, stage_slots) if offload else 0
    plan = StorePlan(tuple(expert_bytes), geometry.experts, needed, size_classes, aligned(decode_bytes), 0, ring_slots)
    loan = plan.loan_bytes(prefill_bytes, ring_slots)
    lendable = _lendable_bytes(plan, beside_rounds=sequences > 1) if lend and offload else 0
    plan = replace(plan, dedicated_bytes=aligned(max(decode_bytes, loan - lendable)))

    offsets, owners = plan.gpu_layout.T
    lent = np.bincount(owners[offsets < loan], minlength=len(size_classes))

    def with_host_slots(size_class: SizeClass, lent_slots: int) -> SizeClass:
        members = len(size_class.layers) * geometry.experts
        needed = members - size_class.gpu_slots + lent_slots
        return replace(size_class, host_slots=min(members, needed + math.ceil(spare_share * members)) if needed else 0)

    return replace(plan, size_classes=tuple(map(with_host_slots, size_classes, lent.tolist())))


def ring_size(geometry: Geometry, stage_slots: int) -> int:
    """The staging ring's slots. More than two layers' experts would be of no use."""
    return min(stage_slots, 2 * geometry.experts)


def _lendable_bytes(plan: StorePlan, beside_rounds: bool) -> int:
    """How far into the slots a loan may reach. If rounds run while it lasts, each size class keeps a round's slots."""
    if not beside_rounds:
        return plan.gpu_slot_bytes
    offsets, owners = plan.gpu_layout.T
    first_kept = (offsets[owners == index][-plan.round_experts] for index in range(len(plan.size_classes)))
    return int(min(first_kept)) - plan.dedicated_bytes


def _size_classes(
    geometry: Geometry, expert_bytes: Sequence[int], resident_share: float, least_slots: int
) -> tuple[SizeClass, ...]:
    """A class for each size of expert. One that would be too small for a round joins the class nearest in size."""

    def size_class_of(layers: Sequence[int]) -> SizeClass:
        slots = math.floor(resident_share * len(layers) * geometry.experts + _SLACK)
        return SizeClass(tuple(sorted(layers)), max(expert_bytes[layer] for layer in layers), slots)

    sizes = sorted(set(expert_bytes))
    size_classes = [size_class_of([layer for layer, own in enumerate(expert_bytes) if own == size]) for size in sizes]
    while (small := min(size_classes, key=lambda size_class: size_class.gpu_slots)).gpu_slots < least_slots:
        size_classes.remove(small)
        nearest = min(size_classes, key=lambda size_class: abs(size_class.slot_bytes - small.slot_bytes))
        size_classes[size_classes.index(nearest)] = size_class_of(small.layers + nearest.layers)
    return tuple(size_classes)
