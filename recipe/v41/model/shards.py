"""Which of a pass's tokens a rank keeps the residual stream of: all of them, or in a long chunk its share.

Work on one token alone (mHC, `wq_a`, `wkv`, the compressor, the router) takes the rank's *own* rows. The split matrices
need every token, so their inputs are gathered, and each rank gets back only its own rows of their outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle

from torch import Tensor

from v41.comm.group import Group, Wait, transpose_into
from v41.model.step import TILE_TOKENS, last, tiles
from v41.ops.interface import Ops
from v41.ops.toolchain.recording import host_call

Partial = Callable[[slice, Tensor | None], Tensor]
"""Gives this rank's term of a sum for some tokens. If it is offered a tensor for them, using that saves a copy."""


@dataclass(frozen=True)
class Tile:
    """A run of tokens that one collective covers."""

    tokens: slice
    own: slice  # this rank's rows for them
    own_tokens: range  # the tokens in those rows; padding has negative numbers


class Shards(ABC):
    """The layout of a pass's last `tokens` tokens, of which this rank has `rows` rows."""

    padding = 0  # rows that stand before the first token, so that the ranks' shares are equal

    def __init__(self, ops: Ops, group: Group, tokens: int, tiles: Sequence[Tile]) -> None:
        self._ops = ops
        self._group = group
        self.tokens = tokens
        self.tiles = tiles
        self.rows = tiles[-1].own.stop if tiles else 0

    @abstractmethod
    def last(self, tokens: int) -> "Shards":
        """The layout of the last `tokens`, or of all if there are fewer. No token changes its rank."""

    def own(self, rows: Tensor) -> Tensor:
        """The rows of these tokens, out of a rank's `rows` for these and any earlier ones."""
        return rows[last(self.rows, len(rows))]

    @abstractmethod
    def gather(self, own: Tensor) -> Tensor:
        """A row for every token, from each rank's `own` rows."""

    @abstractmethod
    def sums(self, width: int, partial: Partial) -> Iterator[tuple[Tile, Tensor]]:
        """Each tile, and this rank's rows of the sum over the ranks of `partial`. They last until the next tile."""


def is_sharded(group: Group, tokens: int, fewest: int) -> bool:
    """Several ranks shard `fewest` tokens or more, unless that is 0."""
    return group.world_size > 1 and 0 < fewest <= tokens


