"""One rank, as vLLM sees it. Every rank gets every call, and vLLM reads rank 0's answer."""

import faulthandler
import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from vllm import envs
from vllm.tasks import SupportedTask
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.drafter.release import release_drafter
from v41.checkpoint.release import open_or_release
from v41.checkpoint.watch import check_unchanged
from v41.checks.dummy.engine import DummyEngine, without_loops
from v41.checks.selftest.run import check_kernels
from v41.checks.selftest.tower import tower_problems
from v41.comm.group import join
from v41.engine.batching.step import ScheduledStep
from v41.engine.engine import Engine
from v41.engine.plan.shortage import naming_settings
from v41.engine.prefix.commands import SCRATCH_COMMANDS
from v41.engine.runner import Request, Runner, StepResult
from v41.errors import FaultError, InputError
from v41.memory.experts.profile import ProfileSaver, profile_path, read_profile
from v41.memory.experts.trace import TraceRecorder
from v41.ops.toolchain.driver import DriverLauncher, sleep_in_synchronize
from v41.plugin.common.liveness import Liveness
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.status import LoadingReporter, StatusFile
from v41.plugin.common.worker_config import WorkerConfig
from v41.plugin.core.cpus import renew_thread_pool, share_cpus
from v41.plugin.core.metrics import Metrics
from v41.plugin.core.sampling_fields import images_of, prompt_logprob_options, reply_logprob_options, sampling_options
from v41.plugin.core.step_output import step_of, step_output
from v41.plugin.core.step_timer import StepTimer
from v41.settings.switches import Switches

logger = logging.getLogger(__name__)


