"""Takes requests through the engine: each one's prompt in chunks, then all their replies in shared rounds.

Every rank has a runner and makes the same calls. Each samples on its own device, and a round's tokens leave only once
all ranks have found the same. Rank 0 alone scores, and chooses the next drafts. The ranks then know the next round, and
can launch it before they answer, so that the device works while vLLM does.
"""

import secrets
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter

from torch import Tensor

from v41.comm.group import Group
from v41.engine.batching.step import Chunk, fit_drafts
from v41.engine.engine import Engine
from v41.engine.inputs import RoundPart
from v41.engine.passes import Outcome
from v41.engine.sampling.logprobs import LogprobOptions, Logprobs, compute_logprobs
from v41.engine.sampling.options import BrokenLogitsError, SamplingError, SamplingOptions
from v41.engine.sampling.sampler import Sampler
from v41.engine.speculation.speculator import Speculator
from v41.errors import FaultError
from v41.model.image import ImageSpan

SLICE_SECONDS = 0.05
"""After this long, a chunk pauses at its next layer, so that the scheduler can let others in or cancel it."""

_SEED_BITS = 63  # an int64 carries it to the other ranks
_BROKEN_PROMPT = "The model produced NaN or infinite logits within the prompt."


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    logprobs: LogprobOptions | None = None
    prompt_logprobs: LogprobOptions | None = None
    images: Sequence[ImageSpan] = ()  # none reaches the prompt's last token, which runs as a round


@dataclass(frozen=True)
class StepResult:
    """What one step gave one request. Ranks other than 0 fill in only `tokens` and `paused`."""

    tokens: list[int] = field(default_factory=list)  # the accepted drafts, and one more; none from a chunk
    logprobs: Logprobs | None = None  # a row for each of `tokens`
    prompt_logprobs: Logprobs | None = None  # comes with the first token; a row for each prompt token but the first
    failure: SamplingError | None = None
    drafts: list[int] = field(default_factory=list)  # for the next round
    paused: bool = False  # the chunk has layers left


@dataclass
class _Sequence:
    request: Request
    sampler: Sampler
    tokens: list[int]  # once the reply has begun, the engine has run all but the last
    prompt_scores: list[Logprobs] = field(default_factory=list)
    chunk: Generator[bool, None, Tensor] | None = None  # one that has paused

    def may_end_with(self, tokens: Sequence[int]) -> bool:
        """Whether a round's `tokens` are a failure, or have a stop token."""
        return tokens[0] < 0 or any(token in self.request.sampling.stop_tokens for token in tokens)


@dataclass(frozen=True)
class _Round:
    """A round that has been launched."""

    drafts: dict[int, list[int]]  # by slot, in the order of the rows
    first_rows: dict[int, int]
    logits: Tensor
    ahead: bool


