"""The model's forward pass over a batch. It selects rows as the server does, and keeps what the losses need."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, pad

from training.batches import Batch
from training.geometry import POCKET
from training.layers import (
    MASKED,
    SINK_COLUMNS,
    Layer,
    Weights,
    bias_of,
    collapsed,
    rounded,
    start_stream,
    turns_at,
)
from v41.checkpoint.engram_headers import JOINED_TABLE
from v41.model.rope import compressed_frequencies, window_frequencies
from v41.ops.operands import Rounding

UNROTATED_NORMS = ("attn_compressor_norm", "indexer.k_norm")
"""Norms that are zero in the entries that RoPE turns, so a global row looks the same from any distance."""

_TIE_BREAK = 1e-6  # for each column, so that of equal scores the lower wins


@dataclass(frozen=True)
class GlobalRows:
    latents: Tensor
    keys: Tensor
    visible: Tensor  # [batch, tokens, rows]
    crowding: Tensor  # [batch, 1, rows]


@dataclass
class Pass:
    logits: Tensor = field(init=False)
    taps: list[Tensor] = field(default_factory=list)
    loads: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[int, GlobalRows] = field(default_factory=dict)  # by KV source
    scores: dict[int, Tensor] = field(default_factory=dict)  # by index source
    attention: dict[int, Tensor] = field(default_factory=dict)
    """Each layer's logits before selection. The columns are the sink's, the window rows and the global rows."""


@cache
def frequencies(compressed: bool, device: torch.device) -> Tensor:
    return (compressed_frequencies if compressed else window_frequencies)(POCKET).to(device)


def forward(tensors: Mapping[str, Tensor], batch: Batch) -> Pass:
    return _Forward(tensors, batch).run()


class _Forward:
    def __init__(self, tensors: Mapping[str, Tensor], batch: Batch) -> None:
        self._weights = Weights(POCKET, tensors)
        self._batch = batch
        self._pass = Pass()
        self._places = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
        self._same = batch.conversation[:, :, None] == batch.conversation[:, None]
        self._distance = self._places[:, None] - self._places
        self._window = self._same & (self._distance >= 0) & (self._distance < POCKET.window)
        self._selected = self._candidates = self._window  # until an index source sets them

    def run(self) -> Pass:
        weights, result = self._weights, self._pass
        stream = start_stream(embedding(self._batch.tokens, weights["token_embd"]))
        for number in range(POCKET.layers):
            layer = Layer(POCKET, weights.tensors, number)
            if number in POCKET.engram_layers:
                stream = layer.engram(stream, embedding(self._batch.engram_rows, weights.tensors[JOINED_TABLE]))
            result.taps.append(stream[0].detach().mean(-2))
            stream = layer(stream, partial(self._attention, layer, number))
            result.loads |= layer.loads
        result.logits = linear(weights.norm(collapsed(stream), "output_norm"), weights["output"]).float()
        return result

    def _attention(self, layer: Layer, number: int, x: Tensor) -> Tensor:
        source, result = POCKET.kv_source(number), self._pass
        turns = turns_at(self._batch.positions, frequencies(source is not None, x.device))
        u, rows = layer.query_latent(x), [layer.window_rows(x, turns)]
        bias = pad(bias_of(self._window, x.dtype), (SINK_COLUMNS, 0))
        if number == source:
            result.rows[number] = self._compress(layer, x, POCKET.compress_ratios[number])
        if number in POCKET.index_source_layers:
            self._select(layer, number, x.detach(), u.detach(), result.rows[source])
        if source is not None:
            held = result.rows[source]
            rows.append(held.latents)
            bias = torch.cat([bias, bias_of(held.visible, x.dtype) + held.crowding.to(x.dtype)], dim=2)
        logits, values = layer.attention_logits(u, turns, rows)
        result.attention[number] = logits = logits + bias[:, :, None]
        if source is not None:
            unselected = pad(bias_of(self._selected, x.dtype), (SINK_COLUMNS + x.shape[1], 0))
            logits = logits + unselected[:, :, None]
        return layer.attention_output(logits, values, turns)

    def _compress(self, layer: Layer, x: Tensor, ratio: int) -> GlobalRows:
        pooled = linear(x, layer["attn_compressor_kv"])
        if ratio > 1:
            shares = linear(x, layer["attn_compressor_gate"]).unflatten(1, (-1, ratio)).softmax(2)
            pooled = (shares * pooled.unflatten(1, (-1, ratio))).sum(2)
        latents = _unrotated(layer.norm(pooled, "attn_compressor_norm"))
        keys = _unrotated(layer.norm(linear(latents.detach(), layer["indexer.attn_k"]), "indexer.k_norm"))
        return GlobalRows(
            rounded(latents, Rounding.LATENT),
            rounded(keys, Rounding.INDEX),
            (self._same & (self._distance >= 0))[:, :, ratio - 1 :: ratio],
            self._batch.crowding.unflatten(1, (-1, ratio)).amin(2)[:, None],
        )

    def _select(self, layer: Layer, number: int, x: Tensor, u: Tensor, rows: GlobalRows) -> None:
        """Runs an indexer. Its queries skip RoPE: the turned entries meet only zeros, and have scales of their own."""
        heads, width = POCKET.index_heads, POCKET.index_head_dim
        queries = rounded(linear(u, layer["indexer.attn_q_b"]).unflatten(-1, (heads, width)), Rounding.INDEX)
        matches = (queries.flatten(1, 2) @ rows.keys.mT).relu().unflatten(1, (-1, heads))
        shares = linear(x, layer["indexer.proj"]) / math.sqrt(width * heads)
        self._pass.scores[number] = scores = (shares[..., None] * matches).sum(2).float()

        eligible = rows.visible & self._candidates if POCKET.reindexes(number) else rows.visible
        ranked = (scores.detach() - _TIE_BREAK * self._places[: scores.shape[2]]).masked_fill(~eligible, MASKED)
        self._selected = _best(ranked, POCKET.index_top_k) & eligible
        if number == POCKET.candidate_source_layer:
            size = POCKET.candidate_block_size
            blocks = ranked.unflatten(2, (-1, size)).amax(3)
            newest = self._places[:, None] // size == self._places[: blocks.shape[2]]
            chosen = _best(blocks.masked_fill(newest, math.inf), POCKET.candidate_blocks)
            self._candidates = chosen[..., None].expand(-1, -1, -1, size).flatten(2)


def _unrotated(x: Tensor) -> Tensor:
    return pad(x[..., : -POCKET.rope_dim], (0, POCKET.rope_dim))


def _best(scores: Tensor, count: int) -> Tensor:
    places = scores.topk(min(count, scores.shape[-1]), sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, places, True)
