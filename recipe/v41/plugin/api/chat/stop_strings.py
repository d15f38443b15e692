"""Keeps a request's stop strings out of its tool calls, which they would cut in half."""

from transformers import TokenizersBackend
from vllm.tokenizers.deepseek_v41_encoding import dsml_token
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer


class CallSparingDetokenizer(FastIncrementalDetokenizer):
    """Calls end a turn, so it looks for no stop string once they have begun."""

    def __init__(self, tokenizer: TokenizersBackend, request: EngineCoreRequest) -> None:
        super().__init__(tokenizer, request)
        self._marker = tokenizer.convert_tokens_to_ids(dsml_token)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        if self._marker not in new_token_ids:
            return super().update(new_token_ids, stop_terminated)
        start = new_token_ids.index(self._marker)
        if stop_string := super().update(new_token_ids[:start], stop_terminated=False):
            return stop_string
        self.stop = []
        return super().update(new_token_ids[start:], stop_terminated)
