"""The tensors that are trained, under their GGUF names: their first values, and the optimisers that move them."""

import math

import torch
from torch import Tensor
from torch.optim import AdamW, Muon, Optimizer

from training.drafter import PREFIX
from training.geometry import DRAFTER, POCKET
from training.network import UNROTATED_NORMS
from v41.checkpoint.catalog import Shape, kind_of, tensor_shapes
from v41.checkpoint.engram_headers import JOINED_TABLE
from v41.checkpoint.geometry import STREAMS

TABLE = kind_of(JOINED_TABLE)

_LOOKED_UP = ("token_embd", "markov_w1", TABLE)
_THIN = ("output", "markov_w2", "conf_proj", "ffn_gate_inp", "indexer.proj", "engram_gate", "hc_attn_fn", "hc_ffn_fn")
_QUIET = ("attn_output_b", "ffn_down_exps", "ffn_down_shexp", "engram_kv", "output", "markov_w2", "conf_proj")
_QUIET_GAIN = 0.2
_MATRIX_RATE, _LOOKED_UP_RATE, _OTHER_RATE = 4e-3, 3e-2, 3e-3
_MATRIX_DECAY = 0.1


def kind(name: str) -> str:
    return kind_of(name.removeprefix(PREFIX))


def is_coarse(name: str) -> bool:
    """Whether a tensor is stored in so few bits that the rest of the model has to be trained round its error."""
    return kind(name).endswith("_exps") or kind(name) == TABLE


class Parameters:
    def __init__(self, table_rows: int, seed: int, device: torch.device) -> None:
        self.shapes = tensor_shapes(POCKET) | {JOINED_TABLE: (table_rows, POCKET.engram_head_dim)}
        self.shapes |= {PREFIX + name: shape for name, shape in DRAFTER.tensor_shapes().items()}
        generator = torch.Generator().manual_seed(seed)
        # Muon takes matrices, so a layer's experts are held as one.
        self.values = {
            name: _first_values(kind(name), shape, generator).flatten(0, max(len(shape) - 2, 0)).to(device)
            for name, shape in self.shapes.items()
        }
        for name, value in self.values.items():
            value.requires_grad_(kind(name) != "exp_probs_b")
        self._optimizers = self._make_optimizers(device)

    def tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        return {
            name: value.view(self.shapes[name]).to(dtype if value.requires_grad else value.dtype)
            for name, value in self.values.items()
        }

    def step(self, rate: Tensor, coarse_rate: Tensor) -> None:
        """One optimiser step. The rates, as shares of the highest, scale its result, as a CUDA graph would fix `lr`."""
        with torch.no_grad():
            before = {name: value.clone() for name, value in self.values.items() if value.requires_grad}
            for optimizer in self._optimizers:
                optimizer.step()
            undone, coarse_undone = 1 - rate, 1 - coarse_rate
            for name, value in before.items():
                self.values[name].lerp_(value, coarse_undone if is_coarse(name) else undone)

    def _make_optimizers(self, device: torch.device) -> list[Optimizer]:
        matrices, looked_up, others = [], [], []
        for name, value in self.values.items():
            if value.requires_grad:
                is_matrix = value.ndim > 1 and kind(name) not in _THIN
                (looked_up if kind(name) in _LOOKED_UP else matrices if is_matrix else others).append(value)
        groups = [{"params": looked_up, "lr": _LOOKED_UP_RATE}, {"params": others, "lr": _OTHER_RATE}]
        return [
            Muon(matrices, lr=_MATRIX_RATE, weight_decay=_MATRIX_DECAY, adjust_lr_fn="match_rms_adamw"),
            AdamW(groups, betas=(0.9, 0.98), eps=1e-10, weight_decay=0, fused=True, capturable=device.type == "cuda"),
        ]


def _first_values(kind: str, shape: Shape, generator: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=generator)
    if kind == "token_embd":
        return noise + 0.5  # a part that all tokens share, from which a head can attend by distance alone
    if kind in _LOOKED_UP:
        return noise
    if kind in ("attn_sinks", "exp_probs_b"):
        return torch.zeros(shape)
    if kind.endswith("_scale"):
        return torch.full(shape, 0.1)
    if kind.endswith("_base"):
        return 0.3 * noise + torch.cat([torch.zeros(2 * STREAMS), 3 * torch.eye(STREAMS).flatten()])
    if kind in UNROTATED_NORMS:
        return (torch.arange(shape[0]) < shape[0] - POCKET.rope_dim).float()
    if kind.endswith("norm") or kind == "engram_gate":
        return torch.ones(shape)
    return noise * (_QUIET_GAIN if kind in _QUIET else 1) / math.sqrt(shape[-1])
