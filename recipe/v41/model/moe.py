"""The mixture of experts on one rank, which holds a share of the rows of every expert's `gate` and `up`.

With `down_rows` it also holds a share of the rows of `down`: the ranks gather the hidden values, and later the outputs.
Otherwise it holds the columns of `down` that meet its own hidden values, and the ranks add up their outputs.
"""

from torch import Tensor

from v41.comm.group import Group
from v41.memory.experts.store import ExpertSource
from v41.model.residual import Residual
from v41.model.step import Step, scoped_tiles
from v41.model.weights import MoeWeights
from v41.ops.interface import Ops
from v41.ops.operands import Experts, Routing


class MixtureOfExperts:
    def __init__(self, source: ExpertSource, ops: Ops, group: Group, down_rows: bool, update_tokens: int) -> None:
        self._source = source
        self._ops = ops
        self._group = group
        self._down_rows = down_rows
        self._update_tokens = update_tokens

    def forward(self, layer: int, w: MoeWeights, residual: Residual, step: Step) -> None:
        ops, x, decoding = self._ops, residual.x, step.decoding
        with ops.workspace.scope():
            routing = self._route(layer, w, x, step)
            y = self._at_once(w.experts, x, routing) if decoding else self._by_tiles(layer, w.experts, x, routing)
            if not self._down_rows:
                y = self._group.all_reduce(y)
            # The next input is mixed for all tokens at once, as the size of these tiles must change no bit.
            in_one_tile = not 0 < self._update_tokens < len(x)
            for tile in scoped_tiles(ops.workspace, len(x), self._update_tokens):
                residual.add(self._gathered(y[tile]), tile, fuse=in_one_tile)

    def _route(self, layer: int, w: MoeWeights, x: Tensor, step: Step) -> Routing:
        """Image positions are routed once more, by their own bias, so that text pays nothing for them."""
        ops = self._ops
        fetcher = self._source.fetcher(layer) if step.decoding else None
        logits = ops.linear(x, w.router)
        routing = ops.route(logits, w.router_bias, fetcher)
        for rows, _ in step.image_rows(len(x)):
            assert step.image_router_biases is not None
            with ops.workspace.scope():
                own = ops.route(logits[rows], step.image_router_biases[layer])
                routing.experts[rows].copy_(own.experts)
                routing.weights[rows].copy_(own.weights)
        return routing

    def _at_once(self, experts: Experts, x: Tensor, routing: Routing) -> Tensor:
        hidden = self._gathered(self._ops.experts_up(x, routing, experts))
        return self._ops.experts_down(hidden, routing, experts)

    def _by_tiles(self, layer: int, experts: Experts, x: Tensor, routing: Routing) -> Tensor:
        ops = self._ops
        picks = ops.sort_picks(routing)
        tiles = self._source.tiles(layer, routing, picks)  # the shared expert runs while the host reads the picks
        total = ops.linear(
            self._gathered(ops.shared_up(x, experts.shared_gate, experts.shared_up)), experts.shared_down
        )
        for tile, routed in tiles:
            with ops.workspace.scope():
                hidden = self._gathered(ops.tile_up(x, picks, tile, routed))
                ops.tile_down(hidden, routing.weights, picks, tile, routed, total)
        return total

    def _gathered(self, own: Tensor) -> Tensor:
        return self._group.gather_columns(own, self._ops.workspace) if self._down_rows else own
