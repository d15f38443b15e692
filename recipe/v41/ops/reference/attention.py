"""Attention over the window and the selected global rows, for a run of neighbouring tokens at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from v41.ops.operands import Rounding, Rows, Selection
from v41.ops.reference.packing import values_of
from v41.ops.rounds import row_wise

RUN_TOKENS = 32
"""How many tokens share one matrix of window rows. A longer run wastes more products on masked rows."""


def attended(
    queries: Tensor, sinks: Tensor, window: Tensor, selection: Selection | None, rows: Rows, reach: int
) -> Tensor:
    """Attention's output o [T, heads, d], from rotated `queries`. A token sees `reach` rows of the window."""
    ends = rows.positions if rows.window_ends is None else rows.window_ends
    slots, last_seen = rows.slots.tolist(), ends.tolist()
    outputs = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for run in _runs(slots):
        slot, own = slots[run.start], queries[run] / math.sqrt(queries.shape[2])
        start, stop = max(0, last_seen[run.start] + 1 - reach), last_seen[run.stop - 1] + 1
        positions = torch.arange(start, stop, device=window.device)
        near = window[slot].index_select(0, positions % window.shape[1]).to(own.dtype)
        ages = ends[run, None, None] - positions
        near_logits = (own @ near.T).masked_fill_((ages < 0) | (ages >= reach), -math.inf)
        sink = sinks[:, None].expand(own.shape[0], -1, 1)
        if selection is None:
            outputs[run] = torch.cat([near_logits, sink], dim=2).softmax(2)[..., :-1].contiguous() @ near
            continue
        absent = selection.indices[run] < 0
        far = _selected(selection, run, slot).to(own.dtype, copy=True)
        far[absent.nonzero(as_tuple=True)] = 0  # a row that was never written may hold anything
        far_logits = (own @ far.mT).masked_fill_(absent[:, None], -math.inf)
        shares = torch.cat([near_logits, far_logits, sink], dim=2).softmax(2)
        outputs[run] = shares[..., : stop - start].contiguous() @ near + shares[..., stop - start : -1] @ far
    return outputs


def _runs(slots: list[int]) -> Iterator[slice]:
    """Cuts the rows into runs of one sequence. In a round each row is alone, so its bits depend on no other."""
    longest, start = 1 if row_wise(len(slots)) else RUN_TOKENS, 0
    for stop in range(1, len(slots) + 1):
        if stop == len(slots) or stop - start == longest or slots[stop] != slots[start]:
            yield slice(start, stop)
            start = stop


def _selected(selection: Selection, run: slice, slot: int) -> Tensor:
    if selection.gathered:
        return values_of(selection.latents[run], Rounding.LATENT)
    indices = selection.indices[run]
    stored = selection.latents[slot].index_select(0, indices.clamp(min=0).flatten())
    return values_of(stored, Rounding.LATENT).view(*indices.shape, -1)
