"""Choices among kernels and grids that give the same bits, and those that `v41 bench tune` found best for a card."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    """Blocks are counted for each of the card's multiprocessors."""

    deep_blocks: int = 2  # a dense product for a few tokens prefetches deeply if it has no more blocks than this
    wide_blocks: int = 2  # it takes 32 tokens at a time, rather than 8, if it would have more blocks than this
    small_tile_blocks: int = 1  # one for many tokens halves its tiles if it would have fewer blocks than this
    thin_expert_blocks: int = 2  # share out the experts of a short prompt
    picks_at_once: int = 3  # in a decode step, an expert is unpacked once for so many rows
