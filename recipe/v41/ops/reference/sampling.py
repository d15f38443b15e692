"""The ops that turn logits into tokens, in plain torch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from v41.ops.interface import Ops
from v41.ops.operands import Rows
from v41.ops.reference.noise import gumbel_noise
from v41.ops.sampling import (
    BROKEN_LOGITS,
    MASK_WORD_BITS,
    NO_TOKEN_ALLOWED,
    REPLY_USE,
    Acceptance,
    Anchors,
    Constraints,
    SamplingParameters,
)


class ReferenceSamplingOps(Ops):
    def sample(self, logits: Tensor, rows: Rows, parameters: SamplingParameters, constraints: Constraints) -> Tensor:
        each = zip(
            logits, rows.positions.tolist(), rows.slots.tolist(), constraints.masks, constraints.drafts, strict=True
        )
        choices = [_choose(row, at + 1, parameters[slot], mask, drafts) for row, at, slot, mask, drafts in each]
        return torch.tensor(choices, dtype=torch.int32, device=logits.device)

    def accept_drafts(self, choices: Tensor, tokens: Tensor, rows: Rows, sequences: int) -> Acceptance:
        continues = rows.slots[1:] == rows.slots[:-1]
        accepts = pad(continues & (choices[:-1] == tokens[1:]) & (choices[1:] >= 0), (0, 1))
        firsts = pad(~continues, (1, 0), value=True).nonzero().view(sequences)
        ends = (~accepts).nonzero().flatten()
        lasts = ends[torch.searchsorted(ends, firsts)]
        anchors = Anchors(choices[lasts].clamp(min=0), rows.positions[lasts] + 1, rows.slots[lasts])
        return Acceptance((lasts - firsts).int(), anchors)


def scores_of(logits: Tensor, parameters: SamplingParameters, mask: Tensor, drafts: Tensor) -> Tensor:
    """One row after every option of its slot's `parameters`. Its softmax is what `sample` draws from."""
    scores = _penalised(logits.float() + parameters.bias, parameters, drafts)
    bits = mask[:, None] >> torch.arange(MASK_WORD_BITS, dtype=torch.int32, device=mask.device) & 1
    scores = scores.masked_fill(bits.flatten()[: len(scores)] == 0, -math.inf)
    if parameters.draws.temperature == 0:
        return scores
    scores = scores / parameters.draws.temperature
    scores = scores.masked_fill(scores < scores.max() + parameters.log_min_p, -math.inf)
    if 0 < (top_k := int(parameters.top_k)) < len(scores):
        scores = scores.masked_fill(scores < scores.topk(top_k, sorted=False).values.min(), -math.inf)
    if (top_p := float(parameters.top_p)) < 1:
        ordered, tokens = scores.sort(descending=True, stable=True)
        masses = (ordered - ordered[0]).double().exp()
        beyond = masses.cumsum(0) - masses >= top_p * masses.sum()
        scores = scores.scatter(0, tokens, ordered.masked_fill(beyond, -math.inf))
    return scores


def _penalised(scores: Tensor, parameters: SamplingParameters, drafts: Tensor) -> Tensor:
    """Repetition counts the prompt and the reply; frequency and presence count the reply alone."""
    repetition, frequency, presence = parameters.penalties.split(1)
    uses = parameters.uses + REPLY_USE * torch.bincount(drafts[drafts >= 0], minlength=len(scores))
    scores = torch.where(uses > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    return torch.where(uses >= REPLY_USE, scores - frequency * (uses // REPLY_USE) - presence, scores)


def _choose(logits: Tensor, position: int, parameters: SamplingParameters, mask: Tensor, drafts: Tensor) -> int:
    if not logits.isfinite().all():
        return BROKEN_LOGITS
    scores = scores_of(logits, parameters, mask, drafts)
    if parameters.draws.temperature > 0:
        tokens = torch.arange(len(scores), device=scores.device)
        scores = scores + gumbel_noise(int(parameters.draws.seed), position, tokens)
    best, token = scores.max(0)
    return int(token) if best.isfinite() else NO_TOKEN_ALLOWED
