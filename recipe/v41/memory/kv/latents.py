"""How one pass reaches the latents, and how its new rows get to the host pool."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from v41.memory.kv.global_rows import GlobalRows, KvSource, rows_of
from v41.memory.kv.windows import Span, ring_copies
from v41.memory.transfers import copy_now
from v41.ops.interface import Ops
from v41.ops.operands import HotLatents, Rows, Selection


class Latents(ABC):
    """One pass's access to the latents.

    For each source in turn, call `open`, write the new rows, call `written`, and then `selected` after each indexer.
    """

    def __init__(self, store: GlobalRows, ops: Ops) -> None:
        self._store = store
        self._ops = ops

    @abstractmethod
    def open(self, source: KvSource, attends: bool) -> Tensor:
        """The cache for the source's new latents."""

    @abstractmethod
    def written(self, source: KvSource) -> None: ...

    @abstractmethod
    def selected(self, source: KvSource, indices: Tensor, rows: Rows) -> None: ...

    @abstractmethod
    def selection(self, source: KvSource, indices: Tensor) -> Selection:
        """What attention reads for the `indices` that were last passed to `selected`."""

    @abstractmethod
    def finish(self) -> None:
        """Ends the pass. The pool has its rows once the model's stream has got this far."""


def latents_for(store: GlobalRows, ops: Ops, rows: Rows, span: Span | None) -> Latents:
    return _RoundLatents(store, ops, rows) if span is None else _ChunkLatents(store, ops, span)


class _RoundLatents(Latents):
    """Gathers each selection from the hot ring, the cache of older rows and the pool. All of it can be captured."""

    def __init__(self, store: GlobalRows, ops: Ops, rows: Rows) -> None:
        super().__init__(store, ops)
        self._rows = rows
        shape = (len(rows), ops.geometry.index_top_k, store.latent_bytes)
        self._gathered = ops.workspace.take(shape, torch.uint8) if store.spills else None

    def open(self, source: KvSource, attends: bool) -> Tensor:
        return source.latents

    def written(self, source: KvSource) -> None:
        """Does nothing: a round has so few rows that one launch in `finish` copies all sources to the pool."""

    def selected(self, source: KvSource, indices: Tensor, rows: Rows) -> None:
        store = self._store
        if self._gathered is not None and source.older is not None and store.pool is not None:
            hot_rows = store.hot_positions // source.ratio
            latents = HotLatents(source.latents, hot_rows, source.older, store.pool, source.page_offset)
            self._ops.gather_latents(latents, indices, rows, source.ratio, self._gathered)

    def selection(self, source: KvSource, indices: Tensor) -> Selection:
        if self._gathered is None:
            return Selection(source.latents, indices)
        return Selection(self._gathered, indices, gathered=True)

    def finish(self) -> None:
        store, rows = self._store, self._rows
        if store.mirrors and store.pool is not None:
            self._ops.move_rows(store.arena, store.strips, store.pool, range(1), rows, outward=True)


class _ChunkLatents(Latents):
    """A chunk's tokens select nearly every row between them, so a source that has spilled is loaded whole."""

    def __init__(self, store: GlobalRows, ops: Ops, span: Span) -> None:
        super().__init__(store, ops)
        slot, positions = span.slot, span.positions
        self._slot = slot
        self._pool = None if store.pool is None else store.pool.of_slot(slot)
        self._new = range(min(max(positions.start, store.known[slot]), positions.stop), positions.stop)
        nbytes = store.borrowed_bytes(positions.stop, slot)
        self._borrowed = ops.workspace.take((1, nbytes), torch.uint8) if nbytes else None
        self._mirroring: int | None = None

    def open(self, source: KvSource, attends: bool) -> Tensor:
        store, borrowed = self._store, self._borrowed
        if borrowed is not None and (pool := self._pool) is not None:
            self.finish()  # the previous source's rows are still being copied out of `borrowed`
            if attends:
                earlier = range(self._new.start)
                nbytes = len(rows_of(earlier, source.ratio)) * store.latent_bytes
                store.loaded_bytes += nbytes
                job = store.transfers.inward.start(
                    lambda: self._ops.move_rows(borrowed, source.borrowed_strip, pool, earlier, None, outward=False),
                    nbytes,
                )
                store.transfers.inward.join(job)
        return self._cache(source)

    def written(self, source: KvSource) -> None:
        store, borrowed, new_rows = self._store, self._borrowed, rows_of(self._new, source.ratio)
        arena = store.arena[self._slot : self._slot + 1]
        parts = [(arena, source.strips)]
        if borrowed is not None:
            ring = source.latents[self._slot]
            copy_now(ring_copies(ring, self._cache(source)[0], new_rows[-len(ring) :]))
            parts = [(borrowed, source.borrowed_strip), (arena, source.strips[1:])]
        if store.mirrors and (pool := self._pool) is not None and new_rows:

            def work() -> None:
                for memory, strips in parts:
                    self._ops.move_rows(memory, strips, pool, self._new, None, outward=True)

            self._mirroring = store.transfers.outward.start(work, len(new_rows) * source.row_bytes)

    def selected(self, source: KvSource, indices: Tensor, rows: Rows) -> None:
        """Does nothing: every row is on the GPU already."""

    def selection(self, source: KvSource, indices: Tensor) -> Selection:
        return Selection(self._cache(source), indices)

    def finish(self) -> None:
        if self._mirroring is not None:
            self._store.transfers.outward.join(self._mirroring)

    def _cache(self, source: KvSource) -> Tensor:
        if self._borrowed is None:
            return source.latents
        row_bytes = self._store.latent_bytes
        cache = self._store.as_cache(self._borrowed, self._borrowed.shape[1] // row_bytes, row_bytes)
        return cache.expand(len(source.latents), -1, -1)  # the chunk's rows find it under their own slot's number
