"""What the `sample` op reads, at fixed addresses on the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from v41.engine.sampling.options import SamplingOptions
from v41.memory.host_buffer import PinnedWords
from v41.memory.transfers import Copy
from v41.ops.operands import SEQUENCE_ROWS, Draws
from v41.ops.sampling import MOST_DRAFTS, PROMPT_USE, REPLY_USE, Constraints, SamplingParameters, mask_words

ALL_ALLOWED = -1
"""A word of a mask."""

_SEED_BITS = 64
_LEAST_TOP_P = torch.finfo(torch.float32).tiny


class SamplingInputs:
    """Each slot's parameters, which are greedy at first, and each row's constraints, posted for a round to fetch."""

    def __init__(self, vocab_size: int, slots: int, device: torch.device) -> None:
        self.vocab_size = vocab_size
        rows = slots * SEQUENCE_ROWS
        self._numbers = torch.zeros((3, slots), device=device)
        temperature, log_min_p, top_p = self._numbers
        self.parameters = SamplingParameters(
            Draws(seed=torch.zeros(slots, dtype=torch.int64, device=device), temperature=temperature),
            bias=torch.zeros((slots, vocab_size), device=device),
            uses=torch.zeros((slots, vocab_size), dtype=torch.int32, device=device),
            penalties=torch.zeros((slots, 3), device=device),
            log_min_p=log_min_p,
            top_k=torch.zeros(slots, dtype=torch.int32, device=device),
            top_p=top_p,
        )
        self.constraints = Constraints(
            masks=torch.full((rows, mask_words(vocab_size)), ALL_ALLOWED, dtype=torch.int32, device=device),
            drafts=torch.full((rows, MOST_DRAFTS), -1, dtype=torch.int32, device=device),
        )
        self._posted_masks = PinnedWords(self.constraints.masks.numel(), device)
        self._posted_masks.array.fill(ALL_ALLOWED)
        self._posted_drafts = PinnedWords(self.constraints.drafts.numel(), device)
        self._posted_drafts.array.fill(-1)
        self._masked = [False] * rows
        for slot in range(slots):
            self.write_options(slot, SamplingOptions(temperature=0), seed=0)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.parameters.bias, self.parameters.uses, self.constraints.masks))

    def write_options(self, slot: int, options: SamplingOptions, seed: int) -> None:
        parameters, sampled = self.parameters[slot], options.temperature > 0
        log_min_p = math.log(options.min_p) if options.min_p > 0 else -math.inf
        top_p = max(options.top_p, _LEAST_TOP_P) if sampled else 1.0
        penalties = options.repetition_penalty, options.frequency_penalty, options.presence_penalty
        self._numbers[:, slot].copy_(torch.tensor([options.temperature, log_min_p, top_p]))
        parameters.penalties.copy_(torch.tensor(penalties))
        parameters.top_k.fill_(options.top_k if sampled and options.top_k < self.vocab_size else 0)
        half = 1 << (_SEED_BITS - 1)
        parameters.draws.seed.fill_((seed + half) % (2 * half) - half)  # the int64 with the same bits
        parameters.bias.zero_()
        if bias := options.logit_bias:
            values = torch.tensor(list(bias.values()), dtype=torch.float32, device=parameters.bias.device)
            parameters.bias[self._ids(list(bias))] = values

    def post_masks(self, first_row: int, masks: Sequence[np.ndarray | None]) -> None:
        """Sets the masks of rows from `first_row` on. None allows everything, and is free if that was so before."""
        posted = self._posted_masks.array.reshape(len(self._masked), -1)
        for row, mask in enumerate(masks, first_row):
            if mask is not None or self._masked[row]:
                posted[row] = ALL_ALLOWED if mask is None else mask
            self._masked[row] = mask is not None

    def fetches(self, rows: int) -> list[Copy]:
        """The copies that bring in what was posted for the first `rows`."""
        constraints = self.constraints[:rows]
        pairs = (constraints.masks, self._posted_masks), (constraints.drafts, self._posted_drafts)
        return [(target, posted.tensor[: target.numel()].view(target.shape)) for target, posted in pairs]

    def close(self) -> None:
        self._posted_masks.close()
        self._posted_drafts.close()

    # These three matter only to a request with a penalty.

    def write_prompt(self, slot: int, prompt: Sequence[int]) -> None:
        self.parameters.uses[slot].zero_().index_fill_(0, self._ids(list(set(prompt))), PROMPT_USE)

    def add_to_reply(self, slot: int, tokens: Sequence[int]) -> None:
        ids = self._ids(tokens)
        self.parameters.uses[slot].index_add_(0, ids, torch.full_like(ids, REPLY_USE, dtype=torch.int32))

    def post_drafts(self, first_row: int, drafts: Sequence[int]) -> None:
        rows = [[*drafts[:row], *[-1] * (MOST_DRAFTS - row)] for row in range(len(drafts) + 1)]
        self._posted_drafts.array.reshape(-1, MOST_DRAFTS)[first_row : first_row + len(rows)] = rows

    def _ids(self, tokens: Sequence[int]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.int64, device=self._numbers.device)
