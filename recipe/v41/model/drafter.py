"""DSpark, the drafter, on one rank. The letters are those of docs/model.md, section 13.

Nothing here waits for the device or allocates, so a round's graph can hold all of it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from v41.checkpoint.drafter.geometry import DrafterGeometry
from v41.model.step import Step, last, whole_pass
from v41.model.transformer import Transformer
from v41.model.weights import DrafterWeights
from v41.ops.interface import Ops
from v41.ops.operands import Draws, ResidualStream, Rounding, Rows


@dataclass(frozen=True)
class Drafts:
    """One block of drafts, in the workspace. All but `logits` are the same on every rank."""

    tokens: Tensor  # int32 [B], y_1 … y_B; NO_DRAFT from the first whose logits have a NaN
    confidence: Tensor  # [B], before the sigmoid; never NaN
    hidden: Tensor  # [B, D]
    logits: Tensor  # [B, this rank's share of V], with the Markov term


class Taps:
    """Collects the target model's hidden states that the drafter reads. It is called with every layer's input."""

    def __init__(self, ops: Ops, layers: tuple[int, ...], count: int) -> None:
        self._ops = ops
        self._layers = layers
        self._missing = set(layers)
        self._values = ops.workspace.take((count, len(layers), ops.geometry.hidden_size), ops.accum_dtype)

    def __len__(self) -> int:
        return len(self._values)

    def __call__(self, layer: int, stream: ResidualStream) -> None:
        if layer in self._layers and len(stream) >= len(self) > 0:
            self._ops.tap_stream(stream[last(len(self), len(stream))], self._values[:, self._layers.index(layer)])
            self._missing.discard(layer)

    def joined(self) -> Tensor:
        if self._missing:
            raise ValueError(f"the pass did not bring {len(self)} tokens to layers {sorted(self._missing)}")
        return self._values.flatten(1)


class Drafter:
    """Drafts a block of tokens in one pass through `stages`.

    `stages` has a window of W + B, so that a window which ends with the block also holds the W context rows.
    """

    def __init__(
        self, geometry: DrafterGeometry, weights: DrafterWeights, stages: Transformer, weight_bytes: int
    ) -> None:
        self.block = geometry.block
        self.tap_layers = geometry.tap_layers
        self.weights = weights
        self.kv = stages.kv
        self.nbytes = weight_bytes + self.kv.nbytes
        self._geometry = geometry
        self._stages = stages

        device, places = weights.main_norm.device, range(self.block)
        self._tokens = torch.full((self.block,), geometry.noise_token, dtype=torch.int32, device=device)
        # Offsets from the anchor to each token of the block, to the end of its window, and to the token it drafts.
        offsets = [list(places), [places[-1]] * self.block, [place + 1 for place in places]]
        self._offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
        self._ones = torch.ones(len(weights.main_proj.inputs), device=device)

    def taps(self, count: int) -> Taps:
        """A collector for the next pass's last `count` tokens. It lasts as long as the workspace's open scope."""
        if not 0 <= count <= (window := self._geometry.stages.window):
            raise ValueError(f"the drafter's context is the last {window} tokens, not {count}")
        return Taps(self._stages.ops, self.tap_layers, count)

    def write_kv(self, taps: Taps, rows: Rows) -> None:
        """Stores the context rows of the tapped tokens, which are the last of `rows`."""
        if len(taps) == 0:
            return
        ops, w, rows = self._stages.ops, self.weights, rows[last(len(taps), len(rows))]
        with ops.workspace.scope():
            # Taps can pass FP16's range. Dividing them by their size changes nothing, as a norm follows.
            own = ops.linear(ops.rms_norm(taps.joined(), self._ones), w.main_proj)
            c = ops.rms_norm(self._stages.group.gather_columns(own, ops.workspace), w.main_norm)
            for stage, ring in zip(w.stages.layers, self.kv.windows.rings, strict=True):
                a = stage.attention
                ops.store_rows(ring, ops.linear(c, a.wkv), a.kv_norm, rows, 1, a.frequencies, Rounding.WINDOW)

    def draft(self, anchor: Tensor, position: Tensor, slots: Tensor, draws: Draws) -> Drafts:
        """The B tokens after `anchor`, which stands at `position` of the sequence in `slots`; each is int32 [1].

        The block's window rows stay in the rings from `position` on, until `write_kv` writes over them.
        """
        ops, w = self._stages.ops, self.weights
        take = ops.workspace.take
        positions, window_ends, drafted = torch.add(position, self._offsets, out=take(self._offsets.shape, torch.int32))
        block_slots = take((self.block,), torch.int32).copy_(slots)
        rows = Rows(positions, block_slots, ops.geometry.context_length + self.block, window_ends)
        self._tokens[:1].copy_(anchor)

        step = Step(self._tokens, rows, None, {}, whole_pass(ops.geometry, self.block), outputs=self.block)
        stream = self._stages.run_layers(step)
        logits = ops.linear(ops.collapse_stream(stream, w.stages.norm), w.stages.head)
        tokens, embeddings = self._chain(anchor, logits, drafted, draws)
        hidden, confidence = ops.judge_drafts(stream, embeddings, tokens, w.confidence_proj)
        return Drafts(tokens, confidence, hidden, logits)

    def _chain(self, anchor: Tensor, logits: Tensor, positions: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """y_1 … y_B, and e_0 … e_{B-1}. A rank proposes a token with its embedding, so a draft costs one gather."""
        ops, group, markov = self._stages.ops, self._stages.group, self.weights.markov
        tokens = ops.workspace.take((self.block,), torch.int32)
        e = ops.workspace.take((self.block + 1, self._geometry.markov_rank), ops.accum_dtype)
        with ops.workspace.scope():
            e[:1].copy_(group.all_reduce(ops.embed(markov.embed, anchor, markov.first_token)))
            for i in range(self.block):
                own = ops.propose_draft(logits[i], e[i], markov, positions[i : i + 1], draws)
                proposals = group.gather_columns(own[None], ops.workspace).view(group.world_size, -1)
                ops.choose_draft(proposals, tokens[i : i + 1], e[i + 1])
        return tokens, e[:-1]
