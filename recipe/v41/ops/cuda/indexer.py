"""The indexer: index_scores.cu and top_k.cu."""

import math
from collections.abc import Callable

from torch import Tensor

from v41.ops.cuda.base import ARRIVAL_COUNTERS, KernelOps, contiguous, either_cache, vectors
from v41.ops.operands import Rounding, Rows
from v41.ops.rounds import row_wise
from v41.ops.toolchain.arguments import Argument
from v41.ops.toolchain.launcher import MAX_GRID_YZ

SCORER_TILE_TOKENS = 16
"""How many tokens of a prefill share one load of keys."""

SCORER_DECODE_TOKENS = 3
"""The same in decode. It is smaller, as a shallow context has too few columns to fill the card."""

SURVIVORS = 1 << 19
"""The survivors that top-k's scratch holds. It is the same at any depth, so the deepest pass needs the most."""

SCORER_COLUMN_BLOCKS = 320
"""The most blocks that share a token's columns: a captured grid is sized for the deepest context, so it stays small."""


class IndexerOps(KernelOps):
    def index_scores(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Tensor,
        rows: Rows,
        ratio: int,
        candidates: Tensor | None,
        out: Tensor,
    ) -> None:
        tokens, heads = len(rows), queries.shape[1]
        width = self.launcher.constant("index_scores", "KEY_WIDTH")
        keys, is_packed, slot_bytes = either_cache(keys, width, Rounding.INDEX)
        sharing = SCORER_DECODE_TOKENS if row_wise(tokens) else SCORER_TILE_TOKENS
        tile_tokens = sharing if candidates is None else 1
        column_blocks = min(self._blocks(out.shape[1], "index_scores", "TILE_COLUMNS"), SCORER_COLUMN_BLOCKS)
        self.launcher.launch(
            "index_scores",
            (column_blocks, -(-tokens // tile_tokens)),
            queries=vectors(queries, tokens, heads, width),
            weights=contiguous(weights, tokens, heads),
            heads=heads,
            weight_scale=1 / math.sqrt(width * heads),
            keys=keys,
            packed=is_packed,
            slot_bytes=slot_bytes,
            capacity=keys.shape[1],
            slots=rows.slots,
            tokens=tokens,
            tile_tokens=tile_tokens,
            **self._columns(rows, ratio, candidates),
            out=out,
            out_stride=out.stride(0),
        )

    def pick_candidates(self, scores: Tensor, rows: Rows, ratio: int, out: Tensor) -> None:
        size = self.geometry.candidate_block_size

        def columns(part: slice) -> dict[str, Argument]:
            return {"positions": rows.positions[part], "ratio": ratio, "block_size": size}

        self._choose("pick_candidates", columns, scores, size, out)

    def select_rows(self, scores: Tensor, rows: Rows, ratio: int, candidates: Tensor | None, out: Tensor) -> None:
        def columns(part: slice) -> dict[str, Argument]:
            return self._columns(rows[part], ratio, None if candidates is None else candidates[part])

        if candidates is not None:
            scores = scores[:, : candidates.shape[1] * self.geometry.candidate_block_size]
        self._choose("select_rows", columns, scores, 1, out)

    def _choose(
        self, kernel: str, columns: Callable[[slice], dict[str, Argument]], scores: Tensor, item_rows: int, out: Tensor
    ) -> None:
        """Launches a top-k over items of `item_rows` scores: within segments, then among the segments' survivors."""
        k, items = contiguous(out, len(scores), out.shape[1]).shape[1], -(-scores.shape[1] // item_rows)
        segments = max(1, self._blocks(items, kernel, "SEGMENT"))
        with self.workspace.scope():
            labels, keys = self._integers(2, max(SURVIVORS, segments * k)) if segments > 1 else (None, None)
            step = min(ARRIVAL_COUNTERS, max(1, SURVIVORS // (segments * k))) if segments > 1 else MAX_GRID_YZ
            for start in range(0, len(scores), step):
                part = slice(start, start + step)
                self.launcher.launch(
                    kernel,
                    (segments, len(out[part])),
                    scores=scores[part],
                    scores_stride=scores.stride(0),
                    **columns(part),
                    k=k,
                    out=out[part],
                    labels=labels,
                    keys=keys,
                    arrivals=self._counters(len(out[part])) if segments > 1 else None,
                )

    def _columns(self, rows: Rows, ratio: int, candidates: Tensor | None) -> dict[str, Argument]:
        """The arguments of `Columns` in columns.cuh."""
        block_count = 0 if candidates is None else candidates.shape[1]
        return {
            "positions": rows.positions,
            "ratio": ratio,
            "candidates": None if candidates is None else contiguous(candidates, len(rows), block_count),
            "block_count": block_count,
            "block_size": self.geometry.candidate_block_size,
        }
