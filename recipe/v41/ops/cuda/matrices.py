"""Dense matrices: dense_gemv.cu, linear.cu and dequantize.cu, and cuBLAS for a long prompt."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from v41.checkpoint.formats import MXFP8
from v41.ops.cuda import cublas
from v41.ops.cuda.base import KernelOps, bytes_of, contiguous, vectors
from v41.ops.matrix import Layout, Matrix
from v41.ops.rounds import row_wise
from v41.ops.toolchain.arguments import Argument
from v41.ops.toolchain.recording import host_call
from v41.ops.workspace import HeapWorkspace

GEMV_TOKENS = 64
"""The most tokens for the GEMV kernels. Up to here, rereading the weights for every 8 or 32 beats a GEMM."""

NARROW_OUTPUTS = 5 << 16
DEEP_COLUMNS = 2048
"""A product with so few results, each of so many terms, also takes the GEMV kernels. Its few GEMM blocks would leave
most of a card idle, and walk their depth for longer than four waves of GEMV blocks take on a V100."""

SEGMENT_STEPS = 2
"""The steps of depth in each segment of a GEMV that is cut. It is fixed, since it decides the bits of the result."""

_Second = tuple[Matrix, Tensor]  # another matrix for the same input, and its output
_Product = tuple[Layout, range, int, torch.dtype]  # a matrix's layout and inputs, its parts, and the result's type
_warm_up_products: ContextVar[dict[_Product, Matrix] | None] = ContextVar("warm_up_products", default=None)


def kernel_for(stem: str, layout: Layout) -> str:
    return f"{stem}_{layout.type.name.lower()}"


def _rows_of(second: _Second | None) -> int:
    return 0 if second is None else second[0].layout.rows


def _second_operands(second: _Second | None) -> dict[str, Argument]:
    data, out = (None, None) if second is None else (bytes_of(second[0]), second[1])
    return {"second": data, "second_rows": _rows_of(second), "second_out": out}


class MatrixOps(KernelOps):
    def linear(self, x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor:
        return self._linear_into(self._floats(len(x), weight.layout.rows) if out is None else out, x[:, None], weight)

    def linear_pair(self, x: Tensor, first: Matrix, second: Matrix) -> tuple[Tensor, Tensor]:
        one, other = (
            (each.layout.type, each.layout.columns, each.inputs, self._segments(len(x), each.layout))
            for each in (first, second)
        )
        if one != other or self._takes_cublas(len(x), first.layout):
            return self.linear(x, first), self.linear(x, second)
        second_out = self._floats(len(x), second.layout.rows)
        return self._linear_into(
            self._floats(len(x), first.layout.rows), x[:, None], first, (second, second_out)
        ), second_out

    def grouped_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return self._linear_into(self._halves(len(x), weight.layout.rows), x, weight)

    def dequantize(self, matrix: Matrix) -> Tensor:
        return self._dequantized(matrix, range(matrix.layout.rows))

    def embed(self, table: Matrix, tokens: Tensor, first_token: int) -> Tensor:
        layout = table.layout
        out = self._floats(len(tokens), layout.columns)
        self.launcher.launch(
            kernel_for("embed", layout),
            (len(tokens),),
            table=bytes_of(table),
            rows=layout.rows,
            columns=layout.columns,
            codebook=self._codebooks.get(layout.type),
            tokens=contiguous(tokens, len(tokens)),
            first_token=first_token,
            out=out,
        )
        return out

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        products: dict[_Product, Matrix] = {}
        token = _warm_up_products.set(products)
        try:
            yield
        finally:
            _warm_up_products.reset(token)
        ops = copy.copy(self)
        ops.workspace = HeapWorkspace(self.launcher.device)
        for (layout, inputs, parts, dtype), weight in products.items():
            x = ops._halves(cublas.CALL_TOKENS, parts, len(inputs)).zero_()
            ops._by_cublas(ops.workspace.take((len(x), layout.rows), dtype), x, weight)
            del x
            torch.cuda.empty_cache()

    def _dequantized(self, matrix: Matrix, rows: range) -> Tensor:
        layout, kernel = matrix.layout, kernel_for("dequantize", matrix.layout)
        out, row_groups = self._halves(len(rows), layout.columns), self._blocks(layout.columns, kernel, "GROUP")
        self.launcher.launch(
            kernel,
            (self._blocks(len(rows) * row_groups, kernel),),
            table=bytes_of(matrix),
            groups=layout.rows * row_groups,
            first=rows.start * row_groups,
            count=len(rows) * row_groups,
            codebook=self._codebooks.get(layout.type),
            out=out,
        )
        return out

    def _by_cublas(self, out: Tensor, x: Tensor, weight: Matrix) -> None:
        for part, rows in cublas.row_runs(weight.layout, x.shape[1]):
            with self.workspace.scope():
                weights = self._dequantized(weight, rows)[:, weight.inputs.start : weight.inputs.stop]
                host_call(cublas.multiply, out[:, rows.start : rows.stop], x[:, part], weights)
                del weights  # the warm-up takes them from torch, and must not hold two runs at once

    def _linear_into(self, out: Tensor, x: Tensor, weight: Matrix, second: _Second | None = None) -> Tensor:
        """Multiplies each part of x [T, parts, in] by its rows of `weight`."""
        tokens, parts, _ = x.shape
        part_rows = weight.layout.rows // parts
        contiguous(out, tokens, parts * part_rows)
        vectors(x, tokens, parts, len(weight.inputs))
        if (products := _warm_up_products.get()) is not None and self._takes_cublas(cublas.CALL_TOKENS, weight.layout):
            for each in (weight,) if second is None else (weight, second[0]):
                products[each.layout, each.inputs, parts, out.dtype] = each
        if self._takes_cublas(tokens, weight.layout):
            taken = cublas.tokens_taken(tokens)
            self._by_cublas(out[:taken], x[:taken], weight)
            if taken < tokens:
                self._linear_into(out[taken:], x[taken:], weight)
            return out
        operands: dict[str, Argument] = {
            "x": x,
            "tokens": tokens,
            "first_input": weight.inputs.start,
            "inputs": len(weight.inputs),
            "weight": bytes_of(weight),
            "part_rows": part_rows,
            "columns": weight.layout.columns,
            "codebook": self._codebooks.get(weight.layout.type),
            "out": out if out.dtype == self.accum_dtype else None,
            "half_out": None if out.dtype == self.accum_dtype else out,
        }
        layout = weight.layout
        outputs = tokens * (layout.rows + _rows_of(second))
        is_narrow = outputs <= NARROW_OUTPUTS and layout.columns >= DEEP_COLUMNS
        launch = self._by_gemv if tokens <= GEMV_TOKENS or is_narrow else self._by_gemm
        launch(layout, tokens, parts, operands, second)
        return out

    def _takes_cublas(self, tokens: int, layout: Layout) -> bool:
        return tokens >= cublas.CALL_TOKENS and self.uses_cublas and layout.type != MXFP8  # it has no `dequantize`

    def _by_gemm(
        self, layout: Layout, tokens: int, parts: int, operands: dict[str, Argument], second: _Second | None
    ) -> None:
        large, small = kernel_for("linear_gemm_large", layout), kernel_for("linear_gemm_small", layout)
        row_tiles, second_tiles = (
            self._blocks(rows, large, "GEMM_ROWS") for rows in (layout.rows // parts, _rows_of(second))
        )
        token_tiles = self._blocks(tokens, large, "LARGE_TOKENS")
        if row_tiles * token_tiles * parts < self._on_card(self._tiling.small_tile_blocks):
            grid = row_tiles + second_tiles, self._blocks(tokens, small, "SMALL_TOKENS"), parts
            self.launcher.launch(small, grid, **operands, **_second_operands(second))
            return
        self.launcher.launch(large, (row_tiles, token_tiles, parts), **operands)
        if second is not None:  # the large tile has no registers to spare for a choice of matrix
            operands |= {"weight": bytes_of(second[0]), "part_rows": _rows_of(second), "out": second[1]}
            self.launcher.launch(large, (second_tiles, token_tiles), **operands)

    def _by_gemv(
        self, layout: Layout, tokens: int, parts: int, operands: dict[str, Argument], second: _Second | None
    ) -> None:
        kernel = kernel_for("linear_gemv_deep", layout)
        row_tiles = sum(self._blocks(rows, kernel, "THIN_ROWS") for rows in (layout.rows // parts, _rows_of(second)))
        segments = self._segments(tokens, layout)
        grid = row_tiles, segments * self._blocks(tokens, kernel, "FRAGMENT_TOKENS"), parts
        if segments == 1 and grid[1] > 1 and math.prod(grid) > self._on_card(self._tiling.wide_blocks):
            kernel = kernel_for("linear_gemv_wide", layout)
            grid = row_tiles, self._blocks(tokens, kernel, "WIDE_TOKENS"), parts
        elif math.prod(grid) > self._on_card(self._tiling.deep_blocks):
            kernel = kernel_for("linear_gemv_shallow", layout)
        with self.workspace.scope():
            self.launcher.launch(
                kernel,
                grid,
                **operands,
                **_second_operands(second),
                segments=segments,
                segment_steps=SEGMENT_STEPS,
                partial_sums=self._floats(*grid, self.launcher.kernels[kernel].threads) if segments > 1 else None,
                arrivals=self._counters(math.prod(grid) // segments) if segments > 1 else None,
            )

    def _segments(self, tokens: int, layout: Layout) -> int:
        """The split-K factor. It orders the sums, so it must depend on neither the card nor a round's size."""
        constant = partial(self.launcher.constant, kernel_for("linear_gemv_deep", layout))
        if not row_wise(tokens, few=constant("FRAGMENT_TOKENS")) or layout.rows >= constant("UNCUT_ROWS"):
            return 1
        return -(-layout.columns // (SEGMENT_STEPS * constant("THIN_DEPTH")))

    def _on_card(self, blocks_for_each_multiprocessor: int) -> int:
        return blocks_for_each_multiprocessor * self.launcher.multiprocessors