class Runner:
    """Holds a request in each busy slot. A prompt's last token runs as a round, so a cache hit gives the same bits."""

    def __init__(self, engine: Engine, group: Group, adaptive_verify: bool) -> None:
        self._engine = engine
        self._group = group
        self._speculator = None
        if engine.drafter is not None and group.rank == 0:
            self._speculator = Speculator(engine.plan.max_model_len, engine.plan.sequences, adaptive_verify)
        self._sequences: dict[int, _Sequence] = {}
        self._ahead: _Round | None = None  # launched before a step has asked for it

    def __len__(self) -> int:
        return len(self._sequences)

    def tokens(self, slot: int) -> Sequence[int]:
        return self._sequences[slot].tokens

    def add(self, slot: int, request: Request) -> None:
        assert slot not in self._sequences
        self._discard_ahead()
        seed = request.sampling.seed
        if seed is None:
            seed = self._group.broadcast_int(secrets.randbits(_SEED_BITS))
        sampler = Sampler(request.sampling, seed, request.prompt, self._engine.rounds.sampling, slot)
        tokens = self._engine.tokens_of(request.prompt, request.images) if request.images else list(request.prompt)
        self._sequences[slot] = _Sequence(request, sampler, tokens)
        if self._speculator is not None:
            self._speculator.begin(slot, request.prompt)

    def remove(self, slot: int) -> None:
        self._discard_ahead()
        if (chunk := self._sequences.pop(slot).chunk) is not None:
            chunk.close()
        self._engine.release(slot)

    def prefill(self, chunk: Chunk) -> StepResult:
        """Begins `chunk` or goes on with it, until it ends or its time slice does."""
        self._discard_ahead()
        sequence, engine, began = self._sequences[chunk.slot], self._engine, perf_counter()
        engine.shared = len(self._sequences) > 1
        if self._speculator is not None:
            self._speculator.interrupt()
        if sequence.chunk is None:
            logits_from = chunk.end if sequence.request.prompt_logprobs is None else 0
            tokens, images = sequence.tokens[: chunk.end], sequence.request.images
            sequence.chunk = engine.start_prefill(tokens, chunk.start, chunk.stop, logits_from, chunk.slot, images)
        try:
            while True:
                waits_for_disk = next(sequence.chunk)
                if engine.shared:
                    engine.synchronize()  # or the clock would miss what the device has yet to do
                if self._group.broadcast_int(
                    perf_counter() - began >= SLICE_SECONDS or (waits_for_disk and engine.shared)
                ):
                    return StepResult(paused=True)
        except StopIteration as end:
            sequence.chunk = None
            return self._end_chunk(sequence, chunk, end.value)

    def decode(
        self, drafts: Mapping[int, Sequence[int]], grammar_masks: Mapping[int, Tensor], ahead: bool = False
    ) -> dict[int, StepResult]:
        """Runs a round of the slots in `drafts`. A slot's `grammar_masks` is int32, with a row for each of its rows.

        With `ahead`, it also launches the round that it expects next. Any other call discards that one.
        """
        wanted = {slot: list(own) for slot, own in drafts.items()}
        if self._ahead is not None and (grammar_masks or self._ahead.drafts != wanted):
            self._discard_ahead()
        running, self._ahead = self._ahead or self._launch(wanted, grammar_masks, ahead=False), None
        rows = [len(own) + 1 for own in running.drafts.values()]
        if self._speculator is not None:
            self._speculator.learn()
        self._engine.finish_round(running.ahead)

        # From here until the next launch the device is idle.
        outcomes = {
            slot: Outcome(self._sequences[slot].sampler.settle(own.tokens), own.drafts, own.confidences)
            for slot, own in zip(running.drafts, self._engine.rounds.record.outcomes(rows), strict=True)
        }
        going = {slot: outcome for slot, outcome in outcomes.items() if outcome.tokens[0] >= 0}
        following = self._agree(outcomes, self._next_drafts(sum(rows), going))
        for slot, outcome in going.items():
            self._sequences[slot].tokens += outcome.tokens
        results = {
            slot: self._result(self._sequences[slot], own.tokens, running.logits, first_row, following[slot])
            for (slot, own), first_row in zip(outcomes.items(), running.first_rows.values(), strict=True)
        }
        if going:
            lengths = {slot: len(self._sequences[slot].tokens) for slot in going}
            expected = fit_drafts({slot: following[slot] for slot in going}, lengths, self._engine.plan.max_model_len)
            # Only what the ranks have agreed on may decide this.
            if ahead and not any(self._sequences[slot].may_end_with(own.tokens) for slot, own in outcomes.items()):
                self._ahead = self._launch(expected, {}, ahead=True)
            else:
                with self._batch_of(expected) as batch:
                    self._engine.expect_round(batch)
        return results

    def _launch(self, drafts: dict[int, list[int]], grammar_masks: Mapping[int, Tensor], ahead: bool) -> _Round:
        first_rows, rows = {}, 0
        for slot, own in drafts.items():
            self._sequences[slot].sampler.prepare(own, grammar_masks.get(slot), rows)
            first_rows[slot], rows = rows, rows + len(own) + 1
        with self._batch_of(drafts) as batch:
            return _Round(drafts, first_rows, self._engine.start_round(batch, ahead), ahead)

    def _discard_ahead(self) -> None:
        if self._ahead is not None:
            self._ahead = None
            self._engine.discard_round()
            if self._speculator is not None:
                self._speculator.interrupt()

    def _end_chunk(self, sequence: _Sequence, chunk: Chunk, hidden: Tensor) -> StepResult:
        options, engine = sequence.request.prompt_logprobs, self._engine
        if options is None:
            # No logits follow a fork, so the windows must show whether a snapshot there would be sound.
            is_fork = chunk.stop == chunk.end < len(sequence.tokens) - 1
            sound = not is_fork or self._group.rank != 0 or engine.has_finite_windows(chunk.slot)
            return StepResult(failure=None if sound else BrokenLogitsError(_BROKEN_PROMPT))
        following = sequence.request.prompt[chunk.start + 1 : chunk.stop + 1]
        for first in range(0, len(following), engine.logit_rows):
            actual = following[first : first + engine.logit_rows]
            logits = engine.logits(hidden[first : first + len(actual)])  # a collective, so on every rank
            if self._group.rank == 0:
                sequence.prompt_scores.append(compute_logprobs(logits, actual, options))
        return StepResult()

    @contextmanager
    def _batch_of(self, drafts: Mapping[int, Sequence[int]]) -> Iterator[list[RoundPart]]:
        """Appends each slot's `drafts` to its tokens meanwhile, as a copy would take as long as the context is."""
        owners = [(slot, self._sequences[slot].tokens) for slot in drafts]
        batch = [RoundPart(slot, tokens, len(tokens) - 1) for slot, tokens in owners]
        for slot, tokens in owners:
            tokens += drafts[slot]
        try:
            yield batch
        finally:
            for (_, tokens), part in zip(owners, batch, strict=True):
                del tokens[part.start + 1 :]

    def _next_drafts(self, rows: int, going: Mapping[int, Outcome]) -> dict[int, list[int]]:
        if self._speculator is None:
            return {}
        tokens = {slot: outcome.tokens for slot, outcome in going.items()}
        self._speculator.observe(rows, tokens, self._engine.expert_misses)
        proposed = self._speculator.propose({slot: (own.drafts, own.confidences) for slot, own in going.items()})
        return {slot: list(self._sequences[slot].sampler.verifiable(own)) for slot, own in proposed.items()}

    def _agree(self, outcomes: Mapping[int, Outcome], drafts: Mapping[int, list[int]]) -> dict[int, list[int]]:
        """Checks that every rank has sampled the same tokens, and returns rank 0's `drafts` for every slot."""
        lists = [*(outcome.tokens for outcome in outcomes.values()), *(drafts.get(slot, []) for slot in outcomes)]
        shown = [_unjoined(values) for values in self._engine.exchange([n for own in lists for n in (len(own), *own)])]
        for rank, theirs in enumerate(shown):
            for slot, own, first in zip(outcomes, theirs, shown[0], strict=False):
                if own != first:
                    raise FaultError(
                        f"ranks 0 and {rank} chose different tokens for position {len(self.tokens(slot))} from what "
                        "should be the same logits; check the cards and their links with `v41 selftest`"
                    )
        return dict(zip(outcomes, shown[0][len(outcomes) :], strict=True))

    def _result(
        self, sequence: _Sequence, tokens: list[int], logits: Tensor, first_row: int, drafts: list[int]
    ) -> StepResult:
        if tokens[0] < 0:
            return StepResult(failure=sequence.sampler.failure(tokens[0]) if self._group.rank == 0 else None)
        sequence.sampler.record(tokens)
        if self._group.rank != 0:
            return StepResult(tokens)
        prompt_logprobs = Logprobs.join(sequence.prompt_scores) if sequence.prompt_scores else None
        sequence.prompt_scores = []
        if prompt_logprobs is not None and not prompt_logprobs.values.isfinite().all():
            return StepResult(failure=BrokenLogitsError(_BROKEN_PROMPT))
        logprobs = None
        if options := sequence.request.logprobs:
            # Each row is copied out, or the order of its sum would depend on where in the round it lies.
            rows = zip(logits[first_row:].split(1), tokens, strict=False)
            logprobs = Logprobs.join([compute_logprobs(row.clone(), [token], options) for row, token in rows])
        return StepResult(tokens, logprobs, prompt_logprobs, drafts=drafts)


def _unjoined(values: Sequence[int]) -> list[list[int]]:
    """The lists in `values`, each of which follows its length."""
    rest = iter(values)
    return [list(islice(rest, length)) for length in rest]
