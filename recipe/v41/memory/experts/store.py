"""Holds this rank's slice of every routed expert, on its GPU or in host memory. docs/memory.md explains the design."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from v41.memory.experts.lane import Lane, LaneClient
from v41.memory.experts.placement import NOWHERE, MoveKind, Placement
from v41.memory.experts.slots import StorePlan
from v41.memory.experts.staging import StagingPass, cut_tiles, first_ring_slots, swept_layers, tile_picks
from v41.memory.experts.trace import TraceWriter
from v41.memory.host_buffer import HostBuffer, Readback
from v41.memory.transfers import AddressCopy, TransferQueue, Transfers, copy_addresses_now
from v41.ops.matrix import ExpertLayout, RoutedExperts
from v41.ops.operands import ExpertTile, Fetcher, Routing, SortedPicks
from v41.ops.toolchain.launcher import Launcher
from v41.ops.workspace import aligned
from v41.settings.switches import Switches

PROMPT_TAIL_TOKENS = 64
"""The eviction policy sees the picks of this many tokens at a prompt's end."""


class ExpertSource(Protocol):
    """What the model needs of a store."""

    @property
    def layers(self) -> Sequence[RoutedExperts]: ...

    def put(self, layer: int, expert: int, packed: Tensor) -> None: ...

    def fetcher(self, layer: int) -> Fetcher | None:
        """The `Fetcher` for a decode round's `Ops.route`, or None if the source does not need the picks."""

    def tiles(self, layer: int, routing: Routing, picks: SortedPicks) -> Iterator[tuple[ExpertTile, RoutedExperts]]:
        """A prefill's tiles, by rising expert. A tile's experts are on the device until the next is asked for."""


@dataclass
class _Chunk:
    """A prefill chunk that has begun, and may be paused."""

    workspace_stop: int  # counted from the end of the rounds' workspace
    ring_slots: int
    swept_layers: int
    busy_layers: int  # those that have any token
    prompt_tail: list[np.ndarray] | None  # each layer's last picks, if the chunk ends its prompt
    shared: bool = False


