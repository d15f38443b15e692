"""Makes the constants of the Engram hash by the release's recipe, for a table of any size."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from v41.checkpoint.engram import EngramHash
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.synth.vocabulary import SPACE
from v41.errors import InputError

SMALL_BUCKETS = 1000
RELEASE_BUCKETS = 16_000_000

_SEED_STEP = 10_007


def make_engram_hash(geometry: Geometry, token_map: NDArray[np.int64], pad_token_id: int, buckets: int) -> EngramHash:
    """Hash constants in which each column has its own prime number of rows, at least `buckets`."""
    if buckets < 2:
        raise InputError(f"an Engram column of {buckets} rows is too small; it needs at least 2")
    layers = len(geometry.engram_layers)
    primes = np.fromiter(islice(_primes_from(buckets), layers * geometry.engram_columns), dtype=np.int64)
    # Odd multipliers whose products with a compressed id stay below 2^63.
    bound = np.iinfo(np.int64).max // (int(token_map.max()) + 1) // 2
    halves = [
        np.random.default_rng(_SEED_STEP * layer).integers(0, bound, geometry.engram_max_ngram, dtype=np.int64)
        for layer in geometry.engram_layers
    ]
    return EngramHash(token_map, pad_token_id, 2 * np.stack(halves) + 1, primes.reshape(layers, -1))


def fold_spellings(tokens: Sequence[str]) -> NDArray[np.int64]:
    """A token map under which a word hashes alike in either case, with or without a space before it."""
    compressed: dict[str, int] = {}
    keys = (token.removeprefix(SPACE).lower() for token in tokens)
    return np.array([compressed.setdefault(key, len(compressed)) for key in keys], dtype=np.int64)


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(start) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
