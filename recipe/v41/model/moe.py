"""The mixture of experts on one rank, which holds a share of the rows of every expert's `gate` and `up`.

With `down_rows` it also holds a share of the rows of `down`: the ranks gather the hidden values, and later the outputs.
Otherwise it holds the columns of `down` that meet its own hidden values, and the ranks add up their outputs.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor

from v41.comm.group import Group
from v41.memory.experts.store import ExpertSource
from v41.model.residual import Residual
from v41.model.shards import Sharded, Shards
from v41.model.step import Step, scoped_tiles, tiles
from v41.model.weights import MoeWeights
from v41.ops.interface import Ops
from v41.ops.operands import Experts, Routing

_Part = TypeVar("_Part")

HALVED_ROWS = 4096
"""From this many rows on, a sharded chunk runs experts in two halves. With fewer, a half would not fill a card."""


class MixtureOfExperts:
    def __init__(self, source: ExpertSource, ops: Ops, group: Group, down_rows: bool, update_tokens: int) -> None:
        self._source = source
        self._ops = ops
        self._group = group
        self._down_rows = down_rows
        self._update_tokens = update_tokens

    def forward(self, layer: int, w: MoeWeights, residual: Residual, step: Step) -> None:
        with self._ops.workspace.scope():
            routing = self._route(layer, w, residual, step)
            x = residual.shared_x()
            if step.decoding:
                y = self._at_once(w.experts, x, routing)
            else:
                y = self._by_tiles(layer, w.experts, x, routing, residual.shards)
            self._add(y, residual)

    def _route(self, layer: int, w: MoeWeights, residual: Residual, step: Step) -> Routing:
        """Image positions are routed once more, by their own bias, so that text pays nothing for them."""
        ops, shards = self._ops, residual.shards
        fetcher = self._source.fetcher(layer) if step.decoding else None
        logits = ops.linear(residual.x, w.router)
        routing = ops.route(logits, w.router_bias, fetcher)
        for tile in shards.tiles:
            for rows, _ in step.image_rows(shards.tokens, tile.own_tokens):
                assert step.image_router_biases is not None
                with ops.workspace.scope():
                    own = ops.route(logits[tile.own][rows], step.image_router_biases[layer])
                    routing.experts[tile.own][rows].copy_(own.experts)
                    routing.weights[tile.own][rows].copy_(own.weights)
        return Routing(shards.gather(routing.experts), shards.gather(routing.weights))

    def _at_once(self, experts: Experts, x: Tensor, routing: Routing) -> Tensor:
        hidden = self._gathered(self._ops.experts_up(x, routing, experts))
        return self._ops.experts_down(hidden, routing, experts)

    def _by_tiles(self, layer: int, experts: Experts, x: Tensor, routing: Routing, shards: Shards) -> Tensor:
        """This rank's part of every token's output, behind rows for the padding of `shards`."""
        ops, overlaps = self._ops, self._down_rows and isinstance(shards, Sharded)
        picks = ops.sort_picks(routing)
        expert_tiles = self._source.tiles(
            layer, routing, picks
        )  # the shared expert runs while the host reads the picks
        padded = ops.workspace.take((shards.padding + len(x), experts.shared_down.layout.rows), ops.accum_dtype)
        total = padded[shards.padding :]

        runs = tiles(len(x), -(-len(x) // 2) if overlaps and len(x) >= HALVED_ROWS else 0)
        shared_ups = (ops.shared_up(x[run], experts.shared_gate, experts.shared_up) for run in runs)
        for run, hidden in self._hidden_values(runs, shared_ups, overlaps):
            ops.linear(hidden, experts.shared_down, total[run])

        for tile, routed in expert_tiles:
            parts = tile.halves() if overlaps and len(tile.rows) >= HALVED_ROWS else (tile,)
            ups = (ops.tile_up(x, picks, part, routed) for part in parts)
            for part, hidden in self._hidden_values(parts, ups, overlaps):
                ops.tile_down(hidden, routing.weights, picks, part, routed, total)
        return padded

    def _hidden_values(
        self, parts: Sequence[_Part], ups: Iterator[Tensor], overlaps: bool
    ) -> Iterator[tuple[_Part, Tensor]]:
        """Each part and its input of `down`. `ups` computes this rank's columns of those, as they are asked for.

        With `overlaps`, a first part is gathered beside the second's `up`, and the second beside the first's `down`.
        """
        workspace = self._ops.workspace
        with workspace.scope():
            if not overlaps:
                yield from zip(parts, map(self._gathered, ups), strict=True)
                return
            gathers = [self._group.start_gather_columns(own, workspace) for own in ups]
            for part, finish in zip(parts, gathers, strict=True):
                with workspace.scope():
                    yield part, finish()

    def _add(self, y: Tensor, residual: Residual) -> None:
        """Completes this rank's part `y` of the outputs with the other ranks', and adds them to the stream."""
        if isinstance(shards := residual.shards, Sharded):
            for tile, own in shards.joined(y) if self._down_rows else shards.summed(y):
                residual.add(own, tile.own)
            return
        if not self._down_rows:
            y = self._group.all_reduce(y)
        # The next input is mixed for all tokens at once, as the size of these tiles must change no bit.
        in_one_tile = not 0 < self._update_tokens < len(y)
        for run in scoped_tiles(self._ops.workspace, len(y), self._update_tokens):
            residual.add(self._gathered(y[run]), run, fuse=in_one_tile)

    def _gathered(self, own: Tensor) -> Tensor:
        return self._group.gather_columns(own, self._ops.workspace) if self._down_rows else own
