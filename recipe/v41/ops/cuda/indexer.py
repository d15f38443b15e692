"""The indexer: index_scores.cu and top_k.cu."""

import math

from torch import Tensor

from v41.ops.cuda.base import KernelOps, cache_rows, packed, vectors
from v41.ops.operands import DECODE_ROWS, Rows

SCORER_TILE_TOKENS = 16
"""Tokens of a prefill that share one load of keys."""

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
        tile_tokens = SCORER_TILE_TOKENS if candidates is None and tokens > DECODE_ROWS else 1
        column_blocks = min(self._blocks(out.shape[1], "index_scores", "TILE_COLUMNS"), SCORER_COLUMN_BLOCKS)
        self.launcher.launch(
            "index_scores",
            (column_blocks, -(-tokens // tile_tokens)),
            queries=vectors(queries, tokens, heads, width),
            weights=packed(weights, tokens, heads),
            heads=heads,
            weight_scale=1 / math.sqrt(width * heads),
            keys=cache_rows(keys, width),
            slot_stride=keys.stride(0),
            capacity=keys.shape[1],
            slots=rows.slots,
            tokens=tokens,
            tile_tokens=tile_tokens,
            **self._columns(rows, ratio, candidates),
            out=out,
            out_stride=out.stride(0),
        )

    def pick_candidates(self, scores: Tensor, rows: Rows, ratio: int, out: Tensor) -> None:
        self.launcher.launch(
            "pick_candidates",
            (len(rows),),
            scores=scores,
            scores_stride=scores.stride(0),
            positions=rows.positions,
            ratio=ratio,
            block_count=out.shape[1],
            block_size=self.geometry.candidate_block_size,
            out=packed(out, len(rows), out.shape[1]),
        )

    def select_rows(self, scores: Tensor, rows: Rows, ratio: int, candidates: Tensor | None, out: Tensor) -> None:
        self.launcher.launch(
            "select_rows",
            (len(rows),),
            scores=scores,
            scores_stride=scores.stride(0),
            **self._columns(rows, ratio, candidates),
            k=out.shape[1],
            out=packed(out, len(rows), out.shape[1]),
        )

    def _columns(self, rows: Rows, ratio: int, candidates: Tensor | None) -> dict[str, Tensor | int | None]:
        """The arguments of `Columns` in columns.cuh."""
        block_count = 0 if candidates is None else candidates.shape[1]
        return {
            "positions": rows.positions,
            "ratio": ratio,
            "candidates": None if candidates is None else packed(candidates, len(rows), block_count),
            "block_count": block_count,
            "block_size": self.geometry.candidate_block_size,
        }
