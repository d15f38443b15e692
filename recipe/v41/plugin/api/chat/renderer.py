"""vLLM's step from a request to its prompt, with the conversation normalized before it and the length checked."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.renderers.chat_utils import ConversationMessage
from vllm.renderers.online_renderer import OnlineRenderer

from v41.plugin.api.chat.conversation import normalize_messages
from v41.plugin.api.chat.spellings import Spellings
from v41.plugin.api.template_kwargs import CONTINUE_REPLY

_SUSPECT_BYTES_PER_TOKEN = 6  # of the context. Prose and code have three to five
_LONGEST_CONTEXT = 1 << 20
_SLICE_CHARACTERS = 1 << 16


class Renderer(OnlineRenderer):
    spellings: Spellings

    async def preprocess_chat(  # type: ignore[override]
        self, request: Any, messages: list[Any], tool_dicts: list[dict[str, Any]] | None = None, **options: Any
    ) -> tuple[list[ConversationMessage], list[EngineInput]]:
        if isinstance(request, ChatCompletionRequest) and (request.chat_template_kwargs or {}).get(CONTINUE_REPLY):
            request.continue_final_message, request.add_generation_prompt = True, False
        tools = self.spellings.of_tools(tool_dicts) if tool_dicts else tool_dicts
        messages = normalize_messages(messages, tools or [], self.spellings)
        rendered = [(message.get("content"), _call_texts(message)) for message in messages]
        thoughts = [message.get("reasoning") for message in messages] if tools else []
        await self._refuse_far_too_long([rendered, thoughts, tools], request, options)
        conversation, prompts = await super().preprocess_chat(request, messages, tool_dicts=tools, **options)
        self._refuse_without_room(prompts, options)
        return conversation, prompts

    async def preprocess_completion(  # type: ignore[override]
        self, request: Any, prompt_input: Any, **options: Any
    ) -> list[EngineInput]:
        for prompt in prompt_input if isinstance(prompt_input, list) else [prompt_input]:
            if not isinstance(prompt, str):
                break
            await self._refuse_far_too_long(prompt, request, options)
        prompts = await super().preprocess_completion(request, prompt_input, **options)
        self._refuse_without_room(prompts, options)
        if len(prompts) > 1:  # the engine checks each too, but the first has by then begun the stream
            for tokens in map(_tokens, prompts):
                if not tokens:
                    raise VLLMValidationError("A prompt cannot be empty.", parameter="prompt")
                self.renderer.validate_token_ids(tokens, parameter="prompt")
        return prompts

    async def _refuse_far_too_long(self, parts: object, request: Any, options: dict[str, Any]) -> None:
        """Tokenizing all that a body can hold takes a minute and gigabytes, so stop when the context is full."""
        limits = options.get("tok_params") or request.build_tok_params(self.model_config)
        context = limits.max_input_tokens
        if context is None:
            return
        # A prompt that is to be cut short is tokenized whole first, so it too needs a bound.
        most = context if limits.truncate_prompt_tokens is None else _LONGEST_CONTEXT
        text = "".join(_strings(parts))
        if len(text.encode()) <= most * _SUSPECT_BYTES_PER_TOKEN:  # not characters, which can be several tokens each
            return
        if estimate := await asyncio.to_thread(self._estimate_if_over, text, most):
            raise _too_long(f"about {estimate}", context)

    def _estimate_if_over(self, text: str, context: int) -> int | None:
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            stop = min(start + _SLICE_CHARACTERS, len(text))
            tokens += len(self.renderer.get_tokenizer().encode(text[start:stop], add_special_tokens=False))
            if tokens > 2 * context:  # with room to spare for what is counted here but not rendered
                return tokens * len(text) // stop
        return None

    def _refuse_without_room(self, prompts: list[EngineInput], options: dict[str, Any]) -> None:
        """vLLM lets a prompt of the context's exact length through, and then objects to a `max_tokens` of 0."""
        context = self.model_config.max_model_len
        only_counts = options.get("tok_params") is not None
        if not only_counts and any(len(_tokens(prompt)) == context for prompt in prompts):
            raise _too_long(str(context), context)


def _tokens(prompt: EngineInput) -> list[int]:
    return prompt["prompt_token_ids"] if prompt["type"] == "token" else []


def _too_long(tokens: str, context: int) -> VLLMValidationError:
    """In vLLM's own words for it, which the dialects look for."""
    return VLLMValidationError(
        f"This model's maximum context length is {context} tokens. However, your prompt contains {tokens} input "
        "tokens, which leaves no room for a reply. Please reduce the length of the input prompt.",
        parameter="input_tokens",
    )


def _call_texts(message: dict[str, Any]) -> list[str]:
    """A normalized call's arguments are in ASCII, in which other scripts would count several times over."""
    spellings = (call["function"]["arguments"] for call in message.get("tool_calls") or () if "function" in call)
    return [json.dumps(json.loads(text), ensure_ascii=False) if "\\u" in text else text for text in spellings]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
