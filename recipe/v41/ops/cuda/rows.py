"""Norm, RoPE, rounding and pooling: rows.cu."""

from torch import Tensor

from v41.ops.cuda.base import KernelOps, contiguous, either_cache, vectors
from v41.ops.operands import Rounding, Rows


class RowOps(KernelOps):
    def rms_norm(self, x: Tensor, norm: Tensor) -> Tensor:
        tokens, width = x.shape
        out = self._halves(tokens, width)
        self.launcher.launch(
            "rms_norm",
            (tokens,),
            x=vectors(x, tokens, width),
            norm=vectors(norm, width),
            width=width,
            eps=self.geometry.norm_eps,
            out=out,
        )
        return out

    def rotate(self, x: Tensor, rows: Rows, frequencies: Tensor, rounding: Rounding) -> Tensor:
        tokens, heads, width = x.shape
        out = self._halves(tokens, heads, width)
        self.launcher.launch(
            "rotate",
            (tokens, self._blocks(heads * width, "rotate", "BLOCK_COLUMNS")),
            x=vectors(x, len(rows), heads, self._whole_warps(width)),
            positions=rows.positions,
            frequencies=frequencies,
            pairs=len(frequencies),
            heads=heads,
            width=width,
            rounding=int(rounding),
            out=out,
        )
        return out

    def store_rows(
        self, cache: Tensor, x: Tensor, norm: Tensor, rows: Rows, ratio: int, frequencies: Tensor, rounding: Rounding
    ) -> None:
        self._store(cache, x, norm, rows, ratio, frequencies, rounding, None)

    def store_and_norm(
        self,
        cache: Tensor,
        x: Tensor,
        norm: Tensor,
        rows: Rows,
        ratio: int,
        frequencies: Tensor,
        rounding: Rounding,
        other: Tensor,
        other_norm: Tensor,
    ) -> Tensor:
        tokens, width = len(rows), other.shape[1]
        out = self._halves(tokens, width)
        beside = vectors(other, tokens, width), vectors(other_norm, width), out
        self._store(cache, x, norm, rows, ratio, frequencies, rounding, beside)
        return out

    def pool_pairs(self, values: Tensor, gates: Tensor, rows: Rows, waiting: Tensor) -> Tensor:
        tokens, width = len(rows), values.shape[1]
        slots, capacity, *_ = waiting.shape
        out = self._floats(tokens, width)
        operands: dict[str, Tensor | int] = {
            "values": contiguous(values, tokens, width),
            "gates": contiguous(gates, tokens, width),
            "width": width,
            "positions": rows.positions,
            "slots": rows.slots,
            "waiting": contiguous(waiting, slots, capacity, 2, width),
            "capacity": capacity,
        }
        self.launcher.launch("pool_pairs", (tokens,), **operands, keeps=tokens < capacity, out=out)
        if tokens >= capacity:
            self.launcher.launch("keep_waiting", (tokens,), **operands)
        return out

    def _store(
        self,
        cache: Tensor,
        x: Tensor,
        norm: Tensor,
        rows: Rows,
        ratio: int,
        frequencies: Tensor,
        rounding: Rounding,
        beside: tuple[Tensor, Tensor, Tensor] | None,
    ) -> None:
        """Launches `store_rows`. `beside` is the input, weight and output of a norm that shares the launch."""
        width = self._whole_warps(x.shape[1])
        if width > (most := self.launcher.constant("store_rows", "BLOCK_COLUMNS")):
            raise ValueError(f"rows to store may have up to {most} entries, not {width}")
        cache, is_packed, slot_bytes = either_cache(cache, width, rounding)
        other, other_norm, other_out = beside or (None, None, None)
        self.launcher.launch(
            "store_rows",
            (len(rows), 1 if other is None else 2),
            x=vectors(x, len(rows), width),
            norm=vectors(norm, width),
            width=width,
            eps=self.geometry.norm_eps,
            positions=rows.positions,
            slots=rows.slots,
            ratio=ratio,
            frequencies=frequencies,
            pairs=len(frequencies),
            rounding=int(rounding),
            cache=cache,
            packed=is_packed,
            row_bytes=cache.shape[2] * cache.itemsize,
            slot_bytes=slot_bytes,
            capacity=cache.shape[1],
            other=other,
            other_norm=other_norm,
            other_width=0 if other is None else other.shape[1],
            other_out=other_out,
        )

    def _whole_warps(self, width: int) -> int:
        step = self.launcher.constant("rotate", "WARP_COLUMNS")
        if width % step:
            raise ValueError(f"vectors to rotate must have a multiple of {step} entries, not {width}")
        return width
