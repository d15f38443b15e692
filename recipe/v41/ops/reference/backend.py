"""Every op in plain torch, written to be read beside docs/model.md."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, silu, softplus

from v41.checkpoint.geometry import STREAMS, Geometry
from v41.ops.interface import GAVE_UP
from v41.ops.matrix import ExpertPart, Matrix, RoutedExperts
from v41.ops.operands import (
    Experts,
    ExpertTile,
    Fetcher,
    Mixer,
    ResidualStream,
    Rounding,
    Routing,
    Rows,
    Selection,
    SortedPicks,
    SublayerInput,
)
from v41.ops.reference.attention import attended
from v41.ops.reference.dequantized import DequantizedWeights
from v41.ops.reference.drafting import ReferenceDraftingOps
from v41.ops.reference.formats import dequantize
from v41.ops.reference.packing import pack, values_of
from v41.ops.reference.paging import ReferencePagingOps
from v41.ops.reference.rounding import apply_rounding
from v41.ops.reference.sampling import ReferenceSamplingOps
from v41.ops.rounds import row_wise
from v41.ops.workspace import HeapWorkspace

GATHERED_VALUES = 1 << 22
"""The indexer gathers rows for each token, so it goes through a pass in tiles of this size."""

GATHERED_VALUES_ON_CPU = 1 << 19
"""The tile's size on a CPU, small enough to stay in its cache."""

_NAP_SECONDS = 1e-4