class Worker(WorkerBase):
    def __init__(self, **arguments: Any) -> None:
        renew_thread_pool()
        super().__init__(**arguments)
        self._config = WorkerConfig.model_validate(self.vllm_config.additional_config)
        self._folder = RunFolder(self._config.run_folder)
        self._folder.die_with_launcher()
        self._liveness = Liveness(self._folder.processes)
        self._liveness.register(f"Rank {self.rank}")
        self._timer = StepTimer(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, self._end_a_hang)
        self._resources = ExitStack()
        self._request_ids: dict[int, str] = {}  # by slot
        self._step = ScheduledStep()
        self._serving = False
        self._metrics = Metrics(self.rank)
        self._recorder: TraceRecorder | None = None
        self._saver: ProfileSaver | None = None  # rank 0 alone writes

    def init_device(self) -> None:
        with self._failures_end_the_server():
            world_size, spin_waits = self.parallel_config.world_size, Switches.from_envs(envs).spin_waits
            self._group = join(self.distributed_init_method, self.rank, world_size, self._config.device, spin_waits)
            self._resources.callback(self._group.close)
            share_cpus(self._group.device, world_size)
            if self._group.device.type == "cuda" and not spin_waits:
                sleep_in_synchronize(self._group.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with self._failures_end_the_server():
            self._checkpoint = open_or_release(self._config.model)
            table = self._checkpoint.engram_table.path
            self._files_in_use = [file for file in self._config.model_files if file.path == table and self.rank == 0]
            if self.rank == 0 and self._config.record_trace is not None:  # before loading, as it may be refused
                recorder = TraceRecorder(self._config.record_trace, self._checkpoint.geometry)
                self._recorder = self._resources.enter_context(closing(recorder))
            profile = profile_path(self._config.state_dir, self._checkpoint.geometry)
            self._engine = self._resources.enter_context(closing(self._load_engine(profile)))
            self._runner = Runner(self._engine, self._group, Switches.from_envs(envs).adaptive_verify)
            if self.rank == 0:
                self._folder.plan.write_text(self._engine.plan.model_dump_json())
                # A dummy's made-up routing would spoil the real model's profile.
                if self._config.state_is_writable and self._config.dummy_engram is None:
                    self._saver = ProfileSaver(profile, self._engine.experts.scores)
                    self._resources.callback(self._saver.save)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        with self._failures_end_the_server():
            self._engine.warm_up()
            check_unchanged(self._config.model_files)  # every rank has read its weights by now
            self._engine.experts.recorder = self._recorder  # only now, so that a trace has no warm-up in it
        freeze_gc_heap()  # or a full collection would stop a reply for a tenth of a second
        self._serving = True
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        """Runs a step. For a grammar it returns None, and vLLM calls `sample_tokens`, at the cost of a round trip."""
        with self._failures_end_the_server():
            self._step = step = step_of(scheduler_output)
            new = {request.req_id: request for request in scheduler_output.scheduled_new_reqs}
            for slot, request_id in step.admitted.items():
                self._request_ids[slot] = request_id
                self._runner.add(slot, self._request_of(new[request_id]))
            for slot, commands in step.commands.items():
                self._engine.apply(commands, slot)
            for slot in step.ended:
                del self._request_ids[slot]
                self._runner.remove(slot)
            if self._saver is not None and step.admitted:
                self._saver.request_started()
            if self._saver is not None and step.ended:
                self._saver.request_ended()
            if step.chunk is not None:
                return self._output({step.chunk.slot: self._runner.prefill(step.chunk)})
            if not step.round:
                return self._output({})
            return (
                None
                if scheduler_output.has_structured_output_requests
                else self._output(self._runner.decode(step.round, {}, step.ahead))
            )

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput:
        with self._failures_end_the_server():
            masks = {}
            if grammar_output is not None:
                slots = {request_id: slot for slot, request_id in self._request_ids.items()}
                ids = grammar_output.structured_output_request_ids
                tables = torch.tensor(grammar_output.grammar_bitmask).unflatten(0, (len(ids), -1))
                masks = {slots[request_id]: table for request_id, table in zip(ids, tables, strict=True)}
            return self._output(self._runner.decode(self._step.round, masks))

    def take_draft_token_ids(self) -> None:
        """Does nothing: the drafts travel with the step's result."""

    def probe_forward(self) -> str | None:
        """Runs one token for /health_generate. Returns the failure, or None if the model is healthy."""
        if self._request_ids:  # their steps show the model's health, and the probe's slot may be in use
            return None
        with self._failures_end_the_server():
            if self._config.cache is not None:
                self._engine.apply(SCRATCH_COMMANDS)
            self._runner.add(0, Request([self._checkpoint.bos_token_id]))
            failure = self._runner.decode({0: ()}, {})[0].failure
            self._runner.remove(0)
            self._metrics.publish(self._engine.counters())
            return None if failure is None else str(failure)

    def shutdown(self) -> None:
        self._liveness.unregister()
        self._resources.close()

    def get_supported_tasks(self) -> tuple[SupportedTask, ...]:
        return ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]  # vLLM insists on one

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return {}  # the engine holds the KV, so vLLM allocates and counts none

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """There is no KV cache of vLLM's to set up."""

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def synchronize_device(self) -> None:
        if self._group.device.type == "cuda":
            torch.cuda.synchronize(self._group.device)

    def _output(self, results: dict[int, StepResult]) -> ModelRunnerOutput:
        # All ranks have read this step's Engram rows, and its result has yet to be answered or stored.
        check_unchanged(self._files_in_use)
        counters = self._engine.counters()
        self._metrics.publish(counters)
        by_id = {self._request_ids[slot]: result for slot, result in results.items()}
        for request_id, result in by_id.items():
            if result.failure is not None:
                logger.warning("Request %s failed. %s", request_id, result.failure)
        return step_output(by_id, counters)

    def _load_engine(self, profile: Path) -> Engine:
        config, checkpoint, geometry = self._config, self._checkpoint, self._checkpoint.geometry
        drafter = None
        if config.draft == "auto":
            drafter = release_drafter(geometry)
        elif config.draft is not None:
            drafter = open_drafter(config.draft, geometry, checkpoint.vocabulary)
        load: Callable[..., Engine]
        if config.dummy_engram is None:
            load = partial(Engine.load, profile=read_profile(profile, geometry, quiet=self.rank != 0))
        else:
            load = partial(DummyEngine, engram=config.dummy_engram)
        return load(
            checkpoint,
            self._group,
            config.plan,
            Switches.from_envs(envs),
            pool=config.pool,
            drafter=drafter,
            tower=None if config.vision is None else config.vision.tower,
            launcher=self._checked_launcher() if self._group.device.type == "cuda" else None,
            progress=LoadingReporter(StatusFile(self._folder.status)) if self.rank == 0 else None,
        )

    def _checked_launcher(self) -> DriverLauncher:
        launcher = DriverLauncher(self._group.device)
        report = check_kernels(launcher, Switches.from_envs(envs).cublas)
        if self._config.vision is not None and (problems := tower_problems(launcher.device, quick=True)):
            raise FaultError(
                f"The vision tower fails on {report.card}: {problems[0]}. --mmproj none serves text alone."
            )
        if self.rank == 0:
            logger.info("%d kernel checks passed on %s in %.1f s", report.passed, report.card, report.seconds)
        return launcher

    def _request_of(self, new: NewRequestData) -> Request:
        params, prompt = new.sampling_params, new.prompt_token_ids
        assert params is not None and prompt is not None  # the platform refuses all else
        sampling = sampling_options(params, self.vllm_config.reasoning_config)
        return Request(
            prompt=prompt,
            sampling=sampling if self._config.dummy_engram is None else without_loops(sampling),
            logprobs=reply_logprob_options(params, self.vocab_size),
            prompt_logprobs=prompt_logprob_options(params, self.vocab_size),
            images=images_of(params),
        )

    @contextmanager
    def _failures_end_the_server(self) -> Iterator[None]:
        """Ends the server on any exception. vLLM only logs one on ranks other than 0, and the rest would hang."""
        try:
            with self._timer.step() if self._serving else nullcontext(), naming_settings(self._config.plan):
                yield
        except Exception as error:
            self._end_with(error)

    def _end_a_hang(self) -> NoReturn:
        faulthandler.dump_traceback()
        self._end_with(
            FaultError(
                f"A step has taken {self._timer.seconds:g} s, which counts as a hang. The log above "
                f"shows where rank {self.rank} was. VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS sets this limit."
            )
        )

    def _end_with(self, error: Exception) -> NoReturn:
        try:
            self._report(error)
            self._liveness.unregister()
            # At start-up the launcher kills us all in a moment. If we died first, vLLM would bury its message.
            while not self._serving:
                signal.pause()
        except OSError:  # the temporary folder is full
            logger.error("Rank %d failed: %s", self.rank, error)
        finally:
            os._exit(1)

    def _report(self, error: Exception) -> None:
        if isinstance(error, InputError | FaultError):
            self._folder.report_failure(error)
            return
        if self._folder.reported_failure() is None:  # otherwise this error only follows from another rank's
            logger.error("Rank %d failed.", self.rank, exc_info=error)
        gist = str(error).partition("\n")[0]  # torch follows a CUDA error with lines of general advice
        self._folder.report_failure(FaultError(f"Rank {self.rank} failed: {type(error).__name__}: {gist}"))
