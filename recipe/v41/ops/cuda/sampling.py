"""The ops that turn logits into tokens: sample.cu."""

import torch
from torch import Tensor

from v41.ops.cuda.base import KernelOps, contiguous
from v41.ops.sampling import MOST_DRAFTS, Acceptance, Constraints, SamplingParameters, mask_words


class CudaSamplingOps(KernelOps):
    def sample(
        self, logits: Tensor, positions: Tensor, parameters: SamplingParameters, constraints: Constraints
    ) -> Tensor:
        launch, constants = self.launcher.launch, self.launcher.kernels["score_tokens"].constants
        rows, vocab_size = logits.shape
        if vocab_size > (most := 1 << constants["TOKEN_BITS"]):
            raise ValueError(f"the sampling kernels take up to {most} tokens, not {vocab_size}")
        chunks = self._blocks(vocab_size, "score_tokens", "CHUNK")
        out = self._integers(rows)
        with self.workspace.scope():
            scores, peaks = self._floats(rows, chunks * constants["CHUNK"]), self._floats(rows, chunks)
            tallies = self.workspace.take((rows, constants["TALLY_WORDS"]), torch.int64)
            shared = {
                "scores": scores,
                "peaks": peaks,
                "tallies": tallies,
                "temperature": parameters.draws.temperature,
            }
            launch(
                "score_tokens",
                (chunks, rows),
                logits=logits,
                logits_stride=logits.stride(0),
                vocab_size=vocab_size,
                masks=contiguous(constraints.masks, rows, mask_words(vocab_size)),
                drafts=contiguous(constraints.drafts, rows, MOST_DRAFTS),
                bias=contiguous(parameters.bias, vocab_size),
                uses=contiguous(parameters.uses, vocab_size),
                penalties=contiguous(parameters.penalties, 3),
                **shared,
            )
            shared["log_min_p"] = parameters.log_min_p
            truncation = {"top_k": parameters.top_k, "top_p": parameters.top_p}
            launch("weigh_tokens", (chunks, rows), **shared, **truncation)
            launch("cut_tokens", (rows,), chunks=chunks, members=self._integers(*scores.shape), **shared, **truncation)
            launch(
                "race_tokens",
                (chunks, rows),
                seed=parameters.draws.seed,
                positions=contiguous(positions, rows),
                **shared,
            )
            launch("name_winners", (rows,), peaks=peaks, chunks=chunks, tallies=tallies, out=out)
        return out

    def accept_drafts(self, choices: Tensor, tokens: Tensor, positions: Tensor) -> Acceptance:
        rows = len(choices)
        acceptance = Acceptance(self._integers(1), self._integers(1), self._integers(1))
        self.launcher.launch(
            "accept_drafts",
            (1,),
            choices=contiguous(choices, rows),
            tokens=contiguous(tokens, rows),
            positions=contiguous(positions, rows),
            rows=rows,
            **vars(acceptance),
        )
        return acceptance
