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
        self, logits: Tensor, embedding: Tensor, markov: Markov, position: Tensor, draws: Draws
    ) -> Tensor:
        logits += self.linear(embedding[None], markov.head)[0]
        scores, tokens = logits, markov.first_token + torch.arange(len(logits), device=logits.device)
        if draws.temperature > 0:
            scores = logits / draws.temperature + gumbel_noise(int(draws.seed), int(position), tokens)
        best = scores.argmax(0, keepdim=True)  # torch gives the first NaN, or else the first of the greatest
        return torch.cat([scores[best], tokens[best], self.embed(markov.embed, tokens[best], markov.first_token)[0]])

    def choose_draft(self, proposals: Tensor, token: Tensor, embedding: Tensor) -> None:
        best = proposals[proposals[:, 0].argmax()]  # the ranks hold rising ids
        failed = best[0].isnan()
        token.copy_(best[1].masked_fill(failed, NO_DRAFT))
        embedding.copy_(best[PROPOSAL_HEADER:].masked_fill(failed, math.nan))

    def judge_drafts(
        self, stream: ResidualStream, embeddings: Tensor, drafts: Tensor, projection: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = (stream.pending[:, :, None] * stream.copies).sum(1)
        confidence = (torch.cat([hidden, embeddings], dim=1) * projection).sum(1)
        return hidden, confidence.masked_fill((drafts == NO_DRAFT) | confidence.isnan(), NO_CONFIDENCE)
