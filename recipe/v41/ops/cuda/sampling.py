"""The ops that turn logits into tokens: sample.cu."""

import torch
from torch import Tensor

from v41.ops.cuda.base import KernelOps, contiguous
from v41.ops.operands import Rows
from v41.ops.sampling import MOST_DRAFTS, Acceptance, Anchors, Constraints, SamplingParameters, mask_words


class CudaSamplingOps(KernelOps):
    def sample(self, logits: Tensor, rows: Rows, parameters: SamplingParameters, constraints: Constraints) -> Tensor:
        launch, constants = self.launcher.launch, self.launcher.kernels["score_tokens"].constants
        (count, vocab_size), slots = logits.shape, len(parameters.bias)
        if vocab_size > (most := 1 << constants["TOKEN_BITS"]):
            raise ValueError(f"the sampling kernels take up to {most} tokens, not {vocab_size}")
        chunks = self._blocks(vocab_size, "score_tokens", "CHUNK")
        out = self._integers(count)
        with self.workspace.scope():
            scores, peaks = self._floats(count, chunks * constants["CHUNK"]), self._floats(count, chunks)
            tallies = self.workspace.take((count, constants["TALLY_WORDS"]), torch.int64)
            shared = {
                "scores": scores,
                "peaks": peaks,
                "tallies": tallies,
                "slots": contiguous(rows.slots, count),
                "temperature": contiguous(parameters.draws.temperature, slots),
            }
            launch(
                "score_tokens",
                (chunks, count),
                logits=logits,
                logits_stride=logits.stride(0),
                vocab_size=vocab_size,
                masks=contiguous(constraints.masks, count, mask_words(vocab_size)),
                drafts=contiguous(constraints.drafts, count, MOST_DRAFTS),
                bias=contiguous(parameters.bias, slots, vocab_size),
                uses=contiguous(parameters.uses, slots, vocab_size),
                penalties=contiguous(parameters.penalties, slots, 3),
                **shared,
            )
            shared["log_min_p"] = contiguous(parameters.log_min_p, slots)
            truncation = {"top_k": contiguous(parameters.top_k, slots), "top_p": contiguous(parameters.top_p, slots)}
            launch("weigh_tokens", (chunks, count), **shared, **truncation)
            launch("cut_tokens", (count,), chunks=chunks, members=self._integers(*scores.shape), **shared, **truncation)
            launch(
                "race_tokens",
                (chunks, count),
                seed=contiguous(parameters.draws.seed, slots),
                positions=contiguous(rows.positions, count),
                **shared,
            )
            launch("name_winners", (count,), peaks=peaks, chunks=chunks, tallies=tallies, out=out)
        return out

    def accept_drafts(self, choices: Tensor, tokens: Tensor, rows: Rows, sequences: int) -> Acceptance:
        count, accepted = len(rows), self._integers(sequences)
        anchors = Anchors(self._integers(sequences), self._integers(sequences), self._integers(sequences))
        self.launcher.launch(
            "accept_drafts",
            (sequences,),
            choices=contiguous(choices, count),
            tokens=contiguous(tokens, count),
            positions=contiguous(rows.positions, count),
            slots=contiguous(rows.slots, count),
            rows=count,
            accepted=accepted,
            anchors=anchors.tokens,
            anchor_positions=anchors.positions,
            anchor_slots=anchors.slots,
        )
        return Acceptance(accepted, anchors)
