"""The ops on the host pool: paging.cu."""

from torch import Tensor

from v41.ops.cuda.base import KernelOps, cache_rows, contiguous, vectors
from v41.ops.operands import PAGE_TOKENS, HotLatents, PagedPool, Rows, Strip


class PagingOps(KernelOps):
    def move_rows(
        self, memory: Tensor, strips: Tensor, pool: PagedPool, positions: range, origins: Rows | None, outward: bool
    ) -> None:
        most_pages = -(-(len(positions) - 1) // PAGE_TOKENS) + 1 if positions else 0
        self.launcher.launch(
            "move_rows",
            (most_pages, len(strips), 1 if origins is None else len(origins)),
            memory=contiguous(memory, len(pool.pages), memory.shape[1]),
            memory_bytes=memory.shape[1],
            strips=strips,
            strip_stride=strips.stride(0) if len(strips) > 1 else len(Strip._fields),
            **_operands(pool),
            start=positions.start,
            stop=positions.stop,
            origins=None if origins is None else origins.positions,
            slots=None if origins is None else origins.slots,
            outward=outward,
        )

    def gather_latents(self, latents: HotLatents, indices: Tensor, rows: Rows, ratio: int, out: Tensor) -> None:
        (tokens, k), cache = indices.shape, latents.older
        row_bytes = self.launcher.constant("gather_latents", "ROW_BYTES")
        grid = (self._blocks(k, "gather_latents", "BLOCK_PICKS"), tokens)
        vectors(latents.pool.memory[0, latents.page_offset :][:row_bytes], row_bytes)
        operands = {
            "indices": contiguous(indices, tokens, k),
            "k": k,
            "positions": rows.positions,
            "slots": rows.slots,
            "ratio": ratio,
            "hot_rows": latents.hot_rows,
            **_operands(latents.pool),
            "page_offset": latents.page_offset,
            "cache": vectors(cache.rows, len(cache.tags), row_bytes),
            "tags": cache.tags,
            "lines": len(cache.tags),
            "lookups": contiguous(cache.lookups, 2),
        }
        self.launcher.launch("fill_latents", grid, **operands)
        self.launcher.launch(
            "gather_latents",
            grid,
            **operands,
            ring=cache_rows(latents.ring, row_bytes),
            slot_stride=latents.ring.stride(0),
            capacity=latents.ring.shape[1],
            out=vectors(out, tokens, k, row_bytes),
        )


def _operands(pool: PagedPool) -> dict[str, Tensor | int]:
    pool_pages, page_bytes = pool.memory.shape
    return {
        "pool": contiguous(pool.memory, pool_pages, page_bytes),
        "pool_pages": pool_pages,
        "page_bytes": page_bytes,
        "pages": contiguous(pool.pages, *pool.pages.shape),
        "sequence_pages": pool.pages.shape[1],
        "out_of_bounds": pool.out_of_bounds,
    }
