"""vLLM's executor for several ranks, less one round trip to the workers in each step."""

from vllm.v1.executor.multiproc_executor import MultiprocExecutor


class Executor(MultiprocExecutor):
    def take_draft_token_ids(self) -> None:
        """The drafts came with the step's result, and the scheduler has them already."""
