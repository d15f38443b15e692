"""A step's messages between the scheduler and the workers: the cache's commands out, and the result back."""

from dataclasses import dataclass, field

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from v41.engine.prefix.commands import CacheCommands
from v41.engine.runner import StepResult
from v41.engine.sampling.options import BrokenLogitsError, NoTokenAllowedError

_COMMANDS = "v41_commands"
_NO_COMMANDS = CacheCommands()
_FOR_THE_STATUS = ("expert_hits", "expert_misses")


@dataclass
class StepOutput(ModelRunnerOutput):
    failures: dict[str, RequestError] = field(default_factory=dict)  # by request id
    drafts: list[int] = field(default_factory=list)  # for the next step
    sound: bool = True  # no NaN was seen
    counters: dict[str, float] = field(default_factory=dict)  # those of rank 0's running totals that the status shows


def attach_commands(step: SchedulerOutput, commands: CacheCommands) -> None:
    if commands != _NO_COMMANDS:
        setattr(step, _COMMANDS, commands)


def commands_of(step: SchedulerOutput) -> CacheCommands:
    return getattr(step, _COMMANDS, _NO_COMMANDS)


def step_output(request_id: str, result: StepResult, totals: dict[str, float]) -> StepOutput:
    sound = not isinstance(result.failure, BrokenLogitsError)
    counters = {name: totals[name] for name in _FOR_THE_STATUS}
    # A copy: vLLM trims the list at a stop, and at TP 1 it is in the worker's own process.
    output = StepOutput(req_ids=[request_id], sampled_token_ids=[list(result.tokens)], sound=sound, counters=counters)
    output.drafts = list(result.drafts)
    if scores := result.logprobs:
        output.logprobs = LogprobsLists(scores.tokens.numpy(), scores.values.numpy(), scores.ranks.numpy())
    if scores := result.prompt_logprobs:
        output.prompt_logprobs_dict[request_id] = LogprobsTensors(scores.tokens, scores.values, scores.ranks)
    if result.failure is not None:
        # vLLM answers the first code with a 400 and any other with a 500.
        code = "validation_error" if isinstance(result.failure, NoTokenAllowedError) else "internal_error"
        output.failures[request_id] = RequestError(code=code, message=str(result.failure))
    return output


class Executor(MultiprocExecutor):
    """vLLM's executor for several ranks, less one round trip to the workers in each step."""

    def take_draft_token_ids(self) -> None:
        """Does nothing: the drafts came with the step's result, and the scheduler has them already."""
