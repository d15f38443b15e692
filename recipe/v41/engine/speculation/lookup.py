"""N-gram (prompt) lookup: finds where the sequence's end has occurred before, and what followed it there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MATCH_LENGTHS = (4, 8, 16, 32)

_LONGEST = MATCH_LENGTHS[-1]
_SLOTS_PER_TOKEN = 4  # at most. A later n-gram overwrites an earlier one, and this leaves most of them in place
_TILE_TOKENS = 4096  # bounds the scratch for a prompt
_HASH_BITS = 32
# Odd, and one for each doubling of an n-gram.
_MULTIPLIERS = {1: 0x9E3779B1, 2: 0x85EBCA77, 4: 0xC2B2AE3D, 8: 0x27D4EB2F, 16: 0x165667B1}
_SPREAD = 0x7FEB352D


@dataclass(frozen=True)
class NgramMatch:
    length: int  # the longest of MATCH_LENGTHS that matched
    continuation: list[int]


def _slot_bits(capacity: int) -> int:
    return (_SLOTS_PER_TOKEN * max(capacity, 1)).bit_length() - 1


def lookup_bytes(capacity: int) -> int:
    """The most RAM that a lookup keeps."""
    return (capacity + (len(MATCH_LENGTHS) << _slot_bits(capacity))) * np.dtype(np.int32).itemsize


def _weights() -> np.ndarray:
    """[place in a window, length]. An n-gram's hash is the sum of its tokens times their weights, modulo 2^32."""
    weights = np.zeros((_LONGEST, len(MATCH_LENGTHS)), dtype=np.uint32)
    own = np.array([_SPREAD], dtype=np.uint32)
    for half, multiplier in _MULTIPLIERS.items():
        own = np.concatenate([own * np.uint32(multiplier), own])
        if 2 * half in MATCH_LENGTHS:
            weights[-len(own) :, MATCH_LENGTHS.index(2 * half)] = own
    return weights


class NgramLookup:
    """For each match length, a hash table of where each n-gram last ended. A call's cost is linear in its tokens."""

    def __init__(self, capacity: int) -> None:
        bits = _slot_bits(capacity)
        self._shift = np.uint32(_HASH_BITS - bits)
        self._weights = _weights()
        self._ends = np.zeros(len(MATCH_LENGTHS) << bits, dtype=np.int32)  # the tables in a row; 0 is none
        self._tables = np.arange(len(MATCH_LENGTHS)) << bits
        self._tokens = np.zeros(_LONGEST + capacity, dtype=np.uint32)
        self._tokens[:_LONGEST] = np.iinfo(np.uint32).max  # padding that matches no token
        self._windows = sliding_window_view(self._tokens, _LONGEST)
        self._end = _LONGEST
        self._last_slots = self._tables  # not in the tables yet, or the sequence's end would match itself

    def __len__(self) -> int:
        return self._end - _LONGEST

    def restart(self, tokens: Sequence[int]) -> None:
        """Makes `tokens` the sequence, and hashes only what it does not share with the last one.

        The tables keep the rest of the last one, which does no harm, as `match` compares the tokens.
        """
        shared = min(len(self), len(tokens) - 1)
        differing = np.flatnonzero(self._tokens[_LONGEST : _LONGEST + shared] != np.array(tokens[:shared], np.uint32))
        self._end = _LONGEST + (int(differing[0]) if len(differing) else shared)
        self.extend(tokens[len(self) :])

    def extend(self, tokens: Sequence[int]) -> None:
        for first in range(0, len(tokens), _TILE_TOKENS):
            tile = tokens[first : first + _TILE_TOKENS]
            before, self._end = self._end, self._end + len(tile)
            self._tokens[before : self._end] = tile
            hashes = self._windows[before - _LONGEST : self._end - _LONGEST + 1] @ self._weights
            slots = (hashes >> self._shift) + self._tables
            self._ends[slots[:-1]] = np.arange(before, self._end, dtype=np.int32)[:, None]
            self._last_slots = slots[-1]

    def match(self, count: int) -> NgramMatch | None:
        """The `count` tokens after the latest of the longest matches. One that runs into the end repeats itself."""
        tokens, end = self._tokens, self._end
        for length, found in zip(MATCH_LENGTHS[::-1], self._ends[self._last_slots].tolist()[::-1], strict=True):
            if 0 < found < end and tokens[found - length : found].tobytes() == tokens[end - length : end].tobytes():
                return NgramMatch(length, [int(tokens[found + i % (end - found)]) for i in range(count)])
        return None
