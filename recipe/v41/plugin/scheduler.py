"""vLLM's scheduler, for a model whose KV it does not hold."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from v41.plugin.step_output import StepOutput


class Scheduler(VllmScheduler):
    def __init__(self, vllm_config: VllmConfig, **arguments: Any) -> None:
        # vLLM has just switched this off, as it does for any model that declares no KV layers.
        vllm_config.scheduler_config.enable_chunked_prefill = True
        super().__init__(vllm_config=vllm_config, **arguments)

    def add_request(self, request: Request) -> None:
        grammar = request.structured_output_request
        if grammar is not None and grammar.reasoning_parser_kwargs is None:
            # A plain completion. vLLM would take it to be thinking, and hold the grammar back until a </think> that
            # never comes. With this, it does so only if the prompt ends inside a thinking block.
            grammar.reasoning_parser_kwargs = {"chat_template_kwargs": {"thinking": False}}
        super().add_request(request)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if isinstance(model_runner_output, StepOutput):
            # Despite its name, this is vLLM's one way to end a single request with a message for its client.
            self.grammar_compile_error_reqs.update(model_runner_output.failures)
        return super().update_from_output(scheduler_output, model_runner_output)
