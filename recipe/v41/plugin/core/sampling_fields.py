"""vLLM's SamplingParams in our terms. vLLM accepts every field and samples nothing, so each is read or refused here.

The exceptions are those that act outside the worker, such as `stop` and `n`. A test accounts for every field.
"""

from collections.abc import Iterable

from vllm.config.reasoning import ReasoningConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams

from v41.engine.sampling.logprobs import LogprobOptions
from v41.engine.sampling.options import RequiredAnswer, SamplingOptions, ThinkingBudget
from v41.model.image import Grid, ImageSpan

_REFUSED = {
    "watermarking": "v41 does not watermark",
    "extra_args": "v41 takes no vllm_xargs, kv_transfer_params or ec_transfer_params",
    "routed_experts_prompt_start": "v41 does not return routed experts",
    "prompt_logprob_token_ids": "use prompt_logprobs",
    "prompt_logprob_start": "prompt_logprobs scores the whole prompt",
    "trace_decode_token_ids": "v41 does not replay traces",
}
"""With the reason that the client is given."""

_SERVER_WIDE_GRAMMAR_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")

MAX_LOGPROB_ENTRIES = 1 << 22
"""For one request. The API server makes Python objects of them, at some hundreds of bytes each."""

OPENAI_MAX_TOP_LOGPROBS = 20
_REQUIRED_ANSWER = "v41_required_answer"
_IMAGES = "v41_images"
_WHOLE_VOCABULARY = -1
_LARGEST_COUNT = 2**63 - 1  # vLLM leaves some counts unbounded, but cannot send a larger one to the workers
_REPETITION_PENALTY_LIMIT = 1e20  # beyond it, and below its inverse, a logit can leave FP32's range


def check_request(inputs: EngineInput, params: SamplingParams | PoolingParams, vocab_size: int) -> None:
    """Raise what vLLM turns into a 400. It has already checked ranges and token ids."""
    if inputs["type"] != "token" or not isinstance(params, SamplingParams):
        raise VLLMValidationError("v41 generates text from a prompt of text or token ids, and nothing else.")
    for name, reason in _REFUSED.items():
        if _is_set(getattr(params, name)):
            raise VLLMValidationError(f"{name} is not supported: {reason}.", parameter=name)
    if not 1 / _REPETITION_PENALTY_LIMIT <= params.repetition_penalty <= _REPETITION_PENALTY_LIMIT:
        raise VLLMValidationError(
            f"repetition_penalty must be from {1 / _REPETITION_PENALTY_LIMIT} to {_REPETITION_PENALTY_LIMIT}.",
            parameter="repetition_penalty",
            value=params.repetition_penalty,
        )
    for name in ("top_k", "thinking_token_budget"):
        if (getattr(params, name) or 0) > _LARGEST_COUNT:
            raise VLLMValidationError(f"{name} must be at most {_LARGEST_COUNT}.", parameter=name)
    _check_logprob_volume(params, len(inputs["prompt_token_ids"]), vocab_size)


def check_grammar_options(params: SamplingParams) -> None:
    for name in _SERVER_WIDE_GRAMMAR_OPTIONS:
        if params.structured_outputs is not None and getattr(params.structured_outputs, name):
            raise VLLMValidationError(
                f"structured_outputs.{name} is not supported: vLLM's grammars take their options from the server's "
                "--structured-outputs-config, not from a request.",
                parameter="structured_outputs",
            )


def require_an_answer(params: SamplingParams, end_of_thinking: int, end_of_turn: int) -> None:
    """Sets `SamplingOptions.required_answer`. Call it after `check_request`, which lets no client set `extra_args`."""
    params.extra_args = (params.extra_args or {}) | {_REQUIRED_ANSWER: [end_of_thinking, end_of_turn]}


class Unprinted(bytes):
    """A user's pixels. When a step fails, vLLM logs the sampling parameters in which they travel."""

    def __repr__(self) -> str:
        return f"<{len(self)} bytes>"


def attach_images(params: SamplingParams, images: Iterable[ImageSpan]) -> None:
    """A prompt's images travel here, as vLLM's own way needs its own processor. Call it after `check_request`."""
    if fields := [[image.start, *image.grid, image.key, image.packed] for image in images]:
        params.extra_args = (params.extra_args or {}) | {_IMAGES: fields}


def images_of(params: SamplingParams) -> list[ImageSpan]:
    fields = (params.extra_args or {}).get(_IMAGES, ())
    return [ImageSpan(start, Grid(rows, columns), key, packed) for start, rows, columns, key, packed in fields]


def sampling_options(params: SamplingParams, reasoning: ReasoningConfig | None) -> SamplingOptions:
    markers = (params.extra_args or {}).get(_REQUIRED_ANSWER)
    return SamplingOptions(
        temperature=params.temperature,
        top_k=max(params.top_k, 0),
        top_p=params.top_p,
        min_p=params.min_p,
        seed=params.seed,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias or {},
        allowed_tokens=None if params.allowed_token_ids is None else tuple(params.allowed_token_ids),
        bad_words=tuple(tuple(word) for word in params.bad_words_token_ids or ()),
        min_tokens=params.min_tokens,
        stop_tokens=tuple(params.all_stop_token_ids),
        thinking_budget=_thinking_budget(params.thinking_token_budget, reasoning),
        required_answer=RequiredAnswer(*markers) if markers else None,
    )


def reply_logprob_options(params: SamplingParams, vocab_size: int) -> LogprobOptions | None:
    if params.logprob_token_ids:
        return LogprobOptions(tokens=tuple(params.logprob_token_ids))
    return _top_logprobs(params.logprobs, vocab_size)


def prompt_logprob_options(params: SamplingParams, vocab_size: int) -> LogprobOptions | None:
    return _top_logprobs(params.prompt_logprobs, vocab_size)


def _is_set(value: object) -> bool:
    return bool(value) if value is None or isinstance(value, int | dict) else True


def _top_logprobs(count: int | None, vocab_size: int) -> LogprobOptions | None:
    if count is None:
        return None
    return LogprobOptions(top=vocab_size if count == _WHOLE_VOCABULARY else count)


def _thinking_budget(tokens: int | None, reasoning: ReasoningConfig | None) -> ThinkingBudget | None:
    if tokens is None:
        return None
    # vLLM refuses a budget when it has no markers, and DeepSeek's are one token each.
    assert reasoning and reasoning.reasoning_start_token_ids and reasoning.reasoning_end_token_ids
    (start,), (end,) = reasoning.reasoning_start_token_ids, reasoning.reasoning_end_token_ids
    return ThinkingBudget(tokens, start, end)


def _check_logprob_volume(params: SamplingParams, prompt_length: int, vocab_size: int) -> None:
    entries = 0
    if prompt := prompt_logprob_options(params, vocab_size):
        entries += prompt_length * prompt.top
    reply = reply_logprob_options(params, vocab_size)
    # A chat's max_tokens defaults to the whole context, so what OpenAI's own API allows is not counted.
    if reply and reply.top > OPENAI_MAX_TOP_LOGPROBS:
        entries += (params.max_tokens or MAX_LOGPROB_ENTRIES) * reply.top
    if entries * params.n > MAX_LOGPROB_ENTRIES:
        raise VLLMValidationError(
            f"This request could return {entries * params.n} log-probabilities, and the limit is "
            f"{MAX_LOGPROB_ENTRIES}. Lower logprobs, prompt_logprobs, max_tokens or n, or shorten the prompt.",
            parameter="logprobs",
        )
