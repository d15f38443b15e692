"""DSpark, the drafter, on one rank. The letters are those of docs/model.md, section 13.

Nothing here waits for the device or allocates, so a round's graph can hold all of it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from v41.checkpoint.drafter.geometry import DrafterGeometry
from v41.model.residual import Residual
from v41.model.step import Step, last, run_to_end, whole_pass
from v41.model.transformer import Transformer
from v41.model.weights import DrafterWeights
from v41.ops.interface import Ops
from v41.ops.operands import Draws, Rounding, Rows
from v41.ops.sampling import Anchors


@dataclass(frozen=True)
class Drafts:
    """A block of drafts for each of S sequences, in the workspace. All but `logits` are the same on every rank."""

    tokens: Tensor  # int32 [S·B], y_1 … y_B; NO_DRAFT from the first whose logits have a NaN
    confidence: Tensor  # [S·B], before the sigmoid; never NaN
    hidden: Tensor  # [S·B, D]
    logits: Tensor  # [S·B, this rank's share of V], with the Markov term


class Taps:
    """Collects the target model's hidden states that the drafter reads. It is called with every layer's input."""

    def __init__(self, ops: Ops, layers: tuple[int, ...], count: int) -> None:
        self._ops = ops
        self._layers = layers
        self._missing = set(layers)
        self._values = ops.workspace.take((count, len(layers), ops.geometry.hidden_size), ops.accum_dtype)

    def __len__(self) -> int:
        return len(self._values)

    def __call__(self, layer: int, residual: Residual) -> None:
        if layer in self._layers and len(residual) >= len(self) > 0:
            with self._ops.workspace.scope():
                self._ops.tap_stream(residual.last(len(self)), self._values[:, self._layers.index(layer)])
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
        self._tokens = torch.full((self.kv.slots, self.block), geometry.noise_token, dtype=torch.int32, device=device)
        # Offsets from the anchor to each token of the block, to the end of its window, and to the token it drafts.
        offsets = [list(places), [places[-1]] * self.block, [place + 1 for place in places]]
        self._offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
        self._ones = torch.ones(len(weights.main_proj.inputs), device=device)

    def taps(self, count: int) -> Taps:
        """A collector for the next pass's last `count` tokens. It lasts as long as the workspace's open scope."""
        if not 0 <= count <= (window := self._geometry.stages.window) * self.kv.slots:
            raise ValueError(f"the drafter's context is a sequence's last {window} tokens, not {count}")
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

    def draft(self, anchors: Anchors, draws: Draws) -> Drafts:
        """The B tokens after each anchor.

        A block's window rows stay in the rings from its anchor's position on, until `write_kv` writes over them.
        """
        ops, w, sequences = self._stages.ops, self.weights, len(anchors.tokens)
        take, count = ops.workspace.take, sequences * self.block
        shifted = take((len(self._offsets), sequences, self.block), torch.int32)
        positions, window_ends, _ = torch.add(anchors.positions[:, None], self._offsets[:, None], out=shifted)
        slots = take((sequences, self.block), torch.int32).copy_(anchors.slots[:, None])
        rows = Rows(
            positions.flatten(), slots.flatten(), ops.geometry.context_length + self.block, window_ends.flatten()
        )
        self._tokens[:sequences, 0].copy_(anchors.tokens)

        step = Step(self._tokens.flatten()[:count], rows, None, {}, whole_pass(ops.geometry, count), outputs=count)
        stream = run_to_end(self._stages.run_layers(step)).stream
        logits = ops.linear(ops.collapse_stream(stream, w.stages.norm), w.stages.head)
        tokens, embeddings = self._chain(anchors, logits.unflatten(0, (sequences, -1)), shifted[-1], draws)
        hidden, confidence = ops.judge_drafts(stream, embeddings, tokens, w.confidence_proj)
        return Drafts(tokens, confidence, hidden, logits)

    def _chain(self, anchors: Anchors, logits: Tensor, positions: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """y_1 … y_B, and e_0 … e_{B-1}. A rank proposes a token with its embedding, so a draft costs one gather."""
        ops, group, markov = self._stages.ops, self._stages.group, self.weights.markov
        take, sequences, rank = ops.workspace.take, len(logits), self._geometry.markov_rank
        tokens = take((sequences, self.block), torch.int32)
        e = take((sequences, self.block, rank), ops.accum_dtype)
        with ops.workspace.scope():
            following = [*e.unbind(1)[1:], take((sequences, rank), ops.accum_dtype)]  # nothing reads e_B
            e[:, 0].copy_(group.all_reduce(ops.embed(markov.embed, anchors.tokens, markov.first_token)))
            for i in range(self.block):
                own = ops.propose_draft(logits[:, i], e[:, i], markov, positions[:, i], anchors.slots, draws)
                proposals = group.gather_columns(own, ops.workspace).view(sequences, group.world_size, -1)
                ops.choose_draft(proposals, tokens[:, i], following[i])
        return tokens.flatten(), e.flatten(0, 1)
