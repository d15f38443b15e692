"""The drafter's own ops, in plain torch."""

import math

import torch
from torch import Tensor

from v41.ops.drafting import NO_CONFIDENCE, NO_DRAFT, PROPOSAL_HEADER, Markov
from v41.ops.interface import Ops
from v41.ops.operands import Draws, ResidualStream
from v41.ops.reference.noise import gumbel_noise


class ReferenceDraftingOps(Ops):
    def tap_stream(self, stream: ResidualStream, out: Tensor) -> None:
        out.copy_(stream.copies.mean(1))

    def propose_draft(
        self, logits: Tensor, embeddings: Tensor, markov: Markov, positions: Tensor, slots: Tensor, draws: Draws
    ) -> Tensor:
        logits += self.linear(embeddings, markov.head)
        tokens, scores = markov.first_token + torch.arange(logits.shape[1], device=logits.device), logits.clone()
        for own, position, slot in zip(scores, positions.tolist(), slots.tolist(), strict=True):
            if draws.temperature[slot] > 0:
                own.copy_(own / draws.temperature[slot] + gumbel_noise(int(draws.seed[slot]), position, tokens))
        best = scores.argmax(1, keepdim=True)  # torch gives the first NaN, or else the first of the greatest
        embedded = self.embed(markov.embed, tokens[best[:, 0]], markov.first_token)
        return torch.cat([scores.gather(1, best), tokens[best], embedded], dim=1)

    def choose_draft(self, proposals: Tensor, tokens: Tensor, embeddings: Tensor) -> None:
        best = proposals[torch.arange(len(proposals)), proposals[:, :, 0].argmax(1)]  # the ranks hold rising ids
        failed = best[:, 0].isnan()
        tokens.copy_(best[:, 1].masked_fill(failed, NO_DRAFT))
        embeddings.copy_(best[:, PROPOSAL_HEADER:].masked_fill(failed[:, None], math.nan))

    def judge_drafts(
        self, stream: ResidualStream, embeddings: Tensor, drafts: Tensor, projection: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = (stream.pending[:, :, None] * stream.copies).sum(1)
        confidence = (torch.cat([hidden, embeddings], dim=1) * projection).sum(1)
        return hidden, confidence.masked_fill((drafts == NO_DRAFT) | confidence.isnan(), NO_CONFIDENCE)
