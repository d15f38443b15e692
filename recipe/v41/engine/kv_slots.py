"""An engine's sequence slots: their pages, and how a sequence is saved and resumed. Every rank makes every call."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch

from v41.comm.group import Group
from v41.errors import FaultError
from v41.memory.host_buffer import HostBuffer, PinnedWords
from v41.memory.kv.pages import PoolPlan, Resume
from v41.memory.kv.snapshots import Snapshots, snapshot_bytes
from v41.memory.kv.store import KvStore
from v41.memory.kv.windows import Span
from v41.memory.transfers import Transfers
from v41.ops.interface import Ops

_LAYOUT_VERSION = 1
"""Raise it with any change to the bytes of a page or a snapshot. Stored conversations then need a migration."""


def least_pool(stores: Sequence[KvStore], prefix_cache: bool) -> PoolPlan:
    """A pool with room for the longest sequence in every slot, so that no request ever waits for pages.

    `stores` are the target model's, then the drafter's if there is one.
    """
    rows = stores[0].global_rows
    page_bytes = rows.page_bytes or snapshot_bytes(stores)  # a model may have no global rows
    snapshot_pages = -(-snapshot_bytes(stores) // page_bytes)
    pages = stores[0].slots * rows.sequence_pages if prefix_cache or rows.spills else 0
    if prefix_cache:
        # A slot has snapshots for the outgoing and the incoming request, and a page to copy. One page is scratch.
        pages += stores[0].slots * (4 * snapshot_pages + 1) + 1
    sizes = [_LAYOUT_VERSION, rows.packed, page_bytes, snapshot_bytes(stores), len(stores)]
    signature = hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]
    return PoolPlan(page_bytes, pages, rows.sequence_pages, snapshot_pages, signature)


def _pinned_pool(nbytes: int, path: Path | None, group: Group) -> HostBuffer:
    """Maps and pins the pool. The ranks take turns, as Linux fails at random if several pin the same pages at once."""
    for _ in range(group.rank + 1):
        group.barrier()
    pool = HostBuffer(nbytes, group.device, path)
    for _ in range(group.rank, group.world_size):
        group.barrier()
    return pool


class KvSlots:
    """Connects each slot's KV on the card with its pages in the host pool.

    Ranks that share the pool at `path` leave the writing to rank 0. Without a path, each has a private pool.
    """

    def __init__(
        self,
        stores: Sequence[KvStore],
        plan: PoolPlan,
        path: Path | None,
        ops: Ops,
        group: Group,
        transfers: Transfers,
    ) -> None:
        self.resumed = [Resume()] * stores[0].slots
        self._rows = stores[0].global_rows
        self._stores = stores
        self._ops = ops
        self._group = group
        self._writes = path is None or group.rank == 0
        self._out_of_bounds = PinnedWords(1, group.device)
        self._pool: HostBuffer | None = None
        self._snapshots: Snapshots | None = None
        if plan.pages:
            self._pool = _pinned_pool(plan.nbytes, path, group)
            pool = self._pool.tensor.view(plan.pages, plan.page_bytes)
            self._rows.attach(pool, self._out_of_bounds.tensor, self._writes, transfers)
            self._snapshots = Snapshots(stores, pool, transfers, group.device)

    def map_pages(self, slot: int, pages: Sequence[int]) -> None:
        self._rows.map_pages(slot, pages)

    def resume(self, slot: int, resume: Resume) -> None:
        continues = bool(resume.snapshot) and resume.start == resume.rows
        if not 0 <= resume.start <= resume.rows or (resume.rows % 2 and not continues):
            raise ValueError(f"a sequence cannot begin at {resume}")
        self.resumed[slot] = resume
        if resume.rows:
            self._group.barrier()  # by now the writer has finished all that it was asked for
        self._rows.load(self._ops, slot, resume.rows, min(resume.resident, resume.rows))
        for store in self._stores:
            store.windows.rings[:, slot].zero_()  # or this sequence's snapshots would carry along rows of another
        if resume.snapshot:
            assert self._snapshots is not None
            self._snapshots.restore(slot, resume.start, resume.snapshot)
        if resume.rows:
            self.synchronize()
            self._group.barrier()  # from now on the snapshot's pages may be reused

    def save_snapshot(self, slot: int, length: int, pages: Sequence[int]) -> None:
        assert self._snapshots is not None
        if self._writes:
            self._snapshots.save(slot, length, pages)
        self._group.barrier()  # Ranks that share rank 0's card must not occupy it with their next pass meanwhile.

    def release(self) -> None:
        """Call when a request has ended. Its pages may get other rows, so the card must forget what it has of them."""
        self._rows.forget_older()

    def begin_pass(self, span: Span, decoding: bool) -> None:
        if span.positions.start == 0 or not decoding:  # the sequence may be a new one, on the same pages
            self._rows.forget_older()
        self._rows.begin_pass(span)

    def synchronize(self) -> None:
        """Waits until the pool has the rows of all passes so far."""
        if self._pool is not None and self._group.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.check()

    def check(self) -> None:
        """Raises if a finished pass has reached beyond the mapped pages."""
        if self._out_of_bounds.array[0]:
            raise FaultError("a pass reached KV rows for which the host pool has no page")

    def close(self) -> None:
        if self._snapshots is not None:
            self._snapshots.close()
        if self._pool is not None:
            self._pool.close()
        self._out_of_bounds.close()
