"""The fixed part of a sequence's state, to and from pages of the host pool: its windows and its waiting tokens."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from v41.memory.host_buffer import HostBuffer
from v41.memory.kv.global_rows import WAITING_ROWS
from v41.memory.kv.store import KvStore
from v41.memory.transfers import Copy, Transfers


def snapshot_bytes(stores: Sequence[KvStore]) -> int:
    return sum(store.windows.saved_bytes + sum(ring[0].nbytes for ring in _waiting(store, 0)) for store in stores)


class Snapshots:
    """Saves and restores snapshots. They go through a contiguous buffer, as their pages may lie anywhere."""

    def __init__(self, stores: Sequence[KvStore], pool: Tensor, transfers: Transfers, device: torch.device) -> None:
        self._stores = stores
        self._pool = pool
        self._transfers = transfers
        self._pages = -(-snapshot_bytes(stores) // pool.shape[1])
        self._buffer = HostBuffer(self._pages * pool.shape[1], device)

    def save(self, slot: int, length: int, pages: Sequence[int]) -> None:
        self._buffer.tensor.zero_()  # a short sequence does not fill it
        outward = self._transfers.outward
        outward.wait(outward.copy(self._saving(slot, length)))
        for page, piece in self._pieces(pages):
            page.copy_(piece)

    def restore(self, slot: int, length: int, pages: Sequence[int]) -> None:
        for page, piece in self._pieces(pages):
            piece.copy_(page)
        inward = self._transfers.inward
        inward.wait(inward.copy((on_device, saved) for saved, on_device in self._saving(slot, length)))

    def close(self) -> None:
        self._buffer.close()

    def _pieces(self, pages: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        if len(pages) != self._pages or not all(0 <= page < len(self._pool) for page in pages):
            raise ValueError(f"a snapshot takes {self._pages} of the pool's {len(self._pool)} pages, not {pages}")
        return zip((self._pool[page] for page in pages), self._buffer.tensor.view(self._pages, -1), strict=True)

    def _saving(self, slot: int, length: int) -> Iterator[Copy]:
        rest = self._buffer.tensor
        for store in self._stores:
            saved, rest = rest[: store.windows.saved_bytes], rest[store.windows.saved_bytes :]
            yield from store.windows.saving(saved, slot, length)
            for ring in _waiting(store, slot):
                waiting = ring[(length - 1) % WAITING_ROWS].flatten().view(torch.uint8)
                if length % 2:
                    yield rest[: len(waiting)], waiting
                rest = rest[len(waiting) :]


def _waiting(store: KvStore, slot: int) -> list[Tensor]:
    return [source.waiting[slot] for source in store.global_rows.sources.values() if source.ratio == 2]
