"""The host's part in sampling one request: it tells the device what each row of a round may choose."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from v41.engine.sampling.inputs import SamplingInputs
from v41.engine.sampling.options import BrokenLogitsError, NoTokenAllowedError, SamplingError, SamplingOptions
from v41.engine.sampling.thinking import AnswerGuard, ThinkingMeter
from v41.ops.sampling import BROKEN_LOGITS, MASK_WORD_BITS, mask_words


class Sampler:
    """It takes over a slot of `inputs`. A row counts only if the drafts before it stand, so its mask is known."""

    def __init__(
        self, options: SamplingOptions, seed: int, prompt: Sequence[int], inputs: SamplingInputs, slot: int = 0
    ) -> None:
        self._slot = slot
        self._options = options
        self._inputs = inputs
        self._words = mask_words(inputs.vocab_size)
        self._prompt_length = len(prompt)
        self._reply: list[int] = []
        self._thinking = ThinkingMeter(options.thinking_budget, prompt) if options.thinking_budget else None
        self._guard = AnswerGuard(options.required_answer) if options.required_answer else None
        self._allowed = None if options.allowed_tokens is None else self._mask_of(options.allowed_tokens)
        self._longest_bad_word = max(map(len, options.bad_words), default=0)
        penalties = options.repetition_penalty, options.frequency_penalty, options.presence_penalty
        self._penalised = penalties != (1, 0, 0)
        inputs.write_options(slot, options, seed)
        if self._penalised:
            inputs.write_prompt(slot, prompt)

    def prepare(self, drafts: Sequence[int], grammar_masks: Tensor | None, first_row: int = 0) -> None:
        """For a round of the anchor and `drafts`. `grammar_masks` has a row for each, laid out as in `Constraints`."""
        rows = len(drafts) + 1
        grammar = [None] * rows if grammar_masks is None else grammar_masks.numpy().reshape(-1, self._words)
        if len(grammar) < rows:
            raise ValueError(f"a round of {rows} rows got {len(grammar)} grammar masks")
        self._inputs.post_masks(first_row, [self._mask_after(drafts[:row], grammar[row]) for row in range(rows)])
        if self._penalised:
            self._inputs.post_drafts(first_row, drafts)

    def verifiable(self, drafts: Sequence[int]) -> Sequence[int]:
        """`settle` can replace only a round's last token. Drafting the end of the turn saves no round anyway."""
        if self._guard is None or self._guard.markers.end_of_turn not in drafts:
            return drafts
        return drafts[: drafts.index(self._guard.markers.end_of_turn)]

    def settle(self, chosen: list[int]) -> list[int]:
        """The tokens that stand, for those that a round has `chosen`."""
        return chosen if self._guard is None else self._guard.closing(chosen)

    def record(self, tokens: Sequence[int]) -> None:
        """Adds `tokens` to the reply."""
        self._reply += tokens
        if self._penalised:
            self._inputs.add_to_reply(self._slot, tokens)
        if self._thinking is not None:
            self._thinking.record(tokens)
        if self._guard is not None:
            self._guard.record(tokens)

    def failure(self, choice: int) -> SamplingError:
        """What the `sample` op meant by giving `choice` for the next token."""
        if choice == BROKEN_LOGITS:
            position = self._prompt_length + len(self._reply)
            return BrokenLogitsError(f"The model produced NaN or infinite logits for position {position}.")
        return NoTokenAllowedError(
            f"No token is allowed after {len(self._reply)} tokens of the reply: allowed_token_ids, bad_words, "
            "min_tokens and the output format together rule out every one."
        )

    def _mask_after(self, drafts: Sequence[int], grammar: np.ndarray | None) -> np.ndarray | None:
        """None allows everything."""
        if self._thinking is not None and (forced := self._thinking.forced_after(drafts)) is not None:
            return self._mask_of([forced])
        mask = self._allowed
        if grammar is not None:
            mask = grammar if mask is None else grammar & mask
        answer_is_due = self._guard is not None and self._guard.answer_is_due_after(drafts)
        if answer_is_due or len(self._reply) + len(drafts) < self._options.min_tokens:
            without_stops = self._without(mask, self._options.stop_tokens)
            # A finished grammar allows nothing but stopping, and then outranks min_tokens.
            if grammar is None or self._allows_any(without_stops):
                mask = without_stops
        if banned := self._bad_word_endings(drafts):
            mask = self._without(mask, banned)
        return mask

    def _bad_word_endings(self, drafts: Sequence[int]) -> list[int]:
        """The tokens that would complete a bad word within the reply."""
        if not self._longest_bad_word:
            return []
        recent = (*self._reply[-self._longest_bad_word :], *drafts)
        return [word[-1] for word in self._options.bad_words if len(word) == 1 or recent[1 - len(word) :] == word[:-1]]

    def _mask_of(self, tokens: Iterable[int]) -> np.ndarray:
        allowed = np.zeros(self._words * MASK_WORD_BITS, dtype=bool)
        allowed[list(tokens)] = True
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def _without(self, mask: np.ndarray | None, tokens: Iterable[int]) -> np.ndarray:
        others = ~self._mask_of(tokens)
        return others if mask is None else mask & others

    def _allows_any(self, mask: np.ndarray) -> bool:
        return bool(np.unpackbits(mask.view(np.uint8), count=self._inputs.vocab_size, bitorder="little").any())
