"""The caches that ours is measured against. Both start as ours does, see only decode rounds, and never lend a slot.

Each takes the experts that every round uses, as rising ids (layer × experts + number), and gives each round's misses.
"""

from collections.abc import Sequence

import numpy as np

from v41.memory.experts.placement import NOWHERE, Placement
from v41.memory.experts.slots import StorePlan

_ABSENT = -1


def used_ids(picks: np.ndarray, experts: int) -> np.ndarray:
    """The distinct expert ids in a round's `picks` [layers, rows, k]."""
    ids = picks + experts * np.arange(len(picks))[:, None, None]
    return np.flatnonzero(np.bincount(ids.ravel()))


def per_layer_lru_misses(rounds: Sequence[np.ndarray], layers: int, experts: int, slots_a_layer: int) -> np.ndarray:
    """Each round's misses with an LRU for each layer. A miss never evicts an expert that the same round needs."""
    stamps = np.tile(-np.arange(experts), (layers, 1))
    absent = experts - slots_a_layer
    misses = np.empty(len(rounds), dtype=np.int64)
    for index, ids in enumerate(rounds):
        layer, expert = np.divmod(ids, experts)
        oldest_held = np.partition(stamps, absent, axis=1)[:, absent]
        misses[index] = np.count_nonzero(stamps[layer, expert] < oldest_held[layer])
        stamps[layer, expert] = (index + 1) * experts - expert
    return misses


def belady_misses(rounds: Sequence[np.ndarray], plan: StorePlan) -> np.ndarray:
    """Each round's misses under Belady's optimal policy, which evicts the expert that is needed last."""
    layers, experts = len(plan.expert_bytes), plan.experts
    all_ids = np.arange(layers * experts).reshape(layers, experts)
    size_class_members = {
        layer: all_ids[list(size_class.layers)].ravel()
        for size_class in plan.size_classes
        for layer in size_class.layers
    }
    first_uses, next_uses = _future(rounds, layers, experts)
    start = Placement(plan)
    due = np.where(start.gpu_offsets.ravel() == NOWHERE, _ABSENT, first_uses)

    misses = np.zeros(len(rounds), dtype=np.int64)
    for index, (ids, later) in enumerate(zip(rounds, next_uses, strict=True)):
        while (missing := ids[due[ids] == _ABSENT]).size:
            layer = missing[0] // experts
            done = ids.searchsorted(layer * experts)
            due[ids[:done]] = later[:done]
            ids, later = ids[done:], later[done:]
            members = size_class_members[layer]
            due[members[due[members].argmax()]] = _ABSENT
            due[missing[0]] = index * layers + layer
            misses[index] += 1
        due[ids] = later
    return misses


def _future(rounds: Sequence[np.ndarray], layers: int, experts: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """When each expert is first used, and when each round's are used again. Time is round × layers + layer."""
    upcoming = np.full(layers * experts, len(rounds) * layers)
    next_uses = []
    for index, ids in reversed(list(enumerate(rounds))):
        next_uses.append(upcoming[ids])
        upcoming[ids] = index * layers + ids // experts
    return upcoming, next_uses[::-1]
