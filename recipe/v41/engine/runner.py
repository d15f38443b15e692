"""Takes one request at a time through the engine: prompt chunks, then a token a step.

Every rank has a runner and makes the same calls. Rank 0 alone samples and scores, and tells the others the token,
so ranks cannot drift apart even if their logits were to differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from v41.comm.group import Group
from v41.engine.engine import Engine
from v41.engine.sampling.failures import BrokenLogitsError, SamplingError
from v41.engine.sampling.logprobs import LogprobOptions, Logprobs, compute_logprobs
from v41.engine.sampling.options import SamplingOptions
from v41.engine.sampling.sampler import Sampler

_NO_TOKEN = -1


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    logprobs: LogprobOptions | None = None
    prompt_logprobs: LogprobOptions | None = None
    reply: Sequence[int] = ()  # what a request that was interrupted had already been answered


@dataclass(frozen=True)
class StepResult:
    """Empty while the prompt is unfinished. Ranks other than 0 fill in only `tokens`."""

    tokens: list[int] = field(default_factory=list)
    logprobs: Logprobs | None = None  # a row for each of `tokens`
    prompt_logprobs: Logprobs | None = None  # comes with the first token; a row for each prompt token but the first
    failure: SamplingError | None = None


class Runner:
    """One request in progress. A step is `forward`, then `sample`; a grammar mask is prepared between the two."""

    def __init__(self, request: Request, engine: Engine, group: Group, vocab_size: int) -> None:
        self._request = request
        self._engine = engine
        self._group = group
        self._tokens = [*request.prompt, *request.reply]
        self._prefill_length = len(self._tokens)
        # The prompt's scores go out with the reply's first token, so an interrupted request has had them.
        self._prompt_options = None if request.reply else request.prompt_logprobs
        self._prompt_scores: list[Logprobs] = []
        self._next_logits: Tensor | None = None
        self._sampler: Sampler | None = None
        if group.rank == 0:
            self._sampler = Sampler(request.sampling, request.prompt, vocab_size, group.device)
            for token in request.reply:
                self._sampler.record(token)

    def forward(self, start: int, stop: int) -> None:
        """Run positions `start` to `stop - 1`."""
        if start >= self._prefill_length:
            self._next_logits = self._engine.decode(self._tokens, start)[-1:]
            return
        logits_from = self._prefill_length - 1 if self._prompt_options is None else 0
        hidden = self._engine.prefill(self._tokens, start, stop, logits_from)
        if self._prompt_options is not None:
            self._score_prompt(hidden, self._tokens[start + 1 : stop + 1], self._prompt_options)
        self._next_logits = self._engine.logits(hidden[-1:]) if stop == self._prefill_length else None

    def sample(self, grammar_mask: Tensor | None = None) -> StepResult:
        if self._next_logits is None:
            return StepResult()
        result = StepResult() if self._sampler is None else self._draw(self._sampler, self._next_logits, grammar_mask)
        token = self._group.broadcast_int(result.tokens[0] if result.tokens else _NO_TOKEN)
        if token == _NO_TOKEN:
            return result
        self._tokens.append(token)
        return result if result.tokens else StepResult([token])

    def _score_prompt(self, hidden: Tensor, following: Sequence[int], options: LogprobOptions) -> None:
        """`following[i]` is the token after row i. The prompt's last row has none."""
        for first in range(0, len(following), self._engine.logit_rows):
            actual = following[first : first + self._engine.logit_rows]
            logits = self._engine.logits(hidden[first : first + len(actual)])  # a collective, so on every rank
            if self._group.rank == 0:
                self._prompt_scores.append(compute_logprobs(logits, actual, options))

    def _draw(self, sampler: Sampler, logits: Tensor, grammar_mask: Tensor | None) -> StepResult:
        try:
            prompt_logprobs = self._take_prompt_scores()
            token = sampler.choose(logits[0], grammar_mask)
        except SamplingError as failure:
            return StepResult(failure=failure)
        sampler.record(token)
        options = self._request.logprobs
        return StepResult([token], compute_logprobs(logits, [token], options) if options else None, prompt_logprobs)

    def _take_prompt_scores(self) -> Logprobs | None:
        if not self._prompt_scores:
            return None
        scores, self._prompt_scores = Logprobs.join(self._prompt_scores), []
        if not scores.values.isfinite().all():
            raise BrokenLogitsError("The model produced NaN or infinite logits within the prompt.")
        return scores
