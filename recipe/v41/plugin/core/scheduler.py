"""Joins the batcher to vLLM's scheduler, which keeps the requests, their grammars and stops, and the metrics."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutputs
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from v41.engine.batching.batcher import Batcher, Job
from v41.engine.plan.planner import Plan
from v41.engine.plan.shortage import naming_settings
from v41.engine.prefix.reuse import Prompt
from v41.errors import FaultError
from v41.plugin.common.liveness import Liveness
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.status import StatusFile
from v41.plugin.common.worker_config import WorkerConfig
from v41.plugin.compat.border import require
from v41.plugin.core.cpus import renew_thread_pool
from v41.plugin.core.idle_timer import IdleTimer
from v41.plugin.core.sampling_fields import Unprinted, attach_images, images_of
from v41.plugin.core.status_board import Progress, StatusBoard
from v41.plugin.core.step_output import StepOutput, attach_step, step_of


class Scheduler(VllmScheduler):
    """Owns the batcher, the prefix cache and the status. vLLM's own `schedule` would cut chunks by the load."""

    def __init__(self, vllm_config: VllmConfig, **arguments: Any) -> None:
        renew_thread_pool()
        super().__init__(vllm_config=vllm_config, **arguments)
        require(self, "_handle_blocked_waiting_request", "_update_after_schedule", "grammar_compile_error_reqs")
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
        self._batcher = Batcher(plan.sequences, plan.chunk, plan.overtaking_tokens, plan.max_model_len, self._cache)
        self._user_token = config.cache.user_token if config.cache else None
        self._compiling: list[Request] = []  # they join the batcher's queue once their grammars are ready
        self._jobs: dict[Request, Job] = {}
        self._running: dict[Job, Request] = {}  # vLLM forgets a request as soon as it ends
        self._step_began = 0.0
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
        self._compiling.append(request)

    def finish_requests(self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus) -> list[Request]:
        """Drops requests from the queue. A step may be running, so `_notice_ends` handles those that have a slot."""
        finished = super().finish_requests(request_ids, finished_status)
        for request in finished:
            if request not in self._jobs:
                self._compiling.remove(request)
            elif self._jobs[request].lookup is None:
                self._batcher.end(self._jobs.pop(request))
            self._board.left_queue(request.request_id, str(request.get_finished_reason()))
        return finished

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self._idle_timer.pause()
        self._notice_ends()
        self._queue_ready_requests()
        step, output = self._batcher.next_step(), SchedulerOutput.make_empty()
        attach_step(output, step)
        output.scheduled_new_reqs = [self._start(self.requests[request_id]) for request_id in step.admitted.values()]
        if step.chunk is not None:
            self._schedule_positions(output, step.chunk.slot, range(step.chunk.start, step.chunk.stop))
        for slot, drafts in step.round.items():
            job = self._batcher.running[slot]
            self._schedule_positions(output, slot, range(len(job.tokens) - 1, len(job.tokens) + len(drafts)))
            if drafts:
                output.scheduled_spec_decode_tokens[job.id] = drafts
        output.finished_req_ids = self.finished_req_ids
        self._update_after_schedule(output)
        self._step_began = time.monotonic()
        return output

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        """Also refreshes the status: vLLM calls this once the workers have the step, so they need not wait for it."""
        self._board.refresh()
        return super().get_grammar_bitmask(scheduler_output)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        assert isinstance(model_runner_output, StepOutput)
        self._take_step(scheduler_output, model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self.update_draft_token_ids(DraftTokenIds(model_runner_output.req_ids, model_runner_output.drafts))
        for request in self.running:
            if request.spec_token_ids:  # as far as its grammar allows them
                self._jobs[request].drafts, request.spec_token_ids = request.spec_token_ids, []
        self._notice_ends()
        if not self.has_requests():
            self._idle_timer.resume()
        return outputs

    def shutdown(self) -> None:
        self._liveness.unregister()
        self._idle_timer.stop()
        if self._cache is not None:
            self._cache.close()
        super().shutdown()

    def _queue_ready_requests(self) -> None:
        for request in [request for request in self._compiling if self._handle_blocked_waiting_request(request)]:
            self._compiling.remove(request)
            self.deferred_waiting.discard(request)
            assert request.sampling_params is not None
            reuse, images = request.prefix_cache_hit_limit is None, images_of(request.sampling_params)
            prompt = Prompt.of(
                request.prefill_token_ids, request.cache_salt, self._user_token, reuse=reuse, images=images
            )
            self._jobs[request] = Job(
                request.request_id,
                request.all_token_ids,
                prompt,
                request.priority,
                most_tokens=request.num_prompt_tokens + request.max_tokens,
                has_grammar=request.use_structured_output,
            )
            self._batcher.add(self._jobs[request])

    def _start(self, request: Request) -> NewRequestData:
        """Tells vLLM that the batcher has given `request` a slot."""
        job = self._jobs[request]
        assert job.lookup is not None
        cached = request.num_computed_tokens = job.lookup.cached_tokens
        self.waiting.remove_request(request)
        self.running.append(request)
        self._running[job] = request
        request.status = RequestStatus.RUNNING
        if request.prefill_stats is not None:
            request.prefill_stats.set(request.num_prompt_tokens, cached, num_external_cached_tokens=0)
        if self._cache is not None and job.prompt.reuse and (stats := self.kv_cache_manager.prefix_cache_stats):
            sources = {CacheHitSource.DISK: cached} if job.lookup.from_disk else None
            stats.record(request.num_tokens, cached, preempted=False, hits_by_source=sources)
        params = request.sampling_params
        assert params is not None
        # The ranks need no patches of an image that the cache has taken them past.
        images = [
            replace(each, packed=Unprinted(each.packed if each.stop > cached else b"")) for each in images_of(params)
        ]
        attach_images(params, images)
        return NewRequestData.from_request(request, (), prefill_token_ids=[])

    def _schedule_positions(self, output: SchedulerOutput, slot: int, positions: range) -> None:
        """vLLM takes every step's tokens for computed, so each time slice of a chunk begins at its start."""
        job = self._batcher.running[slot]
        request = self._running[job]
        if self._board.is_queued(job.id):  # a request that has a slot still waits until its first step
            assert job.lookup is not None
            self._board.started(job.id, job.lookup, self._cache.usage() if self._cache else None)
            if self.collect_stats:
                request.record_event(EngineCoreEventType.SCHEDULED)
        request.num_computed_tokens = positions.start
        output.num_scheduled_tokens[job.id] = len(positions)
        output.total_num_scheduled_tokens += len(positions)

    def _take_step(self, scheduled: SchedulerOutput, output: StepOutput) -> None:
        step = step_of(scheduled)
        self._batcher.step_done(step, time.monotonic() - self._step_began, paused=output.paused)
        # Despite its name, this is vLLM's one way to end a single request with a message for its client.
        self.grammar_compile_error_reqs.update(output.failures)
        jobs = {job.id: job for job in self._batcher.running.values()}
        progress = []
        for request_id, sampled in zip(output.req_ids, output.sampled_token_ids, strict=True):
            job = jobs[request_id]
            job.sound = request_id not in output.unsound
            computed = len(job.tokens) if step.round else job.computed
            progress.append(Progress(request_id, computed, len(step.round.get(job.slot, ())), len(sampled)))
        self._board.stepped(progress, output.counters)
        if step.ended and self._cache is not None:
            self._board.cache_changed(self._cache.usage())

    def _notice_ends(self) -> None:
        for job, request in list(self._running.items()):
            if request.is_finished():
                del self._running[job], self._jobs[request]
                self._batcher.end(job)
                self._board.ended(job.id, str(request.get_finished_reason()), request.num_output_tokens)

    def _refresh_cache(self) -> None:
        if self._cache is not None:
            self._cache.refresh()
            self._board.cache_changed(self._cache.usage())
