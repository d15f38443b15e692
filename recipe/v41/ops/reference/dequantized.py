"""Weights that are kept dequantised, since for a small model that work would be most of a decode step."""

from collections.abc import Hashable

import torch
from cachetools import LRUCache
from torch import Tensor

from v41.ops.matrix import Layout, Matrix
from v41.ops.reference.formats import dequantize

CAPACITY_BYTES = 256 << 20


class DequantizedWeights:
    """An LRU cache of dequantised weights. Callers share the values, and must not write to them."""

    def __init__(self, dtype: torch.dtype, capacity_bytes: int = CAPACITY_BYTES) -> None:
        self._dtype = dtype
        self._kept: LRUCache[Hashable, Tensor] = LRUCache(capacity_bytes, lambda values: values.nbytes)

    def of_matrix(self, matrix: Matrix) -> Tensor:
        """The values of a weight that never changes."""
        return self._values(matrix, matrix.layout, matrix.data)

    def of_slot(self, layout: Layout, data: Tensor) -> Tensor:
        """The values of an expert's slot. Its bytes are the key, so a stale or damaged slot still shows."""
        seen = data.clone()  # so that key and values agree even if the slot is being overwritten
        return self._values((layout, seen.cpu().numpy().tobytes()), layout, seen)

    def _values(self, key: Hashable, layout: Layout, data: Tensor) -> Tensor:
        values = self._kept.get(key)
        if values is None:
            values = dequantize(layout, data).to(self._dtype)
            if values.nbytes <= self._kept.maxsize:
                self._kept[key] = values
        return values
