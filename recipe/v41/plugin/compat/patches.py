"""Every change that v41 makes to vLLM while it runs. Each says when it can go."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, cast

from fastapi.routing import APIRoute
from starlette.datastructures import State
from transformers import TokenizersBackend
from vllm.distributed.device_communicators import shm_broadcast
from vllm.tokenizers import deepseek_v41_encoding
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.metrics.stats import SchedulerStats

from v41.plugin.api.arrivals import RequestQueue
from v41.plugin.api.chat.parser import ReplyParser
from v41.plugin.api.chat.renderer import Renderer
from v41.plugin.api.chat.spelling_file import SpellingFile
from v41.plugin.api.chat.spellings import Spellings
from v41.plugin.api.chat.stop_strings import CallSparingDetokenizer
from v41.plugin.api.fail_fast import fail_fast
from v41.plugin.api.handler import report_admission
from v41.plugin.common.worker_config import WorkerConfig
from v41.plugin.compat.border import patch, require

_find_last_user_index: Callable[[list[dict[str, Any]]], int] = deepseek_v41_encoding.find_last_user_index

_CPU_NAP_SECONDS = 0.002  # a step on a CPU takes a hundred milliseconds
_GPU_NAP_SECONDS = 1e-4


def nap_instead_of_spinning(on_gpus: bool) -> None:
    """vLLM's processes spin while they wait for each other. A model on the CPU, or a small host, needs those cores.

    Can go when vLLM has a setting for how long the readers of its queues spin.
    """
    patch(shm_broadcast, "sched_yield", partial(time.sleep, _GPU_NAP_SECONDS if on_gpus else _CPU_NAP_SECONDS))


def patch_figures(engine: AsyncLLM, queue: RequestQueue) -> None:
    """Can go when vLLM counts a request from its arrival, and takes the sources of its own cache's hits."""
    assign_id, prometheus = engine.input_processor.assign_request_id, queue.prometheus

    def assign_request_id(request: EngineCoreRequest) -> None:
        assign_id(request)
        queue.hand_over(request)

    patch(engine.input_processor, "assign_request_id", assign_request_id)
    if prometheus is None:
        return

    def record(stats: SchedulerStats | None, *arguments: Any, engine_idx: int = 0, **options: Any) -> None:
        if stats is not None:
            cache = stats.prefix_cache_stats
            if from_disk := cache.hits_by_source.get(CacheHitSource.DISK):  # vLLM would count them as the device's
                labels = *prometheus.per_engine_labelvalues[engine_idx], CacheHitSource.DISK.value
                prometheus.counter_prompt_tokens_cached_by_source.labels(*labels).inc(from_disk)
                prometheus.counter_prefix_cache_hits[engine_idx].inc(from_disk)  # type: ignore[union-attr]
                cache = replace(cache, hits=cache.hits - from_disk)
            waiting = max(queue.count() - stats.num_running_reqs, 0)
            stats = replace(stats, prefix_cache_stats=cache, num_waiting_reqs=waiting, num_skipped_waiting_reqs=0)
        type(prometheus).record(prometheus, stats, *arguments, engine_idx=engine_idx, **options)  # type: ignore[misc]

    patch(prometheus, "record", record)


def patch_server(state: State) -> None:
    config = WorkerConfig.model_validate(state.vllm_config.additional_config)
    spellings = Spellings(SpellingFile(config.state_dir) if config.cache and config.cache.disk else None)
    _use_our_renderer(state, spellings)
    _use_our_parser(state, spellings)
    _watch_admissions(state.engine_client)
    _keep_stop_strings_out_of_calls(state.engine_client.output_processor)
    _let_responses_fail(state)
    make_encoder_linear()


def patch_route(route: APIRoute) -> None:
    """Can go when vLLM marks all the lists of its requests `FailFast`."""
    for replacement in fail_fast(route):
        patch(*replacement)


def _use_our_renderer(state: State, spellings: Spellings) -> None:
    """Can go when vLLM has a hook for a conversation before it is rendered. Every route shares this one object."""
    require(state.online_renderer, "preprocess_chat", "preprocess_completion")
    patch(state.online_renderer, "__class__", Renderer)
    state.online_renderer.spellings = spellings


def _use_our_parser(state: State, spellings: Spellings) -> None:
    """Can go when vLLM takes a plugin for a whole parser, and not only for its reasoning half and its tool half."""
    shared = {"spellings": spellings, "tool_strict_level": state.online_renderer.parser.tool_strict_level}
    parser = type(ReplyParser.__name__, (ReplyParser,), shared)
    patch(state.online_renderer, "parser", parser)
    patch(state.openai_serving_responses, "parser", parser)
    patch(state.openai_serving_chat, "parser_cls", parser)
    patch(state.anthropic_serving_messages, "parser_cls", parser)


def _watch_admissions(engine: AsyncLLM) -> None:
    """Can go when vLLM checks a streamed request before it answers 200, and keeps thinking free of the grammar when
    `include_reasoning` is off.
    """

    async def add_request(*arguments: Any, reasoning_ended: bool | None = None, **options: Any) -> Any:
        # Told nothing, the engine looks whether the prompt ends inside thinking.
        collector = await type(engine).add_request(engine, *arguments, **options)
        report_admission(is_thinking=not reasoning_ended)
        return collector

    patch(engine, "add_request", add_request)


def _keep_stop_strings_out_of_calls(outputs: OutputProcessor) -> None:
    """Can go when vLLM looks for stop strings only outside tool calls."""
    tokenizer = cast(TokenizersBackend, outputs.tokenizer)

    def add_request(request: EngineCoreRequest, *arguments: Any, **options: Any) -> None:
        type(outputs).add_request(outputs, request, *arguments, **options)
        is_chat = request.reasoning_parser_kwargs is not None
        if is_chat and request.sampling_params is not None and request.sampling_params.stop:
            patch(outputs.request_states[request.request_id], "detokenizer", CallSparingDetokenizer(tokenizer, request))

    patch(outputs, "add_request", add_request)


def _let_responses_fail(state: State) -> None:
    """Can go when vLLM ends a failed Responses stream with an event. It now trips over its own, and hides the cause."""

    def raise_again(error: Exception) -> NoReturn:
        raise error

    patch(state.openai_serving_responses, "_convert_generation_error_to_streaming_response", raise_again)


def make_encoder_linear() -> None:
    """Can go when the encoder looks for the user's last message once, and not once for each message. After one
    instruction and thousands of tool calls, that search takes most of a request's time.
    """
    latest: tuple[list[dict[str, Any]], int] = ([], -1)

    def find_last_user_index(messages: list[dict[str, Any]]) -> int:
        nonlocal latest
        found = latest
        if found[0] is not messages:
            found = latest = messages, _find_last_user_index(messages)
        return found[1]

    patch(deepseek_v41_encoding, "find_last_user_index", find_last_user_index)
