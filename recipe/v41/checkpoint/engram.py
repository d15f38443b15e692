"""Which rows of the Engram table a token reads, and where those rows are on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class EngramHash:
    """Maps n-grams to rows of the joined table, in which the layers' tables follow one another."""

    token_map: NDArray[np.int64]  # [vocab]: token id to compressed id
    pad_token_id: int  # stands for the tokens before the first
    multipliers: NDArray[np.int64]  # [Engram layers, distance back]
    primes: NDArray[np.int64]  # [Engram layers, columns]: each column's number of rows

    @property
    def offsets(self) -> NDArray[np.int64]:
        """The first row of each column, [Engram layers, columns]."""
        ends: NDArray[np.int64] = self.primes.cumsum().reshape(self.primes.shape)
        return ends - self.primes

    @property
    def layer_rows(self) -> list[int]:
        return [int(rows) for rows in self.primes.sum(axis=1)]

    def rows(self, tokens: Sequence[int], start: int, stop: int) -> NDArray[np.int64]:
        """Row numbers [stop - start, Engram layers, columns] for those positions of the whole sequence `tokens`."""
        if not 0 <= start <= stop <= len(tokens):
            raise ValueError(f"positions {start} to {stop} are not within a sequence of {len(tokens)} tokens")
        layers, max_ngram = self.multipliers.shape
        first = start - (max_ngram - 1)
        padding = max(-first, 0)
        window = np.full(stop - first, self.pad_token_id, dtype=np.int64)
        window[padding:] = tokens[first + padding : stop]
        if window.min() < 0 or window.max() >= len(self.token_map):
            raise ValueError(f"token ids must be from 0 to {len(self.token_map) - 1}")

        count = stop - start
        places = np.arange(count)[:, None] + np.arange(max_ngram)[::-1]  # [position, distance back]
        terms = self.token_map[window][places][:, None, :] * self.multipliers
        hashes = np.bitwise_xor.accumulate(terms, axis=2)[:, :, 1:]  # [position, layer, n-gram length from 2]
        buckets = hashes[..., None] % self.primes.reshape(layers, max_ngram - 1, -1)
        rows: NDArray[np.int64] = buckets.reshape(count, *self.primes.shape) + self.offsets
        return rows


@dataclass(frozen=True)
class EngramTable:
    path: Path
    type: GGMLQuantizationType
    row_bytes: int
    rows: int
    # The first joined row and the file offset of each stored tensor. Layout A has one a layer, and alignment may
    # leave a gap between them.
    parts: tuple[tuple[int, int], ...]

    @property
    def offset(self) -> int:
        """Where joined row 0 starts in the file."""
        return self.parts[0][1]

    def byte_offsets(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where each of these joined rows starts in the file."""
        if rows.size and (rows.min() < 0 or rows.max() >= self.rows):
            raise ValueError(f"Engram rows must be from 0 to {self.rows - 1}")
        first_rows, offsets = np.array(self.parts, dtype=np.int64).T
        part = np.searchsorted(first_rows, rows, side="right") - 1
        located: NDArray[np.int64] = offsets[part] + (rows - first_rows[part]) * self.row_bytes
        return located
