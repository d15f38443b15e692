"""Dense products of a long prompt through cuBLAS, on weights that have been dequantised to FP16.

cuBLAS chooses a kernel by a call's shape, and loads it at its first use. So every call has the same number of tokens:
a matrix then needs the same kernels whatever the prompt, and the warm-up can load them all.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from v41.ops.matrix import Layout

CALL_TOKENS = 1024
SCRATCH_VALUES = 10 << 20
"""The most weights that are dequantised at a time. That is a rank's `wq_b` or `wo_b` of the release on four cards."""

_TILE_ROWS = 128


def tokens_taken(tokens: int) -> int:
    """How many of a product's first tokens go to cuBLAS. A rest of over half a call is worth another call."""
    rest = tokens % CALL_TOKENS
    return tokens if 2 * rest > CALL_TOKENS else tokens - rest


def row_runs(layout: Layout, parts: int) -> Iterator[tuple[int, range]]:
    """Cuts each part of a matrix into runs of rows that fit the scratch. Gives the part and the rows."""
    part_rows, most = layout.rows // parts, max(1, SCRATCH_VALUES // layout.columns // _TILE_ROWS) * _TILE_ROWS
    for part in range(parts):
        rows = range(part * part_rows, (part + 1) * part_rows)
        for first in range(0, part_rows, most):
            yield part, rows[first : first + most]


def multiply(out: Tensor, x: Tensor, weights: Tensor) -> None:
    """Writes x · weightsᵀ to `out`, FP32 or FP16. Rows may lie any distance apart.

    The last call ends with the last token, so it may do some of the one before over again.
    """
    if out.is_meta:
        return
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False  # partial sums stay FP32
    transposed = weights.T
    last = len(x) - CALL_TOKENS
    for first in (*range(0, last, CALL_TOKENS), last):
        own_x, own_out = x[first : first + CALL_TOKENS], out[first : first + CALL_TOKENS]
        if out.dtype == x.dtype:
            torch.mm(own_x, transposed, out=own_out)
        else:
            torch.mm(own_x, transposed, out_dtype=out.dtype, out=own_out)