def shards_for(ops: Ops, group: Group, tokens: int, fewest: int) -> Shards:
    if not is_sharded(group, tokens, fewest):
        return Replicated(ops, group, tokens)
    share = -(-TILE_TOKENS // group.world_size)
    whole_tiles, rest = divmod(-(-tokens // group.world_size), share)
    return Sharded(ops, group, tokens, [rest] * bool(rest) + [share] * whole_tiles)


class Replicated(Shards):
    """Every rank has every token."""

    def __init__(self, ops: Ops, group: Group, tokens: int) -> None:
        runs = (range(tokens)[run] for run in tiles(tokens, TILE_TOKENS))
        super().__init__(ops, group, tokens, [Tile(_as_slice(run), _as_slice(run), run) for run in runs])

    def last(self, tokens: int) -> Shards:
        return self if tokens >= self.tokens else Replicated(self._ops, self._group, tokens)

    def gather(self, own: Tensor) -> Tensor:
        return own

    def sums(self, width: int, partial: Partial) -> Iterator[tuple[Tile, Tensor]]:
        for tile in self.tiles:
            with self._ops.workspace.scope():
                yield tile, host_call(self._group.all_reduce, partial(tile.tokens, None))


class Sharded(Shards):
    """Each tile is dealt out in equal runs, one for each rank, so a tile's collective runs beside the next's kernels.

    `shares` has the length of a run in each tile. The tiles end with the last token, so padding is only in the first.
    A token that the decoder skip drops becomes padding: its row is still worked on, but nothing reads the results.
    """

    def __init__(self, ops: Ops, group: Group, tokens: int, shares: Sequence[int]) -> None:
        ranks, layout = group.world_size, []
        self._shares = shares
        self.padding = ranks * sum(shares) - tokens
        for row, share in zip(accumulate(shares, initial=0), shares, strict=False):
            run = range(ranks * row - self.padding, ranks * (row + share) - self.padding)
            own_tokens = run[group.rank * share :][:share]
            layout.append(Tile(slice(max(0, run.start), run.stop), slice(row, row + share), own_tokens))
        super().__init__(ops, group, tokens, layout)

    def last(self, tokens: int) -> Shards:
        if tokens >= self.tokens:
            return self
        dropped_tiles = sum(tile.tokens.stop <= self.tokens - tokens for tile in self.tiles)
        return Sharded(self._ops, self._group, tokens, self._shares[dropped_tiles:])

    def replicated(self) -> Replicated:
        return Replicated(self._ops, self._group, self.tokens)

    def gather(self, own: Tensor) -> Tensor:
        padded = self._ops.workspace.take((self.padding + self.tokens, *own.shape[1:]), own.dtype)
        for wait in [self.start_gather(tile, own, padded) for tile in self.tiles]:
            wait()
        return padded[self.padding :]

    def start_gather(self, tile: Tile, own: Tensor, padded: Tensor) -> Wait:
        """Starts one tile's part of `gather`, into a tensor that has rows for the padding too."""
        return self._group.start_gather(own[tile.own], padded[self._padded(tile)])

    def sums(self, width: int, partial: Partial) -> Iterator[tuple[Tile, Tensor]]:
        workspace, ranks = self._ops.workspace, self._group.world_size
        with workspace.scope():
            # One buffer is being summed while the other is written.
            buffers = [workspace.take((ranks * share, width), self._ops.accum_dtype) for share in self._shares[-2:]]
            started: list[tuple[Tile, Tensor, Wait]] = []
            for tile, buffer in zip(self.tiles, cycle(buffers)):
                terms = buffer[: ranks * len(tile.own_tokens)]
                out = terms[last(tile.tokens.stop - tile.tokens.start, len(terms))]
                terms[: len(terms) - len(out)].zero_()
                with workspace.scope():
                    if (result := partial(tile.tokens, out)) is not out:
                        out.copy_(result)
                started.append((tile, terms, self._group.start_reduce_scatter(terms)))
                if len(started) > 1:
                    yield self._own_sum(*started.pop(0))
            for each in started:
                yield self._own_sum(*each)

    def summed(self, padded: Tensor) -> Iterator[tuple[Tile, Tensor]]:
        """As `sums`, for terms that have all been computed, behind rows for the padding."""
        padded[: self.padding].zero_()
        parts = [padded[self._padded(tile)] for tile in self.tiles]
        waits = [self._group.start_reduce_scatter(terms) for terms in parts]
        return map(self._own_sum, self.tiles, parts, waits)

    def joined(self, padded: Tensor) -> Iterator[tuple[Tile, Tensor]]:
        """As `summed`, but each rank has computed its share of the columns, and they are joined."""
        workspace, ranks, columns = self._ops.workspace, self._group.world_size, padded.shape[1]
        padded[: self.padding].zero_()
        with workspace.scope():
            received = workspace.take(padded.shape, padded.dtype)
            parts = [self._padded(tile) for tile in self.tiles]
            waits = [self._group.start_all_to_all(padded[part], received[part]) for part in parts]
            for tile, part, wait in zip(self.tiles, parts, waits, strict=True):
                with workspace.scope():
                    own = workspace.take((len(tile.own_tokens), ranks, columns), padded.dtype)
                    wait()
                    transpose_into(own, received[part].view(ranks, -1, columns))
                    yield tile, own.flatten(1)

    def _padded(self, tile: Tile) -> slice:
        """The tile's rows of all ranks."""
        return slice(self._group.world_size * tile.own.start, self._group.world_size * tile.own.stop)

    def _own_sum(self, tile: Tile, terms: Tensor, wait: Wait) -> tuple[Tile, Tensor]:
        wait()
        return tile, self._group.own_part(terms)


def _as_slice(run: range) -> slice:
    return slice(run.start, run.stop)
