"""The drafter's forward pass, from some of a batch's tokens. No gradient reaches the model from here."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, pad

from training.batches import Batch
from training.geometry import DRAFTER
from training.layers import SINK_COLUMNS, Layer, Weights, bias_of, collapsed, start_stream, turns_at
from training.network import Pass, frequencies

PREFIX = "drafter."
"""The prefix that keeps the drafter's tensors apart from the model's, which have the same names."""


@dataclass(frozen=True)
class Drafts:
    """The drafter's outputs and their targets. Each tensor is [batch, anchors, block, ...]."""

    logits: Tensor
    confidence: Tensor
    wanted: Tensor  # the model's own logits for the same tokens
    in_reply: Tensor
    loads: dict[str, Tensor]


def draft(tensors: Mapping[str, Tensor], batch: Batch, target: Pass) -> Drafts:
    geometry, device, length = DRAFTER.stages, batch.tokens.device, batch.tokens.shape[1]
    own = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items() if name.startswith(PREFIX)}
    weights, stage = Weights(geometry, own), Layer(geometry, own, 0)
    rows = torch.arange(len(batch.tokens), device=device)[:, None, None]
    steps = torch.arange(DRAFTER.block, device=device)
    places = (batch.anchors[..., None] + 1 + steps).clamp(max=length - 1)
    tokens = batch.tokens[rows, places]

    taps = torch.cat([target.taps[layer] for layer in DRAFTER.tap_layers], dim=-1)
    context = weights.norm(linear(taps, weights["fc"]), "enc.output_norm")
    context_rows = stage.window_rows(context, turns_at(batch.positions, frequencies(False, device)))
    turns = turns_at(batch.positions[rows, places].flatten(1), frequencies(False, device))
    bias = pad(bias_of(_allowed(batch), context.dtype), (SINK_COLUMNS, 0))

    def attention(x: Tensor) -> Tensor:
        both = [context_rows, stage.window_rows(x, turns)]
        logits, values = stage.attention_logits(stage.query_latent(x), turns, both)
        return stage.attention_output(logits + bias[:, :, None], values, turns)

    block = tokens.masked_fill(steps > 0, DRAFTER.noise_token).flatten(1)
    stream = stage(start_stream(embedding(block, tensors["token_embd.weight"].detach())), attention)
    hidden, markov = collapsed(stream).unflatten(1, (-1, DRAFTER.block)), embedding(tokens, weights["markov_w1"])
    logits = linear(weights.norm(hidden, "output_norm"), tensors["output.weight"].detach())
    return Drafts(
        logits=(logits + linear(markov, weights["markov_w2"])).float(),
        confidence=linear(torch.cat([hidden, markov], dim=-1), weights["conf_proj"])[..., 0].float(),
        wanted=target.logits.detach()[rows, places],
        in_reply=batch.taught[rows, places].float().cumprod(-1),
        loads={PREFIX + name: load for name, load in stage.loads.items()},
    )


def _allowed(batch: Batch) -> Tensor:
    """The drafter's attention mask: a block's tokens see the window that ends at its anchor, and one another."""
    device, anchors = batch.tokens.device, batch.anchors.shape[1]
    distance = batch.anchors[..., None] - torch.arange(batch.tokens.shape[1], device=device)
    same = batch.conversation.gather(1, batch.anchors)[..., None] == batch.conversation[:, None]
    context = same & (distance >= 0) & (distance < DRAFTER.stages.window)
    owner = torch.arange(anchors * DRAFTER.block, device=device) // DRAFTER.block
    return torch.cat([context[:, owner], (owner[:, None] == owner).expand(len(context), -1, -1)], dim=2)
