"""A step's result in vLLM's terms, on its way from the worker to the scheduler."""

from dataclasses import dataclass, field

from vllm.outputs import RequestError
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from v41.engine.runner import StepResult
from v41.engine.sampling.failures import NoTokenAllowedError


@dataclass
class StepOutput(ModelRunnerOutput):
    failures: dict[str, RequestError] = field(default_factory=dict)  # by request id


def step_output(request_id: str, result: StepResult) -> StepOutput:
    output = StepOutput(req_ids=[request_id], sampled_token_ids=[result.tokens])
    if scores := result.logprobs:
        output.logprobs = LogprobsLists(scores.tokens.numpy(), scores.values.numpy(), scores.ranks.numpy())
    if scores := result.prompt_logprobs:
        output.prompt_logprobs_dict[request_id] = LogprobsTensors(scores.tokens, scores.values, scores.ranks)
    if result.failure is not None:
        # vLLM answers the first code with a 400 and any other with a 500.
        code = "validation_error" if isinstance(result.failure, NoTokenAllowedError) else "internal_error"
        output.failures[request_id] = RequestError(code=code, message=str(result.failure))
    return output
