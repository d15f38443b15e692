"""vLLM's scheduler, for a model whose KV it does not hold. It owns the prefix cache and the status."""

import time
from collections.abc import Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutputs
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from v41.engine.plan.planner import Plan
from v41.engine.plan.shortage import naming_settings
from v41.engine.prefix.cache import Lookup, Prompt
from v41.engine.prefix.commands import CacheCommands
from v41.errors import FaultError
from v41.plugin.common.liveness import Liveness
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.status import StatusFile
from v41.plugin.common.worker_config import WorkerConfig
from v41.plugin.compat.border import overrides, require
from v41.plugin.core.cpus import renew_thread_pool
from v41.plugin.core.idle_timer import IdleTimer
from v41.plugin.core.status_board import StatusBoard
from v41.plugin.core.step_output import StepOutput, attach_commands

_NO_CACHE = Lookup(0, "the prefix cache is off")


class Scheduler(VllmScheduler):
    """Runs one request at a time. With no KV to allocate, vLLM admits each one that it looks up, and preempts none."""

    def __init__(self, vllm_config: VllmConfig, **arguments: Any) -> None:
        renew_thread_pool()
        # vLLM has just switched this off, as it does for any model that declares no KV layers.
        vllm_config.scheduler_config.enable_chunked_prefill = True
        super().__init__(vllm_config=vllm_config, **arguments)
        require(self, "max_num_active_reqs", "num_spec_tokens", "grammar_compile_error_reqs")
        config = WorkerConfig.model_validate(vllm_config.additional_config)
        folder = RunFolder(config.run_folder)
        self._liveness = Liveness(folder.processes)
        self._liveness.register("The scheduler")
        plan = Plan.model_validate_json(folder.plan.read_bytes())
        try:
            with naming_settings(plan):
                self._cache = config.open_prefix_cache(plan.pool)
        except FaultError as fault:
            folder.report_failure(fault)
            raise
        self._board = StatusBoard(
            StatusFile(folder.status),
            plan.resident_expert_fraction,
            self._cache.usage() if self._cache else None,
            drafting=config.draft is not None,
        )
        self._current: Request | None = None
        self._stop = 0  # the position at which the current request's latest step ends
        self._sound = True
        self._prompts: dict[str, Prompt] = {}  # the queued requests' prompts, in order
        self._closing: CacheCommands | None = None  # the cache's pending commands for a request that has ended
        self._idle_timer = IdleTimer(self._refresh_cache)

    def add_request(self, request: Request) -> None:
        self._idle_timer.pause()
        grammar = request.structured_output_request
        if grammar is not None and grammar.reasoning_parser_kwargs is None:
            # A plain completion. vLLM would take it to be thinking, and hold the grammar back until a </think> that
            # never comes. With this, it does so only if the prompt ends inside a thinking block.
            grammar.reasoning_parser_kwargs = {"chat_template_kwargs": {"thinking": False}}
        super().add_request(request)
        arrival = time.monotonic() - max(time.time() - request.arrival_time, 0)  # it may have waited out a step
        for event in request.events:
            if event.type == EngineCoreEventType.QUEUED:  # vLLM's own figures of the queue count from it
                event.timestamp = arrival
        self._board.queued(request.request_id, request.num_prompt_tokens, arrival)
        if self._cache is not None:
            self._prompts[request.request_id] = Prompt.of(request.prefill_token_ids, request.cache_salt)

    def finish_requests(self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus) -> list[Request]:
        """Drops requests from the queue. A step may be running, so `_notice_end` handles the current request."""
        finished = super().finish_requests(request_ids, finished_status)
        for request in finished:
            self._prompts.pop(request.request_id, None)
            self._board.left_queue(request.request_id, str(request.get_finished_reason()))
        return finished

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self._idle_timer.pause()
        self._notice_end()
        limits = self.max_num_active_reqs, self.num_spec_tokens
        # Otherwise vLLM would pad a request that has one token left with five drafts of -1, and count them rejected.
        self.num_spec_tokens = 0
        if self._closing is not None:  # the next request may resume from the snapshot that this step saves
            self.max_num_active_reqs = 0
        output = super().schedule(throttle_prefills)
        self.max_num_active_reqs, self.num_spec_tokens = limits
        if self._closing is not None:
            attach_commands(output, self._closing)
        elif self._current is not None:
            self._stop = self._current.num_computed_tokens
            if self._cache is not None:
                attach_commands(output, self._cache.before_step(self._stop, self._following()))
        return output

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        """Also refreshes the status: vLLM calls this once the workers have the step, so they need not wait for it."""
        self._board.refresh()
        return super().get_grammar_bitmask(scheduler_output)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if isinstance(model_runner_output, StepOutput):
            self._take_step(scheduler_output, model_runner_output)
        elif self._cache is not None and self._closing is not None:
            self._closing = None
            self._cache.after_step()
            self._board.cache_changed(self._cache.usage())
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if isinstance(model_runner_output, StepOutput):
            self.update_draft_token_ids(DraftTokenIds(model_runner_output.req_ids, [model_runner_output.drafts]))
        self._notice_end()
        if not self.requests and self._closing is None:
            self._idle_timer.resume()
        return outputs

    def shutdown(self) -> None:
        self._liveness.unregister()
        self._idle_timer.stop()
        if self._cache is not None:
            self._cache.close()
        super().shutdown()

    @overrides(VllmScheduler)
    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        assert self._current is None
        self._current, self._sound = request, True
        self._board.started(request.request_id)
        lookup = _NO_CACHE
        if self._cache is not None:
            reuse = request.prefix_cache_hit_limit is None
            lookup = self._cache.begin(self._prompts.pop(request.request_id), reuse=reuse)
            if reuse and (stats := self.kv_cache_manager.prefix_cache_stats) is not None:
                sources = {CacheHitSource.DISK: lookup.cached_tokens} if lookup.from_disk else None
                stats.record(request.num_tokens, lookup.cached_tokens, preempted=False, hits_by_source=sources)
        self._board.looked_up(request.request_id, lookup, self._cache.usage() if self._cache else None)
        return self.kv_cache_manager.empty_kv_cache_blocks, lookup.cached_tokens, 0, False

    def _take_step(self, scheduled: SchedulerOutput, output: StepOutput) -> None:
        # Despite its name, this is vLLM's one way to end a single request with a message for its client.
        self.grammar_compile_error_reqs.update(output.failures)
        self._sound = output.sound
        if self._cache is not None:
            self._cache.after_step()
        drafted = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
        sampled = sum(map(len, output.sampled_token_ids))
        self._board.stepped(output.req_ids[0], self._stop, drafted, sampled, output.counters)

    def _notice_end(self) -> None:
        request = self._current
        if request is None or not request.is_finished():
            return
        self._current = None
        if self._cache is not None:
            self._closing = self._cache.end(request.all_token_ids, self._following(), sound=self._sound)
        self._board.ended(request.request_id, str(request.get_finished_reason()), request.num_output_tokens)

    def _refresh_cache(self) -> None:
        if self._cache is not None:
            self._cache.refresh()
            self._board.cache_changed(self._cache.usage())

    def _following(self) -> Prompt | None:
        return next(iter(self._prompts.values()), None)
