"""The ops on the host pool, in plain torch."""

import torch
from torch import Tensor

from v41.ops.interface import Ops
from v41.ops.operands import PAGE_TOKENS, HotLatents, PagedPool, Rows, Strip


class ReferencePagingOps(Ops):
    def move_rows(
        self, memory: Tensor, strips: Tensor, pool: PagedPool, positions: range, origins: Rows | None, outward: bool
    ) -> None:
        shifts = [(0, 0)] if origins is None else zip(origins.positions.tolist(), origins.slots.tolist(), strict=True)
        for shift, slot in shifts:
            _move_rows(
                memory[slot], strips, pool.of_slot(slot), positions.start + shift, positions.stop + shift, outward
            )

    def gather_latents(self, latents: HotLatents, indices: Tensor, rows: Rows, ratio: int, out: Tensor) -> None:
        ring, cache, pool = latents.ring, latents.older, latents.pool
        page_rows, row_bytes = PAGE_TOKENS // ratio, ring.shape[2]
        in_pool = pool.memory[:, latents.page_offset :][:, : page_rows * row_bytes].unflatten(1, (page_rows, row_bytes))

        def from_pool(places: Tensor) -> Tensor:
            places = places.to(in_pool.device)
            found: Tensor = in_pool[places // page_rows, places % page_rows]
            return found.to(out.device)

        slots = rows.slots[:, None].expand_as(indices)
        picked = indices >= 0
        old = picked & (indices < (rows.positions[:, None] + 1) // ratio - latents.hot_rows)
        hot = picked & ~old
        out[hot] = ring[slots[hot], indices[hot] % ring.shape[1]]

        pages = pool.pages[slots[old], indices[old] // page_rows]
        if ((pages < 0) | (pages >= len(pool.memory))).any():
            pool.out_of_bounds.fill_(1)
            return
        places, lines = pages * page_rows + indices[old] % page_rows, indices[old] % len(cache.tags)
        missed = cache.tags[lines] != places
        cache.tags[lines[missed]] = places[missed]  # of rows that want the same line, any one gets it
        filled = lines[missed].unique()
        cache.rows[filled] = from_pool(cache.tags[filled])
        gathered, unplaced = cache.rows[lines], cache.tags[lines] != places
        gathered[unplaced] = from_pool(places[unplaced])
        out[old] = gathered
        cache.lookups.add_(torch.stack([picked.sum(), len(filled) + unplaced.sum()]))


def _move_rows(memory: Tensor, strips: Tensor, pool: PagedPool, start: int, stop: int, outward: bool) -> None:
    pages = pool.pages[0].tolist()
    for strip in map(Strip._make, strips.tolist()):
        for index in range(start // PAGE_TOKENS, -(-stop // PAGE_TOKENS)):
            first = max(start, index * PAGE_TOKENS) // strip.ratio
            nbytes = (min(stop, (index + 1) * PAGE_TOKENS) // strip.ratio - first) * strip.row_bytes
            own = strip.offset + first % strip.capacity * strip.row_bytes
            in_page = strip.page_offset + first % (PAGE_TOKENS // strip.ratio) * strip.row_bytes
            if nbytes <= 0:
                continue
            if index >= len(pages) or not 0 <= pages[index] < len(pool.memory) or own + nbytes > len(memory):
                pool.out_of_bounds.fill_(1)
                continue
            ends = memory[own : own + nbytes], pool.memory[pages[index], in_page : in_page + nbytes]
            target, source = reversed(ends) if outward else ends
            target.copy_(source)
