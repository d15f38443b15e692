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
from v41.ops.matrix import Matrix, RoutedExperts
from v41.ops.operands import Experts, ExpertTile, Fetcher, Routing, SortedPicks
from v41.ops.playback import Playback, run_directly
from v41.ops.toolchain.recording import host_call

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
                y = self._by_tiles(layer, w.experts, x, routing, residual.shards, step.playback)
            step.playback(self._add, y, residual)

    def _route(self, layer: int, w: MoeWeights, residual: Residual, step: Step) -> Routing:
        """Image positions are routed once more, by their own bias, so that text pays nothing for them."""
        ops, shards = self._ops, residual.shards
        fetcher = self._source.fetcher(layer) if step.decoding else None
        logits, routing = step.playback(self._route_as_text, residual.x, w.router, w.router_bias, fetcher)
        for tile in shards.tiles:
            for rows, _ in step.image_rows(shards.tokens, tile.own_tokens):
                assert step.image_router_biases is not None
                with ops.workspace.scope():
                    own = ops.route(logits[tile.own][rows], step.image_router_biases[layer])
                    routing.experts[tile.own][rows].copy_(own.experts)
                    routing.weights[tile.own][rows].copy_(own.weights)
        if isinstance(shards, Sharded):
            return Routing(shards.gather(routing.experts), shards.gather(routing.weights))
        return routing

    def _route_as_text(
        self, x: Tensor, router: Matrix, bias: Tensor, fetcher: Fetcher | None
    ) -> tuple[Tensor, Routing]:
        logits = self._ops.linear(x, router)
        return logits, self._ops.route(logits, bias, fetcher)

    def _at_once(self, experts: Experts, x: Tensor, routing: Routing) -> Tensor:
        hidden = self._gathered(self._ops.experts_up(x, routing, experts))
        return self._ops.experts_down(hidden, routing, experts)

    def _by_tiles(
        self, layer: int, experts: Experts, x: Tensor, routing: Routing, shards: Shards, playback: Playback
    ) -> Tensor:
        """This rank's part of every token's output, behind rows for the padding of `shards`."""
        overlaps = self._down_rows and isinstance(shards, Sharded)
        picks = playback(self._ops.sort_picks, routing)
        expert_tiles = self._source.tiles(layer, routing, picks)  # the shared expert runs while the host reads picks
        shared = experts.shared_gate, experts.shared_up, experts.shared_down
        padded, total = playback(self._shared_expert, x, *shared, shards.padding, overlaps)
        for tile, routed in expert_tiles:
            # The routing decides where tiles are cut, so only a layer's whole run of picks comes again.
            run = playback if len(tile.rows) == routing.experts.numel() else run_directly
            run(self._routed_experts, x, routing, picks, tile, routed, total, overlaps)
        return padded

    def _shared_expert(
        self, x: Tensor, gate: Matrix, up: Matrix, down: Matrix, padding: int, overlaps: bool
    ) -> tuple[Tensor, Tensor]:
        """Its output behind rows for the `padding`, and without them."""
        ops = self._ops
        padded = ops.workspace.take((padding + len(x), down.layout.rows), ops.accum_dtype)
        total = padded[padding:]
        runs = tiles(len(x), -(-len(x) // 2) if overlaps and len(x) >= HALVED_ROWS else 0)
        for run, hidden in self._hidden_values(runs, (ops.shared_up(x[run], gate, up) for run in runs), overlaps):
            ops.linear(hidden, down, total[run])
        return padded, total

    def _routed_experts(
        self,
        x: Tensor,
        routing: Routing,
        picks: SortedPicks,
        tile: ExpertTile,
        routed: RoutedExperts,
        total: Tensor,
        overlaps: bool,
    ) -> None:
        parts = tile.halves() if overlaps and len(tile.rows) >= HALVED_ROWS else (tile,)
        ups = (self._ops.tile_up(x, picks, part, routed) for part in parts)
        for part, hidden in self._hidden_values(parts, ups, overlaps):
            self._ops.tile_down(hidden, routing.weights, picks, part, routed, total)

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
            y = host_call(self._group.all_reduce, y)
        # The next input is mixed for all tokens at once, as the size of these tiles must change no bit.
        in_one_tile = not 0 < self._update_tokens < len(y)
        for run in scoped_tiles(self._ops.workspace, len(y), self._update_tokens):
            residual.add(self._gathered(y[run]), run, fuse=in_one_tile)

    def _gathered(self, own: Tensor) -> Tensor:
        return self._group.gather_columns(own, self._ops.workspace) if self._down_rows else own
