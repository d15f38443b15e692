"""A step's messages between the scheduler and the workers: the batcher's step out, and the results back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from v41.engine.batching.step import ScheduledStep
from v41.engine.runner import StepResult
from v41.engine.sampling.options import BrokenLogitsError, NoTokenAllowedError

_STEP = "v41_step"
_FOR_THE_STATUS = ("expert_hits", "expert_misses")


@dataclass
class StepOutput(ModelRunnerOutput):
    failures: dict[str, RequestError] = field(default_factory=dict)  # by request id
    unsound: set[str] = field(default_factory=set)  # the requests that met NaN
    drafts: list[list[int]] = field(default_factory=list)  # each request's, for its next round
    paused: bool = False  # the step's chunk has layers left
    counters: dict[str, float] = field(default_factory=dict)  # those of rank 0's running totals that the status shows


@dataclass(frozen=True)
class _LogprobsByRequest:
    """Stands in for vLLM's one table of all requests, whose rows would all be as long as the longest."""

    tables: dict[int, LogprobsLists]  # by the request's place in the output

    def slice_request(self, index: int, positions: int) -> LogprobsLists | None:
        table = self.tables.get(index)  # a request that has failed has none
        return None if table is None else table.slice_request(0, positions)


def attach_step(output: SchedulerOutput, step: ScheduledStep) -> None:
    setattr(output, _STEP, step)


def step_of(output: SchedulerOutput) -> ScheduledStep:
    step: ScheduledStep = getattr(output, _STEP)
    return step


def step_output(results: Mapping[str, StepResult], totals: Mapping[str, float]) -> StepOutput:
    """`results` are by request id."""
    output = StepOutput(req_ids=list(results), counters={name: totals[name] for name in _FOR_THE_STATUS})
    # Copies: vLLM trims the lists at a stop, and at TP 1 they are in the worker's own process.
    output.sampled_token_ids = [list(result.tokens) for result in results.values()]
    output.drafts = [list(result.drafts) for result in results.values()]
    output.paused = any(result.paused for result in results.values())
    tables = {}
    for index, (request_id, result) in enumerate(results.items()):
        if scores := result.logprobs:
            tables[index] = LogprobsLists(scores.tokens.numpy(), scores.values.numpy(), scores.ranks.numpy())
        if scores := result.prompt_logprobs:
            output.prompt_logprobs_dict[request_id] = LogprobsTensors(scores.tokens, scores.values, scores.ranks)
        if result.failure is not None:
            # vLLM answers the first code with a 400 and any other with a 500.
            code = "validation_error" if isinstance(result.failure, NoTokenAllowedError) else "internal_error"
            output.failures[request_id] = RequestError(code=code, message=str(result.failure))
        if isinstance(result.failure, BrokenLogitsError):
            output.unsound.add(request_id)
    output.logprobs = cast(LogprobsLists, _LogprobsByRequest(tables)) if tables else None
    return output


class Executor(MultiprocExecutor):
    """vLLM's executor for several ranks, less one round trip to the workers in each step."""

    def take_draft_token_ids(self) -> None:
        """Does nothing: the drafts came with the step's result, and the scheduler has them already."""