class ReferenceOps(ReferencePagingOps, ReferenceSamplingOps, ReferenceDraftingOps):
    def __init__(self, geometry: Geometry, device: torch.device, accum_dtype: torch.dtype = torch.float32) -> None:
        self.geometry = geometry
        self.workspace = HeapWorkspace(device)
        self.accum_dtype = self.activation_dtype = accum_dtype
        self._dequantized = DequantizedWeights(accum_dtype)

    def copy_parts(self, targets: Sequence[Tensor], sources: Sequence[Tensor], clock: Tensor | None = None) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        if clock is not None:
            clock.fill_(time.monotonic_ns())

    def copy_when_ready(self, target: Tensor, source: Tensor, ready: Tensor, timeout: int, waited: Tensor) -> None:
        if not ready and waited != GAVE_UP:
            start = time.monotonic_ns()
            while not ready and time.monotonic_ns() - start < timeout:
                time.sleep(_NAP_SECONDS)
            waited.fill_(int(waited) + time.monotonic_ns() - start if ready else GAVE_UP)
        target.copy_(source)

    def linear(self, x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor:
        product = _product(x.to(self.accum_dtype), self._weight(weight))
        return product if out is None else out.copy_(product)

    def linear_pair(self, x: Tensor, first: Matrix, second: Matrix) -> tuple[Tensor, Tensor]:
        return self.linear(x, first), self.linear(x, second)

    def grouped_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        groups = self._weight(weight).view(x.shape[1], -1, x.shape[2])
        return _by_row(
            lambda rows: (rows.transpose(0, 1) @ groups.mT).transpose(0, 1).flatten(1), x.to(self.accum_dtype)
        )

    def dequantize(self, matrix: Matrix) -> Tensor:
        return dequantize(matrix.layout, matrix.data).to(self.accum_dtype)

    def embed(self, table: Matrix, tokens: Tensor, first_token: int) -> Tensor:
        wanted = tokens.long() - first_token
        held = wanted.clamp(0, table.layout.rows - 1)
        values = dequantize(table.layout, table.data, held.to(table.data.device)).to(tokens.device, self.accum_dtype)
        return torch.where((held == wanted)[:, None], values, 0)

    def expand_stream(self, embedding: Tensor, stream: ResidualStream) -> None:
        stream.copies.copy_(embedding[:, None])
        stream.pending.zero_()
        stream.pending[:, 0] = 1

    def mix_stream(self, stream: ResidualStream, mixer: Mixer, sublayer: SublayerInput) -> None:
        eta = self.geometry.mixing_eps
        flat = stream.copies.flatten(1)
        z = _product(flat, mixer.fn.to(self.accum_dtype)) / self._rms(flat)
        parts = [STREAMS, STREAMS, STREAMS * STREAMS]
        pre, post, matrix = (
            scale * part + base
            for scale, part, base in zip(mixer.scale, z.split(parts, dim=1), mixer.base.split(parts), strict=True)
        )
        matrix = _sinkhorn(matrix.unflatten(1, (STREAMS, STREAMS)), self.geometry.sinkhorn_iterations, eta)
        sublayer.coefficients.copy_(torch.cat([_sigmoid(pre) + eta, 2 * _sigmoid(post), matrix.flatten(1)], dim=1))
        sublayer.x.copy_(self.collapse_stream(stream, mixer.norm))

    def update_stream(self, stream: ResidualStream, y: Tensor, coefficients: Tensor) -> None:
        pre, post, matrix = coefficients.split([STREAMS, STREAMS, STREAMS * STREAMS], dim=1)
        updated = post[:, :, None] * y[:, None]
        # Not a matrix product, whose bits could depend on how many tokens are updated together.
        for shares, source in zip(matrix.split(STREAMS, dim=1), stream.copies.split(1, dim=1), strict=True):
            updated += shares[:, :, None] * source
        stream.copies.copy_(updated)
        stream.pending.copy_(pre)

    def advance_stream(self, stream: ResidualStream, y: Tensor, mixer: Mixer, sublayer: SublayerInput) -> None:
        self.update_stream(stream, y, sublayer.coefficients)
        self.mix_stream(stream, mixer, sublayer)

    def collapse_stream(self, stream: ResidualStream, norm: Tensor) -> Tensor:
        return self.rms_norm((stream.pending[:, :, None] * stream.copies).sum(1), norm)

    def engram_update(self, stream: ResidualStream, keys_and_value: Tensor, gate: Tensor) -> None:
        keys, value = keys_and_value.split([STREAMS, 1], dim=1)
        copies = stream.copies
        match = (copies * gate * keys).sum(2, keepdim=True)
        match = match / (self._rms(copies) * self._rms(keys) * math.sqrt(copies.shape[2]))
        root = match.abs().clamp(min=1e-6).sqrt()
        copies += _sigmoid(torch.where(match < 0, -root, root)) * value

    def rms_norm(self, x: Tensor, norm: Tensor) -> Tensor:
        return norm * (x / self._rms(x))

    def rotate(self, x: Tensor, rows: Rows, frequencies: Tensor, rounding: Rounding) -> Tensor:
        return apply_rounding(_rotated(x, rows.positions[:, None], frequencies), rounding)

    def store_rows(
        self, cache: Tensor, x: Tensor, norm: Tensor, rows: Rows, ratio: int, frequencies: Tensor, rounding: Rounding
    ) -> None:
        positions, slots = rows.positions.tolist(), rows.slots.tolist()
        completing = [row for row, position in enumerate(positions) if (position + 1) % ratio == 0]
        for slot, own_rows in groupby(completing, slots.__getitem__):
            own = list(own_rows)
            part = slice(own[0], own[-1] + 1, ratio)
            groups = rows.positions[part].long() // ratio
            turned = _rotated(self.rms_norm(x[part], norm), groups * ratio, frequencies)
            stored = (pack if cache.dtype == torch.uint8 else apply_rounding)(turned, rounding)
            cache[slot].index_copy_(0, groups % cache.shape[1], stored.to(cache.dtype))

    def store_and_norm(
        self,
        cache: Tensor,
        x: Tensor,
        norm: Tensor,
        rows: Rows,
        ratio: int,
        frequencies: Tensor,
        rounding: Rounding,
        other: Tensor,
        other_norm: Tensor,
    ) -> Tensor:
        self.store_rows(cache, x, norm, rows, ratio, frequencies, rounding)
        return self.rms_norm(other, other_norm)

    def pool_pairs(self, values: Tensor, gates: Tensor, rows: Rows, waiting: Tensor) -> Tensor:
        capacity = waiting.shape[1]
        own = torch.stack([values, gates], dim=1)
        partner_in_pass = pad(rows.slots[1:] == rows.slots[:-1], (1, 0))
        earlier = waiting[rows.slots, (rows.positions - 1) % capacity]
        partner = torch.where(partner_in_pass[:, None, None], own.roll(1, 0), earlier)
        share = _sigmoid(partner[:, 1] - gates)
        pooled = torch.where((rows.positions % 2 == 1)[:, None], share * partner[:, 0] + (1 - share) * values, values)

        newest = torch.ones_like(partner_in_pass)
        newest[:-capacity] = rows.slots[:-capacity] != rows.slots[capacity:]
        waiting[rows.slots[newest], rows.positions[newest] % capacity] = own[newest]
        return pooled

    def index_scores(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Tensor,
        rows: Rows,
        ratio: int,
        candidates: Tensor | None,
        out: Tensor,
    ) -> None:
        # In a round, each row is multiplied with just its own columns.
        for part in _tiles(rows, 0) if row_wise(len(rows)) else [slice(None)]:
            own_candidates = None if candidates is None else candidates[part]
            self._score_columns(queries[part], weights[part], keys, rows[part], ratio, own_candidates, out[part])

    def _score_columns(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Tensor,
        rows: Rows,
        ratio: int,
        candidates: Tensor | None,
        out: Tensor,
    ) -> None:
        _, heads, width = queries.shape
        columns, live = self._columns(rows, ratio, candidates)
        same_keys = candidates is None and bool(rows.slots[0] == rows.slots[-1])
        first, last = int(rows.slots.min()), int(rows.slots.max())
        seen = values_of(keys[first : last + 1, : (int(rows.positions.max()) + 1) // ratio], Rounding.INDEX)
        for tile in _tiles(rows, columns.shape[1] * (heads if same_keys else width)):
            tile_keys = seen[0] if same_keys else seen[rows.slots[tile, None] - first, columns[tile]]
            matches = (queries[tile].to(self.accum_dtype) @ tile_keys.to(self.accum_dtype).mT).relu()
            scores = (weights[tile, :, None] / math.sqrt(width * heads) * matches).sum(1)
            written = out[tile, : columns.shape[1]]
            written.copy_(torch.where(live[tile], scores, written))

    def pick_candidates(self, scores: Tensor, rows: Rows, ratio: int, out: Tensor) -> None:
        size = self.geometry.candidate_block_size
        _, live = self._columns(rows, ratio, None)
        padding = (0, -live.shape[1] % size)
        blocks = (len(rows), -(-live.shape[1] // size), size)
        best = pad(scores[:, : live.shape[1]].masked_fill(~live, -math.inf), padding, value=-math.inf).view(blocks)
        live_blocks = pad(live, padding).view(blocks).any(2)
        numbers = torch.arange(blocks[1], device=out.device).expand_as(live_blocks)
        newest = numbers == live_blocks.sum(1, keepdim=True) - 1
        _write_best(best.amax(2).masked_fill(newest, math.inf), numbers, live_blocks, out)

    def select_rows(self, scores: Tensor, rows: Rows, ratio: int, candidates: Tensor | None, out: Tensor) -> None:
        columns, live = self._columns(rows, ratio, candidates)
        _write_best(scores[:, : columns.shape[1]], columns, live, out)

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: Tensor,
        selection: Selection | None,
        rows: Rows,
        frequencies: Tensor,
    ) -> Tensor:
        queries = self.rotate(queries, rows, frequencies, Rounding.NONE)
        outputs = attended(queries.to(self.accum_dtype), sinks, window, selection, rows, self.geometry.window)
        return _rotated(outputs, -rows.positions[:, None], frequencies)

    def route(self, logits: Tensor, bias: Tensor, fetcher: Fetcher | None = None) -> Routing:
        affinity = _by_row(softplus, logits).sqrt()
        ranking = (affinity + bias).argsort(dim=1, descending=True, stable=True)
        chosen = ranking[:, : self.geometry.experts_per_token].sort(dim=1).values
        weights = affinity.gather(1, chosen)
        if fetcher is not None:
            fetcher.fetch(chosen.int())
        return Routing(chosen.int(), self.geometry.routed_scale * weights / (weights.sum(1, keepdim=True) + 1e-20))

    # Each expert is computed by itself, so that no bit depends on which others are resident or in its tile.

    def experts_up(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        routed, picks = experts.routed, routing.experts.flatten()
        inputs = x.repeat_interleave(routing.experts.shape[1], dim=0)
        hidden = x.new_full((len(picks), routed.layout.gate_up.rows // 2), math.nan, dtype=self.accum_dtype)
        for slot, chose in _present(picks, routed.slots):
            hidden[chose] = self._expert_up(inputs[chose], routed, slot)
        return torch.cat([hidden, self.shared_up(x, experts.shared_gate, experts.shared_up)])

    def experts_down(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        routed, picks = experts.routed, routing.experts.flatten()
        outputs = hidden.new_full((len(picks), routed.layout.down.rows), math.nan, dtype=self.accum_dtype)
        for slot, chose in _present(picks, routed.slots):
            outputs[chose] = self._expert_linear(hidden[: len(picks)][chose], routed, slot, routed.layout.down_part)
        weighted = routing.weights[..., None] * outputs.view(*routing.weights.shape, -1)
        return weighted.sum(1) + self.linear(hidden[len(picks) :], experts.shared_down)

    def sort_picks(self, routing: Routing) -> SortedPicks:
        experts, order = routing.experts.flatten().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(self.geometry.experts + 1, device=experts.device))
        return SortedPicks(order.int(), order.argsort().int().view_as(routing.experts), starts.int())

    def shared_up(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        return self._swiglu(self.linear(x, gate), self.linear(x, up))

    def tile_up(self, x: Tensor, picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts) -> Tensor:
        k = picks.rows.shape[1]
        return torch.cat([self._expert_up(x[own // k], routed, slot) for slot, own in _in_tile(picks, tile, routed)])

    def tile_down(
        self,
        hidden: Tensor,
        weights: Tensor,
        picks: SortedPicks,
        tile: ExpertTile,
        routed: RoutedExperts,
        total: Tensor,
    ) -> None:
        for slot, own in _in_tile(picks, tile, routed):
            own_hidden = hidden[picks.rows.flatten()[own] - tile.rows.start]
            outputs = self._expert_linear(own_hidden, routed, slot, routed.layout.down_part)
            total[own // weights.shape[1]] += weights.flatten()[own, None] * outputs

    def _weight(self, matrix: Matrix) -> Tensor:
        return self._dequantized.of_matrix(matrix)[:, matrix.inputs.start : matrix.inputs.stop]

    def _expert_linear(self, x: Tensor, routed: RoutedExperts, slot: int, part: ExpertPart) -> Tensor:
        weight = self._dequantized.of_slot(part.layout, routed.arena[slot + part.offset :][: part.layout.nbytes])
        return _product(x.to(self.accum_dtype), weight[:, part.inputs.start : part.inputs.stop])

    def _expert_up(self, x: Tensor, routed: RoutedExperts, slot: int) -> Tensor:
        return self._swiglu(*self._expert_linear(x, routed, slot, routed.layout.gate_up_part).chunk(2, dim=1))

    def _swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        limit = self.geometry.swiglu_limit
        return _by_row(silu, gate.clamp(max=limit)) * up.clamp(-limit, limit)

    def _rms(self, x: Tensor) -> Tensor:
        return (x.square().mean(-1, keepdim=True) + self.geometry.norm_eps).sqrt()

    def _columns(self, rows: Rows, ratio: int, candidates: Tensor | None) -> tuple[Tensor, Tensor]:
        """The global row behind each of the tokens' columns, and whether the token has that column."""
        visible = (rows.positions[:, None] + 1) // ratio
        columns = torch.arange(int(visible.max()), device=visible.device).expand(len(rows), -1)
        if candidates is not None:
            size = self.geometry.candidate_block_size
            within = torch.arange(size, device=visible.device)
            columns = (candidates[:, :, None] * size + within).flatten(1)[:, : columns.shape[1]]
        live = (columns >= 0) & (columns < visible)
        return columns.masked_fill(~live, 0), live


def _present(picks: Tensor, slots: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The slot of each picked expert that has one, and which picks chose it."""
    for expert in picks.unique().tolist():
        if (slot := int(slots[expert])) >= 0:
            yield slot, picks == expert


def _in_tile(picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts) -> Iterator[tuple[int, Tensor]]:
    """The slot and the picks of each of the tile's experts that has any."""
    starts, slots = picks.starts.tolist(), routed.slots.tolist()
    for expert in tile.experts:
        if starts[expert] < starts[expert + 1]:
            yield slots[expert], picks.sorted_ids[starts[expert] : starts[expert + 1]]


def _by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies `function`, row by row in a round: torch's results for one row can depend on the rows beside it."""
    count = x.shape[0]
    if not row_wise(count):
        return function(x)
    if count == 1:  # as below, in half the time
        return function(x.clone(memory_format=torch.contiguous_format)).contiguous()
    return torch.cat([function(row.clone(memory_format=torch.contiguous_format)) for row in x.chunk(max(1, count))])


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return _by_row(lambda rows: linear(rows, weight), x)


def _sigmoid(x: Tensor) -> Tensor:
    return _by_row(torch.sigmoid, x)


def _sinkhorn(logits: Tensor, iterations: int, eta: float) -> Tensor:
    """Normalises the rows and the columns of each token's matrix in turn."""
    guard = logits.new_tensor(eta)  # torch would convert a number anew each time, which takes longer than the sum
    matrix = logits.softmax(2) + guard
    for axis in (1, *(2, 1) * (iterations - 1)):
        matrix /= matrix.sum(axis, keepdim=True).add_(guard)
    return matrix


def _rotated(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    # The angle is an FP32 product whatever x is: its rounding error is part of the model.
    angles = (positions[..., None].float() * frequencies).to(x.dtype)
    cos, sin = angles.cos(), angles.sin()
    turned = x.clone(memory_format=torch.contiguous_format)
    first = x.shape[-1] - 2 * frequencies.shape[0]
    u, v = turned[..., first::2], turned[..., first + 1 :: 2]
    u_sin, v_sin = u * sin, v * sin
    u.mul_(cos).sub_(v_sin)
    v.mul_(cos).add_(u_sin)
    return turned


def _write_best(scores: Tensor, labels: Tensor, live: Tensor, out: Tensor) -> None:
    """The `labels` of each row's best live columns, which come first and rise. Of equal scores the lower wins."""
    ranking = scores.masked_fill(~live, -math.inf).argsort(dim=1, descending=True, stable=True)
    best = ranking[:, : out.shape[1]].sort(dim=1).values
    out.fill_(-1)
    out[:, : best.shape[1]] = labels.gather(1, best).masked_fill(~live.gather(1, best), -1)


def _tiles(rows: Rows, values_per_token: int) -> list[slice]:
    size = GATHERED_VALUES_ON_CPU if rows.positions.is_cpu else GATHERED_VALUES
    step = 1 if row_wise(len(rows)) else max(1, size // max(1, values_per_token))
    return [slice(start, start + step) for start in range(0, len(rows), step)]
