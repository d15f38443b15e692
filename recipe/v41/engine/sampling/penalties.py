"""The repetition, frequency and presence penalties."""

from collections.abc import Sequence

import torch
from torch import Tensor

from v41.engine.sampling.options import SamplingOptions


class Penalties:
    """Repetition counts the prompt and the reply; frequency and presence count the reply alone."""

    def __init__(self, options: SamplingOptions, prompt: Sequence[int], vocab_size: int, device: torch.device) -> None:
        self._options = options
        self._reply_counts = torch.zeros(vocab_size, device=device)
        self._in_prompt = torch.zeros(vocab_size, dtype=torch.bool, device=device)
        self._in_prompt[torch.tensor(list(set(prompt)), dtype=torch.int64, device=device)] = True

    @staticmethod
    def wanted_by(options: SamplingOptions) -> bool:
        return options.repetition_penalty != 1 or options.frequency_penalty != 0 or options.presence_penalty != 0

    def apply(self, scores: Tensor) -> Tensor:
        options = self._options
        in_reply = self._reply_counts > 0
        if options.repetition_penalty != 1:
            lowered = torch.where(scores > 0, scores / options.repetition_penalty, scores * options.repetition_penalty)
            scores = torch.where(self._in_prompt | in_reply, lowered, scores)
        return scores - options.frequency_penalty * self._reply_counts - options.presence_penalty * in_reply

    def record(self, token: int) -> None:
        self._reply_counts[token] += 1
