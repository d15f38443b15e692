"""Times a conversation's way between the GPU and the host pool, beside one contiguous copy of as many bytes."""

import random
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from v41.checkpoint.geometry import Geometry
from v41.comm.group import LoopbackGroup
from v41.engine.kv_slots import KvSlots, least_pool
from v41.errors import FaultError
from v41.memory.host_buffer import HostBuffer, shared_pool
from v41.memory.kv.pages import Resume
from v41.memory.kv.store import KvStore
from v41.memory.transfers import TransferQueue, Transfers, copy_now
from v41.ops.interface import Ops
from v41.settings.switches import Switches

_MS_PER_SECOND = 1e3
_GIGABYTE = 1e9


@dataclass(frozen=True)
class Direction:
    block_gb_per_s: float  # every source's latents and keys, in scattered pages, by one launch
    contiguous_gb_per_s: float

    @property
    def ratio(self) -> float:
        return self.block_gb_per_s / self.contiguous_gb_per_s


@dataclass(frozen=True)
class KvTimings:
    """One rank's median times and speeds."""

    tokens: int
    row_bytes: int
    inward: Direction
    outward: Direction
    save_ms: float
    restore_ms: float
    restored_bytes: int


def time_kv(
    ops: Ops, drafter: Geometry, device: torch.device, tokens: int, repeats: int, switches: Switches
) -> KvTimings:
    whole = switches.model_copy(update={"kv_hot_positions": tokens})
    with _Rig(ops, drafter, device, tokens, whole) as rig:
        inward, outward = (rig.time_direction(outward, repeats) for outward in (False, True))
        row_bytes = rig.row_bytes
    with _Rig(ops, drafter, device, tokens, switches) as rig:
        save = median(
            _seconds(partial(rig.state.save_snapshot, 0, tokens, rig.snapshot), device) for _ in range(repeats)
        )
        before = rig.transfers.counters()["transfer_inward_bytes"]
        restore = median(_seconds(rig.restore, device) for _ in range(repeats))
        restored_bytes = int(rig.transfers.counters()["transfer_inward_bytes"] - before) // repeats
    return KvTimings(
        tokens, row_bytes, inward, outward, save * _MS_PER_SECOND, restore * _MS_PER_SECOND, restored_bytes
    )


class _Rig:
    """A rank's KV without a model, on a shared pool whose pages are shuffled."""

    def __init__(self, ops: Ops, drafter: Geometry, device: torch.device, tokens: int, switches: Switches) -> None:
        stores = [
            KvStore(ops.geometry, tokens, switches, device, ops.accum_dtype),
            KvStore.windows_only(drafter, device),
        ]
        plan = least_pool(stores, prefix_cache=True)
        self.transfers = Transfers(device)
        with shared_pool(plan.nbytes) as path:
            self.state = KvSlots(stores, plan, path, ops, LoopbackGroup(device), self.transfers)
        pages = random.Random(0).sample(range(plan.pages), plan.sequence_pages + plan.snapshot_pages)
        self.snapshot, self._pages = tuple(pages[plan.sequence_pages :]), pages[: plan.sequence_pages]
        self._ops, self._device, self._tokens, self._rows = ops, device, tokens, stores[0].global_rows
        self.row_bytes = sum(tokens // source.ratio * source.row_bytes for source in self._rows.sources.values())
        self.state.map_pages(0, self._pages)

    def __enter__(self) -> "_Rig":
        return self

    def __exit__(self, *_: object) -> None:
        self.state.close()

    def restore(self) -> None:
        self.state.map_pages(0, self._pages)
        self.state.resume(0, Resume(self._tokens, self._tokens, self.snapshot))

    def time_direction(self, outward: bool, repeats: int) -> Direction:
        rows, pool = self._rows, self._rows.pool
        assert pool is not None
        queue = self.transfers.outward if outward else self.transfers.inward
        by_blocks = partial(self._ops.move_rows, rows.arena, rows.strips, pool, range(self._tokens), None, outward)
        with closing(HostBuffer(self.row_bytes, self._device)) as buffer:
            ends = buffer.tensor, rows.arena[0, : self.row_bytes]
            at_once = partial(copy_now, [ends if outward else (ends[1], ends[0])])
            turns = [[self._job_seconds(queue, work) for work in (by_blocks, at_once)] for _ in range(repeats + 1)]
        if pool.out_of_bounds.item():
            raise FaultError("the block transfer left rows out, so its time means nothing")
        return Direction(*(self.row_bytes / median(times) / _GIGABYTE for times in zip(*turns[1:], strict=True)))

    def _job_seconds(self, queue: TransferQueue, work: Callable[[], None]) -> float:
        return _seconds(lambda: queue.wait(queue.start(work, self.row_bytes)), self._device)


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    began = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began