class ExpertStore:
    """One rank's expert cache. It owns the GPU arena and the transfer queues, which passes borrow.

    Without `launcher` it runs on a CPU.
    """

    def __init__(
        self,
        plan: StorePlan,
        layouts: Sequence[ExpertLayout],
        device: torch.device,
        switches: Switches,
        launcher: Launcher | None = None,
        profile: np.ndarray | None = None,
    ) -> None:
        self.recorder: TraceWriter | None = None
        self.placement = Placement(plan, profile)
        self.lane = Lane(self.placement, device, switches.spin_waits)
        self._plan = plan
        self._device = device
        self._switches = switches
        self._arena = torch.empty(plan.dedicated_bytes + plan.gpu_slot_bytes, dtype=torch.uint8, device=device)
        self._host_arena = HostBuffer(plan.host_bytes, device)
        self._table = torch.tensor(self.placement.gpu_offsets, device=device)
        self._staged_table = torch.empty_like(self._table[0])
        self.layers = [
            RoutedExperts(layout, self._arena, row) for layout, row in zip(layouts, self._table, strict=True)
        ]
        staged = {layout: RoutedExperts(layout, self._arena, self._staged_table) for layout in layouts}
        self._staged_layers = [staged[layout] for layout in layouts]
        self._client = LaneClient(self.lane, self._arena, self._host_arena, self._table, launcher)
        self._readback = Readback(plan.experts + 1 + PROMPT_TAIL_TOKENS * plan.round_experts, device)
        self.transfers = Transfers(device)
        self._inward, self._outward = self.transfers.inward, self.transfers.outward
        self._due_loads: np.ndarray | None = None  # from a round's start until they are issued
        self._background: list[tuple[TransferQueue, int]] = []  # the jobs beside the round
        self._round_is_running = False
        self._host_seconds = 0.0
        self._table_is_stale = True
        self._chunks: list[_Chunk] = []  # only the last may run; each one's workspace lies above the one before
        self._staging: StagingPass | None = None  # of the last chunk, until something else runs
        self._staged_bytes = 0

    def put(self, layer: int, expert: int, packed: Tensor) -> None:
        """Stores an expert at load time, in its initial slot on the GPU or the host."""
        arena, offset = self._arena, self.placement.gpu_offsets[layer, expert]
        if offset == NOWHERE:
            arena, offset = self._host_arena.tensor, self.placement.host_offsets[layer, expert]
        arena[offset : offset + len(packed)] = packed

    @property
    def decode_memory(self) -> Tensor:
        return self._arena[: self._plan.decode_bytes]

    @contextmanager
    def round(self, rows: int, k: int, keep_loan: bool = False) -> Iterator[None]:
        """A context for one decode round. On exit the device has finished it; a failed round raises FaultError.

        It takes back what prefills have borrowed, unless a chunk is paused or `keep_loan` says that more will come.
        """
        self.lane.check()
        began = perf_counter()
        self._end_staging()
        if not (keep_loan or self._chunks):
            self.placement.give_back()
        self._due_loads = loads = self.placement.start_loads()
        if self._table_is_stale or len(loads):  # a load may evict
            self._catch_up()
        self._table_is_stale = len(loads) > 0  # the loads arrive after this round
        self.lane.start_round()
        self._round_is_running = True
        self._host_seconds += perf_counter() - began
        yield
        self.await_round()
        began = perf_counter()
        self.lane.finish_round()
        if self.recorder is not None:
            self.recorder.round(self.lane.last_picks(rows * k).reshape(-1, rows, k))
        if self._background:
            self._background = []
            self.placement.finish_background()
        self._host_seconds += perf_counter() - began

    def start_background(self) -> None:
        """Issues the copies that run beside the round. Call it within `round`, after the last launch."""
        if (loads := self._due_loads) is not None:
            self._due_loads = None
            self._background = self._copy_background(loads, self.lane.take_write_backs())

    def await_round(self) -> None:
        """Waits for the round and the copies beside it, if there is one."""
        if self._round_is_running:
            self._round_is_running = False
            self.start_background()
            for queue, job in self._background:
                queue.wait(job)
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()

    def fetcher(self, layer: int) -> Fetcher:
        return self._client.fetcher(layer)

    @contextmanager
    def prefill(
        self, workspace_bytes: int, layer_tokens: Sequence[int], ends_prompt_of: int | None, shared: bool = False
    ) -> Iterator[Tensor]:
        """A context for one prefill chunk. It yields the workspace, which stays lent until a round takes it back.

        `layer_tokens` never rises. `ends_prompt_of` is the prompt's count of new tokens, if this chunk is its last.
        Between its layers, rounds may run, and so may another chunk from start to end. `shared` is as in `stage`.
        """
        self.lane.check()
        self._end_staging()
        start = self._chunks[-1].workspace_stop if self._chunks else 0
        tail: list[np.ndarray] = []
        chunk = _Chunk(
            start + aligned(workspace_bytes),
            first_ring_slots(self._plan, layer_tokens, self._switches),
            swept_layers(layer_tokens, self._switches),
            sum(map(bool, layer_tokens)),
            None if ends_prompt_of is None else tail,
        )
        self._chunks.append(chunk)
        try:
            self.stage(0, shared)
            yield self._arena[self._plan.decode_bytes + start :][:workspace_bytes]
        finally:
            self._end_staging()
            self._chunks = [other for other in self._chunks if other is not chunk]
        if ends_prompt_of is not None:
            for layer, picks in enumerate(tail):
                self.placement.end_prompt(layer, picks)
            if self.recorder is not None and tail:
                # The prompt's last token runs as a round, so the last layers may have seen none.
                self.recorder.prompt(ends_prompt_of, tail + [tail[0][:0]] * (len(self.layers) - len(tail)))

    def stage(self, layer: int, shared: bool) -> None:
        """Readies the ring for the last chunk's next layer. `shared` says that other requests are running.

        A round may evict an expert that staging took to be resident, so then no copy runs ahead of this layer.
        """
        chunk = self._chunks[-1]
        chunk.shared = shared
        if self._staging is None:
            self._lend(chunk, idle_layer=chunk.busy_layers)
            self._staging = StagingPass(
                self._plan,
                self.placement,
                self._arena.data_ptr(),
                self._host_arena.address,
                self._inward,
                self._plan.loan_bytes(chunk.workspace_stop, ring_slots=0),
                chunk.ring_slots,
                range(layer, chunk.swept_layers),
                self._switches.stage_ring,
            )
        self._staging.sweep_to(layer + 1 if shared else chunk.swept_layers)

    def tiles(self, layer: int, routing: Routing, picks: SortedPicks) -> Iterator[tuple[ExpertTile, RoutedExperts]]:
        tail = () if self._chunks[-1].prompt_tail is None else (routing.experts[-PROMPT_TAIL_TOKENS:],)
        self._readback.start(picks.starts, *tail)
        self._inward.mark()  # so that the layer's first copies run beside the shared expert
        return self._staged_tiles(layer, tile_picks(*routing.experts.shape))

    def restart(self, profile: np.ndarray) -> None:
        """Forgets the picks since `profile`, takes back what was lent, and does all background work now."""
        self.placement.give_back()
        self.placement.reseed(profile)
        self._catch_up()
        while len(moves := self.placement.start_background()):
            is_load = moves["kind"] == MoveKind.LOAD
            for queue, job in self._copy_background(moves[is_load], moves[~is_load]):
                queue.wait(job)
            self.placement.finish_background()
        self._table_is_stale = True

    def scores(self) -> np.ndarray:
        """The hot-expert profile, [layers, experts]."""
        return self.placement.scores.copy()

    def counters(self) -> dict[str, float]:
        own = {f"expert_{name}": count for name, count in self.placement.counters().items()}
        return (
            own | self.lane.counters() | {"staged_bytes": self._staged_bytes, "expert_host_seconds": self._host_seconds}
        )

    def close(self) -> None:
        self.await_round()  # it may need the lane
        self.lane.stop()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._host_arena.close()
        self._readback.close()
        self.lane.mailbox.close()

    def _lend(self, chunk: _Chunk, idle_layer: int) -> None:
        """The layers from `idle_layer` on lose their experts first, unless a round may need them meanwhile."""
        offset = self._plan.loan_bytes(chunk.workspace_stop, chunk.ring_slots)
        moves = self.placement.lend(offset, len(self.layers) if chunk.shared else idle_layer)
        copy_addresses_now(self._copies(moves), self._device)

    def _end_staging(self) -> None:
        if self._staging is not None:
            self._staging.finish()
            self._staged_bytes += self._staging.staged_bytes
            self._staging = None
            self._table_is_stale = True

    def _staged_tiles(self, layer: int, most_picks: int) -> Iterator[tuple[ExpertTile, RoutedExperts]]:
        chunk, staging, most_slots = self._chunks[-1], self._staging, self._plan.ring_slots
        assert staging is not None  # within `prefill`
        starts, *tail = self._readback.finish()  # the one wait for the device in a layer
        if chunk.prompt_tail is not None:
            chunk.prompt_tail += tail
        picked = starts[1:] > starts[:-1]
        # A loop, as the greater loan may evict more of the layer's picks.
        while staging.ring_slots < min(len(cold := staging.cold_experts(layer, picked)), most_slots):
            chunk.ring_slots = staging.ring_slots = min(most_slots, 2 * staging.ring_slots)
            self._lend(chunk, idle_layer=len(self.layers))
            self._inward.mark()
        swept = layer < staging.swept_layers
        tiles = list(cut_tiles(starts, swept, most_slots or self._switches.stage_slots, most_picks))
        _upload(self._staged_table, staging.begin_layer(layer, cold, tiles))
        for tile in tiles:
            staging.acquire()
            if tile.rows:
                yield tile, self._staged_layers[layer]
            staging.release()

    def _catch_up(self) -> None:
        """Uploads the slot table's changes since the last round. Within a round the GPU keeps it current by itself.

        It also makes background copies wait for whatever the stream may still be doing in the slots, such as a prefill.
        """
        _upload(self._table, self.placement.gpu_offsets)
        self._inward.mark()
        self._outward.mark()

    def _copy_background(self, loads: np.ndarray, write_backs: np.ndarray) -> list[tuple[TransferQueue, int]]:
        return [
            (queue, queue.copy_addresses(self._copies(moves), from_mark=True))
            for queue, moves in ((self._inward, loads), (self._outward, write_backs))
            if len(moves)
        ]

    def _copies(self, moves: np.ndarray) -> list[AddressCopy]:
        arena, copies = self._arena.data_ptr(), []
        for gpu, other, nbytes, kind, *_ in moves.tolist():
            slot, other_slot = arena + gpu, (arena if kind == MoveKind.RELOCATE else self._host_arena.address) + other
            copies.append((slot, other_slot, nbytes) if kind == MoveKind.LOAD else (other_slot, slot, nbytes))
        return copies


def _upload(table: Tensor, offsets: np.ndarray) -> None:
    """Copies `offsets` to `table`. They are pageable, so the driver has read them when the call returns."""
    table.copy_(torch.from_numpy(offsets), non_blocking=True)
