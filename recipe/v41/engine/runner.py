"""Takes one request at a time through the engine: prompt chunks, then rounds.

Every rank has a runner and makes the same calls. Each samples on its own device, and a round's tokens leave only once
all ranks have found the same. Rank 0 alone scores, and chooses the next drafts.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile

from torch import Tensor

from v41.comm.group import Group
from v41.engine.engine import Engine
from v41.engine.passes import Outcome
from v41.engine.sampling.logprobs import LogprobOptions, Logprobs, compute_logprobs
from v41.engine.sampling.options import BrokenLogitsError, SamplingError, SamplingOptions
from v41.engine.sampling.sampler import Sampler
from v41.errors import FaultError

_SEED_BITS = 63  # an int64 carries it to the other ranks


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    logprobs: LogprobOptions | None = None
    prompt_logprobs: LogprobOptions | None = None


@dataclass(frozen=True)
class StepResult:
    """One step's output, empty while the prompt is unfinished. Ranks other than 0 fill in only `tokens`."""

    tokens: list[int] = field(default_factory=list)  # the accepted drafts, and one more
    logprobs: Logprobs | None = None  # a row for each of `tokens`
    prompt_logprobs: Logprobs | None = None  # comes with the first token; a row for each prompt token but the first
    failure: SamplingError | None = None
    drafts: list[int] = field(default_factory=list)  # for the next step


class Runner:
    """One request in progress. A step is `forward`, then `sample`; grammar masks are prepared between the two."""

    def __init__(self, request: Request, engine: Engine, group: Group, vocab_size: int) -> None:
        self._request = request
        self._engine = engine
        self._group = group
        self._vocab_size = vocab_size
        self.tokens = list(request.prompt)  # the engine has run all but the last, once a reply has begun
        # The last token runs as a round, so a prompt that comes again from the cache gives the same bits.
        self._prefilled = self.tokens[:-1]
        self._prompt_scores: list[Logprobs] = []
        self._drafts: list[int] | None = None  # the drafts of the pending round, if there is one
        seed = request.sampling.seed
        if seed is None:
            seed = group.broadcast_int(secrets.randbits(_SEED_BITS))
        self._sampler = Sampler(request.sampling, seed, request.prompt, engine.rounds.sampling)
        self._speculator = engine.rounds.speculator
        if self._speculator is not None:
            self._speculator.begin(self.tokens)

    def forward(self, start: int, stop: int, drafts: Sequence[int] = ()) -> None:
        """Prefills what it can of positions `start` to `stop - 1`, and leaves the rest for `sample`'s round.

        The last positions hold `drafts`, which end early at a -1.
        """
        known = stop - len(drafts)
        if not start < known <= len(self.tokens) or (drafts and known < len(self.tokens)):
            raise ValueError(
                f"positions {start} to {stop} with {len(drafts)} drafts do not continue {len(self.tokens)} tokens"
            )
        if start < len(self._prefilled):
            self._prefill(start, min(known, len(self._prefilled)))
        if known == len(self.tokens):
            self._drafts = list(
                takewhile(lambda token: 0 <= token < self._vocab_size, self._sampler.verifiable(drafts))
            )

    def sample(self, grammar_masks: Tensor | None = None) -> StepResult:
        """Runs the round, if one is due. `grammar_masks` is int32, with a row for the anchor and for each draft."""
        if self._drafts is None:
            return StepResult()
        drafts, self._drafts = self._drafts, None
        self._sampler.prepare(drafts, grammar_masks)
        with self._round_of(drafts) as start:
            logits = self._engine.decode(self.tokens, start)
        outcome = self._engine.rounds.record.outcome()
        outcome = replace(outcome, tokens=self._sampler.settle(outcome.tokens))
        tokens, failed = outcome.tokens, outcome.tokens[0] < 0
        drafts = self._agree(tokens, [] if failed else self._next_drafts(len(logits), outcome))
        if failed:
            return StepResult(failure=self._sampler.failure(tokens[0]) if self._group.rank == 0 else None)
        self.tokens += tokens
        with self._round_of(drafts) as start:
            self._engine.expect_round(self.tokens, start)
        self._sampler.record(tokens)
        return self._report(logits, tokens, drafts) if self._group.rank == 0 else StepResult(tokens)

    def _prefill(self, start: int, stop: int) -> None:
        logits_from = len(self._prefilled) if self._request.prompt_logprobs is None else 0
        hidden = self._engine.prefill(self._prefilled, start, stop, logits_from)
        if self._request.prompt_logprobs is None:
            return
        following = self.tokens[start + 1 : stop + 1]
        for first in range(0, len(following), self._engine.logit_rows):
            actual = following[first : first + self._engine.logit_rows]
            logits = self._engine.logits(hidden[first : first + len(actual)])  # a collective, so on every rank
            if self._group.rank == 0:
                self._prompt_scores.append(compute_logprobs(logits, actual, self._request.prompt_logprobs))

    @contextmanager
    def _round_of(self, drafts: list[int]) -> Iterator[int]:
        """Appends `drafts` to `tokens` for the context's duration. Yields the position of the last real token."""
        length = len(self.tokens)
        self.tokens += drafts  # in place, as a copy would cost as much as the context is long
        try:
            yield length - 1
        finally:
            del self.tokens[length:]

    def _next_drafts(self, rows: int, outcome: Outcome) -> list[int]:
        if self._speculator is None:
            return []
        self._speculator.observe(rows, outcome.tokens, self._engine.expert_misses)
        return self._speculator.propose(outcome.drafts, outcome.confidences)

    def _agree(self, tokens: list[int], drafts: list[int]) -> list[int]:
        """Checks that every rank has sampled the same `tokens`, and returns rank 0's `drafts`."""
        shown = self._engine.exchange([len(tokens), *tokens, *drafts])
        chosen = [values[1 : 1 + values[0]] for values in shown]
        if others := [rank for rank, own in enumerate(chosen) if own != chosen[0]]:
            raise FaultError(
                f"ranks 0 and {others[0]} chose different tokens for position {len(self.tokens)} from what should be "
                "the same logits; check the cards and their links with `v41 selftest`"
            )
        return shown[0][1 + len(tokens) :]

    def _report(self, logits: Tensor, tokens: list[int], drafts: list[int]) -> StepResult:
        prompt_logprobs = Logprobs.join(self._prompt_scores) if self._prompt_scores else None
        self._prompt_scores = []
        if prompt_logprobs is not None and not prompt_logprobs.values.isfinite().all():
            return StepResult(failure=BrokenLogitsError("The model produced NaN or infinite logits within the prompt."))
        logprobs = None
        if options := self._request.logprobs:
            # Row by row, or the order of a sum would depend on how many drafts were accepted.
            rows = zip(logits.split(1), tokens, strict=False)
            logprobs = Logprobs.join([compute_logprobs(row, [token], options) for row, token in rows])
        return StepResult(tokens, logprobs, prompt_logprobs, drafts=drafts)
