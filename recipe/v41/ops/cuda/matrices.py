"""Dense matrices: linear.cu and dequantize.cu."""

from torch import Tensor

from v41.ops.cuda.base import KernelOps, packed, vectors
from v41.ops.matrix import Layout, Matrix


def kernel_for(stem: str, layout: Layout) -> str:
    return f"{stem}_{layout.type.name.lower()}"


class MatrixOps(KernelOps):
    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return self._linear_into(self._wide(len(x), weight.layout.rows), x[:, None], weight)

    def grouped_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return self._linear_into(self._narrow(len(x), weight.layout.rows), x, weight)

    def dequantize(self, matrix: Matrix) -> Tensor:
        layout, kernel = matrix.layout, kernel_for("dequantize", matrix.layout)
        out = self._narrow(layout.rows, layout.columns)
        groups = out.numel() // self.launcher.constant(kernel, "GROUP")
        self.launcher.launch(
            kernel,
            (self._blocks(groups, kernel),),
            table=vectors(matrix.data, layout.nbytes),
            groups=groups,
            codebook=self._codebooks.get(layout.type),
            out=out,
        )
        return out

    def embed(self, table: Matrix, tokens: Tensor, first_token: int) -> Tensor:
        layout = table.layout
        out = self._wide(len(tokens), layout.columns)
        self.launcher.launch(
            kernel_for("embed", layout),
            (len(tokens),),
            table=vectors(table.data, layout.nbytes),
            rows=layout.rows,
            columns=layout.columns,
            codebook=self._codebooks.get(layout.type),
            tokens=packed(tokens, len(tokens)),
            first_token=first_token,
            out=out,
        )
        return out

    def _linear_into(self, out: Tensor, x: Tensor, weight: Matrix) -> Tensor:
        """For x [T, parts, in], each part through its own rows of `weight`."""
        layout = weight.layout
        tokens, parts, _ = x.shape
        gemv = kernel_for("linear_gemv", layout)
        if tokens <= self.launcher.constant(gemv, "GEMV_TOKENS"):
            kernel, row_tile, token_tile = gemv, "GEMV_ROWS", "GEMV_TOKENS"
        elif tokens <= 2 * self.launcher.constant(gemv, "SMALL_TOKENS"):
            kernel, row_tile, token_tile = kernel_for("linear_small", layout), "GEMM_ROWS", "SMALL_TOKENS"
        else:
            kernel, row_tile, token_tile = kernel_for("linear_large", layout), "GEMM_ROWS", "LARGE_TOKENS"
        part_rows = layout.rows // parts
        packed(out, tokens, parts * part_rows)
        self.launcher.launch(
            kernel,
            (self._blocks(part_rows, kernel, row_tile), self._blocks(tokens, kernel, token_tile), parts),
            x=vectors(x, tokens, parts, len(weight.inputs)),
            tokens=tokens,
            first_input=weight.inputs.start,
            inputs=len(weight.inputs),
            weight=vectors(weight.data, layout.nbytes),
            part_rows=part_rows,
            columns=layout.columns,
            codebook=self._codebooks.get(layout.type),
            out=out if out.dtype == self.wide else None,
            narrow_out=None if out.dtype == self.wide else out,
        )
        return out
