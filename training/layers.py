"""The parts of a layer, as in docs/model.md, for whole batches and with gradients."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm, silu

from v41.checkpoint.geometry import STREAMS, Geometry
from v41.ops.operands import Rounding
from v41.ops.reference.backend import ReferenceOps
from v41.ops.reference.rounding import apply_rounding

MASKED = -30_000.0
SINK_COLUMNS = 8
"""Extra columns of the attention logits. The first is the sink, with a zero row; the rest keep matrices aligned."""

Stream = tuple[Tensor, Tensor]  # the copies [..., 4, D] and the pending mix [..., 4]


def rounded(x: Tensor, rounding: Rounding) -> Tensor:
    """Applies `rounding`, with a straight-through gradient."""
    return apply_rounding(x.detach(), rounding) + (x - x.detach())


def turns_at(positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions[..., None].float() * frequencies
    return torch.complex(angles.cos(), angles.sin())


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    plain, tail = x.split([x.shape[-1] - 2 * turns.shape[-1], 2 * turns.shape[-1]], dim=-1)
    pairs = torch.view_as_complex(tail.float().contiguous().unflatten(-1, (-1, 2))) * turns
    return torch.cat([plain, torch.view_as_real(pairs).flatten(-2).to(x.dtype)], dim=-1)


def bias_of(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return (~allowed).to(dtype) * MASKED


def start_stream(embedding: Tensor) -> Stream:
    copies = embedding[..., None, :].expand(*embedding.shape[:-1], STREAMS, -1).contiguous()
    return copies, pad(torch.ones_like(embedding[..., :1]), (0, STREAMS - 1))


def collapsed(stream: Stream) -> Tensor:
    copies, pending = stream
    return (pending[..., None] * copies).sum(-2)


class Weights:
    """The tensors whose GGUF names start with `prefix`."""

    def __init__(self, geometry: Geometry, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        self.geometry = geometry
        self.tensors = tensors
        self.prefix = prefix

    def __getitem__(self, kind: str) -> Tensor:
        return self.tensors[f"{self.prefix}{kind}.weight"]

    def norm(self, x: Tensor, kind: str | None = None) -> Tensor:
        return rms_norm(x, x.shape[-1:], self[kind] if kind else None, self.geometry.norm_eps)


class Layer(Weights):
    def __init__(self, geometry: Geometry, tensors: Mapping[str, Tensor], number: int) -> None:
        super().__init__(geometry, tensors, f"blk.{number}.")
        self.loads: dict[str, Tensor] = {}  # each expert's picks, under the name of the bias that evens them out

    def __call__(self, stream: Stream, attention: Callable[[Tensor], Tensor]) -> Stream:
        return self._sublayer(self._sublayer(stream, "attn", attention), "ffn", self._experts)

    def engram(self, stream: Stream, table_rows: Tensor) -> Stream:
        copies, pending = stream
        projected = linear(table_rows.flatten(-2), self["engram_kv"]).unflatten(-1, (STREAMS + 1, -1))
        keys, value = projected.split([STREAMS, 1], dim=-2)
        match = (self.norm(copies) * self["engram_gate"] * self.norm(keys)).sum(-1, keepdim=True).float()
        match = match / math.sqrt(self.geometry.hidden_size)
        root = match.abs().clamp(min=1e-6).sqrt()
        return copies + torch.where(match < 0, -root, root).sigmoid().to(value.dtype) * value, pending

    def query_latent(self, x: Tensor) -> Tensor:
        return self.norm(linear(x, self["attn_q_a"]), "attn_q_a_norm")

    def window_rows(self, x: Tensor, turns: Tensor) -> Tensor:
        return rounded(rotated(self.norm(linear(x, self["attn_kv"]), "attn_kv_a_norm"), turns), Rounding.WINDOW)

    def attention_logits(self, u: Tensor, turns: Tensor, rows: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The logits [batch, tokens, heads, columns], and the KV row of each column."""
        heads, width = self.geometry.heads, self.geometry.head_dim
        queries = linear(u / math.sqrt(width), self["attn_q_b"]).unflatten(-1, (heads, width))
        values = torch.cat([u.new_zeros(len(u), SINK_COLUMNS, width), *rows], dim=1)
        logits = (rotated(queries, turns[:, :, None]).flatten(1, 2) @ values.mT).unflatten(1, (-1, heads))
        sinks = pad(self["attn_sinks"][:, None], (0, SINK_COLUMNS - 1), value=MASKED)
        return logits + pad(sinks, (0, values.shape[1] - SINK_COLUMNS)), values

    def attention_output(self, logits: Tensor, values: Tensor, turns: Tensor) -> Tensor:
        groups = self.geometry.output_groups
        mixed = (logits.softmax(-1).flatten(1, 2) @ values).unflatten(1, (-1, self.geometry.heads))
        grouped = rotated(mixed, turns.conj()[:, :, None]).flatten(2).unflatten(2, (groups, -1))
        reduced = torch.einsum("btgi,goi->btgo", grouped, self["attn_output_a"].unflatten(0, (groups, -1)))
        return linear(reduced.flatten(2), self["attn_output_b"])

    def _sublayer(self, stream: Stream, name: str, function: Callable[[Tensor], Tensor]) -> Stream:
        copies, _ = stream
        eta, parts = self.geometry.mixing_eps, [STREAMS, STREAMS, STREAMS * STREAMS]
        z = linear(self.norm(copies.flatten(-2)), self[f"hc_{name}_fn"]).float().split(parts, dim=-1)
        pre, post, matrix = map(torch.addcmul, self[f"hc_{name}_base"].split(parts), z, self[f"hc_{name}_scale"])
        matrix = matrix.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + eta
        for axis in (-2, *(-1, -2) * (self.geometry.sinkhorn_iterations - 1)):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + eta)
        y = function(self.norm(collapsed(stream), f"{name}_norm"))
        shares = torch.cat([matrix, 2 * post.sigmoid()[..., None, :]], dim=-2).to(y.dtype)
        return shares.mT @ torch.cat([copies, y[..., None, :]], dim=-2), (pre.sigmoid() + eta).to(y.dtype)

    def _experts(self, x: Tensor) -> Tensor:
        """The mixture of experts. Every expert runs on every token, mostly with no weight: here that is fastest."""
        flat, limit, bias = x.flatten(0, -2), self.geometry.swiglu_limit, f"{self.prefix}exp_probs_b.bias"
        logits = linear(flat, self["ffn_gate_inp"]).float()
        routing = ReferenceOps(self.geometry, x.device).route(logits, self.tensors[bias])
        shares = torch.zeros_like(logits).scatter(1, routing.experts.long(), routing.weights)
        self.loads[bias] = (shares > 0).sum(0).float()
        gate, up, down = (
            torch.cat([self[f"ffn_{part}_exps"], self[f"ffn_{part}_shexp"][None]]) for part in ("gate", "up", "down")
        )
        hidden = silu(linear(flat, gate.flatten(0, 1)).clamp(max=limit))
        hidden = hidden * linear(flat, up.flatten(0, 1)).clamp(-limit, limit)
        weighted = hidden.unflatten(1, (len(gate), -1)) * pad(shares, (0, 1), value=1).to(x.dtype)[..., None]
        return (weighted.flatten(1) @ down.mT.flatten(0, 1)).view_as(x)
