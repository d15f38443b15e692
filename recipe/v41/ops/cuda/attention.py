"""Sparse attention: attend.cu."""

from torch import Tensor

from v41.ops.cuda.base import KernelOps, cache_rows, contiguous, either_cache, vectors
from v41.ops.operands import Rounding, Rows, Selection
from v41.ops.rounds import row_wise

DECODE_SPLIT_ROWS = 64
"""The KV rows that one block attends to in decode. It is fixed, since the split decides the bits of the result."""

MULTIPROCESSOR_BLOCKS = 2
FEWEST_BLOCK_HEADS = 4
"""A block merges its own heads' splits, so it takes fewer heads while all blocks still fit on the card at once."""


class AttentionOps(KernelOps):
    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: Tensor,
        selection: Selection | None,
        rows: Rows,
        frequencies: Tensor,
    ) -> Tensor:
        tokens, heads, width = len(rows), queries.shape[1], self.launcher.constant("attend", "WIDTH")
        selection_size = 0 if selection is None else selection.indices.shape[1]
        latents, is_packed, slot_bytes = (
            (None, False, 0) if selection is None else either_cache(selection.latents, width, Rounding.LATENT)
        )
        tile_rows = self.launcher.constant("attend", "TILE_ROWS")
        list_size = self._blocks(self.geometry.window, "attend", "TILE_ROWS") * tile_rows + selection_size
        split_rows = DECODE_SPLIT_ROWS if row_wise(tokens) else list_size
        splits = -(-list_size // split_rows)
        block_heads = self.launcher.constant("attend", "TILE_HEADS")
        while (
            splits > 1
            and block_heads > FEWEST_BLOCK_HEADS
            and 2 * tokens * splits * -(-heads // block_heads) <= MULTIPROCESSOR_BLOCKS * self.launcher.multiprocessors
        ):
            block_heads //= 2
        head_tiles = -(-heads // block_heads)
        out = self._halves(tokens, heads, width)
        with self.workspace.scope():
            self.launcher.launch(
                "attend",
                (tokens, head_tiles, splits),
                queries=vectors(queries, tokens, heads, width),
                sinks=contiguous(sinks, heads),
                heads=heads,
                block_heads=block_heads,
                positions=rows.positions,
                slots=rows.slots,
                window=cache_rows(window, width),
                window_slot_stride=window.stride(0),
                window_capacity=window.shape[1],
                window_size=self.geometry.window,
                window_ends=rows.positions if rows.window_ends is None else contiguous(rows.window_ends, tokens),
                latents=latents,
                packed=is_packed,
                gathered=selection is not None and selection.gathered,
                latent_slot_bytes=slot_bytes,
                selection=None if selection is None else contiguous(selection.indices, tokens, selection_size),
                selection_size=selection_size,
                split_rows=split_rows,
                pairs=len(frequencies),
                frequencies=frequencies,
                out=out,
                averages=self._halves(tokens, heads, splits, width) if splits > 1 else None,
                sizes=self._floats(tokens, heads, splits, 2) if splits > 1 else None,
                arrivals=self._counters(tokens * head_tiles) if splits > 1 else None,
            )
        return out
