"""Streams a prefill's cold experts through a ring of GPU slots, without making them resident.

The experts form one list, by layer and number, and the i-th goes to slot i % slots. A slot is refilled as soon as the
tile that read it has been issued, so copies run ahead of the model across tiles and layers.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from v41.memory.experts.placement import NOWHERE, Placement
from v41.memory.experts.slots import StorePlan
from v41.memory.transfers import AddressCopy, TransferQueue
from v41.ops.operands import ExpertTile
from v41.settings.switches import Switches

TILE_EXPERTS = 64
LEAST_TILE_PICKS = 9216
"""A little over the mean picks of TILE_EXPERTS experts in 8,192 tokens, so that a few are not left for a last tile."""

BATCH_EXPERTS = 16
"""How many copies share one CUDA event. Few, so that a tile does not wait long for the next tile's experts."""

LEAST_RING_SLOTS = 16
TOKENS_PER_RING_SLOT = 16


def swept_layers(layer_tokens: Sequence[int], switches: Switches) -> int:
    """How many leading layers are swept: they have so many tokens that all cold experts are staged, picked or not."""
    return sum(tokens > switches.routed_prefill_max for tokens in layer_tokens) if switches.stage_ring else 0


def first_ring_slots(plan: StorePlan, layer_tokens: Sequence[int], switches: Switches) -> int:
    """The ring slots that a chunk borrows at first. A short chunk picks few cold experts in a layer."""
    if swept_layers(layer_tokens, switches):
        return plan.ring_slots
    return min(plan.ring_slots, max(LEAST_RING_SLOTS, layer_tokens[0] // TOKENS_PER_RING_SLOT))


def tile_picks(tokens: int, k: int) -> int:
    """The most picks in one tile. It is at least `tokens`, since every token may pick the same expert."""
    return min(tokens * k, max(tokens, LEAST_TILE_PICKS))


def cut_tiles(starts: np.ndarray, swept: bool, ring_slots: int, most_picks: int) -> Iterator[ExpertTile]:
    """Cuts a layer's experts into tiles by the routing alone, so the ranks agree whatever each has resident.

    A tile must fit the ring even if no expert is resident. In a sweep it takes half, so that the other half can fill
    meanwhile. Otherwise only picked experts count, and few of those are cold, so a short prompt has few launches.
    """
    first, experts, rows = 0, len(starts) - 1, starts.tolist()
    counted: Sequence[int]
    if swept:
        counted, most_counted = range(experts + 1), max(1, min(TILE_EXPERTS, ring_slots // 2))
    else:
        counted, most_counted = [0, *(starts[1:] > starts[:-1]).cumsum().tolist()], ring_slots
    while first < experts:
        stop = min(_reach(counted, first, most_counted), _reach(rows, first, most_picks))
        yield ExpertTile(range(first, stop), range(rows[first], rows[stop]), rows[first:stop])
        first = stop


def _reach(running_sums: Sequence[int], first: int, most: int) -> int:
    return bisect_right(running_sums, running_sums[first] + most) - 1


class StagingPass:
    """One prefill chunk's ring, which starts at the byte `ring_start` of the arena.

    The cold experts of a swept layer are copied without waiting for the routing. The other layers stage only what is
    picked. The placement must stay as it is while a pass lasts, so a chunk starts a new one after a round.
    """

    def __init__(
        self,
        plan: StorePlan,
        placement: Placement,
        arena_address: int,
        host_arena_address: int,
        queue: TransferQueue,
        ring_start: int,
        ring_slots: int,
        swept: range,
        ahead: bool,
    ) -> None:
        self.ring_start = ring_start
        self.ring_slots = ring_slots  # may grow between layers that are not swept
        self.swept_layers = swept.stop
        self._unlisted = swept  # the swept layers whose experts are not in `_listed` yet
        self._plan = plan
        self._placement = placement
        self._arena_address = arena_address
        self._host_arena_address = host_arena_address
        self._queue = queue
        self._ahead = ahead
        self._listed: list[list[int]] = []
        self._issued = self._released = 0
        self._tile_ends: deque[int] = deque()  # where each of the layer's remaining tiles ends in `_listed`
        self._jobs: deque[tuple[int, int]] = deque()  # (index of its first expert, id) of each copy job
        self.staged_bytes = 0

    def sweep_to(self, stop_layer: int) -> None:
        """Lets the copies run ahead through the swept layers below `stop_layer`."""
        layers = self._unlisted[: max(0, stop_layer - self._unlisted.start)]
        self._unlisted = self._unlisted[len(layers) :]
        for layer in layers:
            cold = np.flatnonzero(self._placement.gpu_offsets[layer] == NOWHERE)
            self._listed += [[layer, expert] for expert in cold.tolist()]
        self._run_ahead()

    def cold_experts(self, layer: int, picked: np.ndarray) -> np.ndarray:
        """The non-resident experts that `layer` has to stage."""
        cold = self._placement.gpu_offsets[layer] == NOWHERE
        (experts,) = (cold if layer < self.swept_layers else cold & picked).nonzero()
        return np.asarray(experts)

    def begin_layer(self, layer: int, cold: np.ndarray, tiles: Sequence[ExpertTile]) -> np.ndarray:
        """The layer's slot table. An entry in the ring is good only from `acquire` to `release` of its tile.

        The queue's mark must lie after the last work that has used the ring's memory.
        """
        slots: np.ndarray = self._placement.gpu_offsets[layer].copy()
        start = self._released
        slots[cold] = [self._slot(index) for index in range(start, start + len(cold))]
        self._tile_ends = deque((start + cold.searchsorted([tile.experts.stop for tile in tiles])).tolist())
        if layer >= self.swept_layers:
            self._listed += [[layer, expert] for expert in cold.tolist()]
        self._run_ahead(from_mark=True)
        return slots

    def acquire(self) -> None:
        """Makes the model's stream wait for the experts of the layer's next tile."""
        self._issue(self._tile_ends[0])
        self._join(self._tile_ends[0])

    def release(self) -> None:
        self._released = self._tile_ends.popleft()
        self._run_ahead()

    def finish(self) -> None:
        self._join(self._issued)

    def _slot(self, index: int) -> int:
        return self.ring_start + index % self.ring_slots * self._plan.ring_slot_bytes

    def _run_ahead(self, from_mark: bool = False) -> None:
        if self._ahead:
            self._issue(min(self._released + self.ring_slots, len(self._listed)), from_mark)

    def _issue(self, stop: int, from_mark: bool = False) -> None:
        while self._issued < stop:
            tile_end = next((end for end in self._tile_ends if end > self._issued), stop)
            batch = range(self._issued, min(self._issued + BATCH_EXPERTS, tile_end, stop))
            copies = [self._copy(index) for index in batch]
            self._jobs.append((batch.start, self._queue.copy_addresses(copies, from_mark)))
            self.staged_bytes += sum(nbytes for _, _, nbytes in copies)
            self._issued = batch.stop

    def _join(self, stop: int) -> None:
        while self._jobs and self._jobs[0][0] < stop:
            self._queue.join(self._jobs.popleft()[1])

    def _copy(self, index: int) -> AddressCopy:
        layer, expert = self._listed[index]
        home = int(self._placement.host_offsets[layer, expert])
        assert home != NOWHERE  # a cold expert is on the host
        return self._arena_address + self._slot(index), self._host_arena_address + home, self._plan.expert_bytes[layer]
