"""`v41 serve`: starts vLLM's API server as a child, watches it, and cleans up after it.

vLLM exits 0 after a worker has died, cannot be interrupted cleanly while it loads, and buries a worker's error under
tracebacks. So this process stays outside it and never imports it. It owns the port, the temporary folder, the signals
and the exit code.
"""

import json
import logging
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import FrameType

from setproctitle import setproctitle

from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.projector import open_projector
from v41.checkpoint.release import open_or_release
from v41.checkpoint.watch import WatchedFile, check_unchanged
from v41.checks.dummy.engine import engram_buckets
from v41.checks.dummy.weights import engram_stand_in
from v41.engine.backend import prepare_backend
from v41.engine.plan.planner import Plan
from v41.engine.plan.shortage import naming_settings
from v41.errors import FaultError
from v41.memory.host_buffer import shared_pool
from v41.plugin.common.access import Access
from v41.plugin.common.connections import raise_descriptor_limit
from v41.plugin.common.handover import Handover
from v41.plugin.common.liveness import Liveness
from v41.plugin.common.process_tree import ProcessTree
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.vllm_flags import CLOSE_SECONDS, DRAIN_SECONDS, check_user_flags, flag_names
from v41.plugin.common.worker_config import WorkerConfig
from v41.plugin.launcher.cache_config import cache_config
from v41.plugin.launcher.description import describe_server
from v41.plugin.launcher.environment import server_environment
from v41.plugin.launcher.loading_server import LoadingServer
from v41.plugin.launcher.model_folder import write_model_folder
from v41.plugin.launcher.preflight import (
    check_shared_memory,
    claim_state_folder,
    is_listening,
    reserve_port,
)
from v41.plugin.launcher.vision_config import vision_config
from v41.settings.network import check_exposure, is_loopback
from v41.settings.serve import ServeSettings, model_names

logger = logging.getLogger(__name__)


_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.1
# The time that the server gets to end open streams and finish its files, before everything is killed.
_STOP_GRACE_SECONDS = DRAIN_SECONDS + CLOSE_SECONDS + 5
_FAULT_GRACE_SECONDS = 8

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TRIAL_TOKENS = 64
_DUMMY_NOTE = "Its weights are random, so its text is nonsense. `v41 validate ttft decode turns` measures its speed.\n"


class _Stop(BaseException):
    """A signal has asked the server to stop."""


def serve(settings: ServeSettings, plan: Plan) -> int:
    """Serve until a signal says to stop, then return 0. Any other end raises InputError or FaultError."""
    check_user_flags(settings.vllm_args)
    check_shared_memory(settings.tp, settings.device)
    if settings.api_key is not None:
        setproctitle(f"v41 serve --port {settings.port}")  # the key may be on our own command line
    with (
        suppress(_Stop),
        _signals_raise_stop(),
        reserve_port(settings.host, settings.port) as listener,
        claim_state_folder(settings.state_dir) as state_is_writable,
    ):
        address = listener.getsockname()[0]
        check_exposure(address, has_key=settings.api_key is not None, no_api_key=settings.no_api_key)
        access = Access.of(settings, is_loopback(address))
        if settings.no_api_key and not access.is_loopback:
            logger.warning("With --no-api-key, anyone who can reach %s can use this server.", settings.host)
        logger.info("Memory plan: %s.", plan.summary())
        checkpoint, drafter = open_or_release(settings.model), None
        if isinstance(settings.draft, Path):
            drafter = open_drafter(settings.draft, checkpoint.geometry, checkpoint.vocabulary)
        projector = open_projector(settings.mmproj, checkpoint) if isinstance(settings.mmproj, Path) else None
        paths = (
            () if settings.dummy else [path for part in (checkpoint, drafter, projector) if part for path in part.files]
        )
        model_files = [WatchedFile.of(path) for path in paths]
        prepare_backend(settings.device)
        stand_in = engram_stand_in(checkpoint, settings.state_dir, engram_buckets(checkpoint))
        with (
            naming_settings(plan),
            RunFolder.create() as folder,
            shared_pool(plan.pool.nbytes) as pool,
            stand_in if settings.dummy else nullcontext() as dummy_engram,
            vision_config(settings, checkpoint, projector) as vision,
        ):
            write_model_folder(checkpoint, folder.model)
            folder.description.write_bytes(describe_server(settings, checkpoint).model_dump_json().encode())
            logger.info("Starting the server: phase %d, TP %d on %s.", settings.phase, settings.tp, settings.device)
            worker = WorkerConfig(
                model=settings.model,
                draft=settings.draft,
                vision=vision,
                dummy_engram=dummy_engram,
                device=settings.device,
                plan=plan,
                pool=pool,
                cache=cache_config(settings, plan, checkpoint, drafter, state_is_writable),
                model_files=model_files,
                state_dir=settings.state_dir,
                state_is_writable=state_is_writable,
                record_trace=settings.record_trace,
                run_folder=folder.path,
            )
            _run(settings, worker, folder, listener, access)
    return 0


def _run(
    settings: ServeSettings, worker: WorkerConfig, folder: RunFolder, listener: socket.socket, access: Access
) -> None:
    raise_descriptor_limit()  # for the loading server
    command = [sys.executable, "-P", "-m", "v41.plugin.api.server_main"]
    handover = Handover.of(settings, folder, listener, access, worker.model_dump_json()).model_dump_json()
    server = ProcessTree(command, server_environment(settings, folder, os.environ), handover, listener.fileno())
    liveness = Liveness(folder.processes)
    try:
        # While it loads there is nothing to save, so a signal or a failure goes straight to the kill.
        if "--ssl-certfile" not in flag_names(settings.vllm_args):
            LoadingServer(listener, folder, access)
        while not (folder.ready.exists() and is_listening(listener)):
            time.sleep(_POLL_SECONDS)
            _check(server, worker, folder, liveness)
        listener.close()  # the server has its own copy, and the port should close when that does
        print(greeting(settings, Plan.model_validate_json(folder.plan.read_bytes())), file=sys.stderr, flush=True)
        try:
            while True:
                time.sleep(_POLL_SECONDS)
                _check(server, worker, folder, liveness)
        except _Stop:
            logger.info("Stopping. A second signal stops at once.")
            server.terminate()
            server.wait(_STOP_GRACE_SECONDS)
            raise
        except FaultError as fault:
            with suppress(OSError):  # only so that the API server fails its requests at once
                folder.report_failure(fault)
            server.terminate()
            with suppress(_Stop):  # a signal cuts the wait short, and the fault stands
                server.wait(_FAULT_GRACE_SECONDS)
            raise
    finally:
        for number in _STOP_SIGNALS:  # nothing may cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        server.kill()


def _check(server: ProcessTree, worker: WorkerConfig, folder: RunFolder, liveness: Liveness) -> None:
    """Raises if a model file has changed, a process has died or reported a failure, or the server has ended unasked."""
    has_ended = server.has_ended()
    failure = folder.reported_failure()
    check_unchanged(worker.model_files)  # ahead of the others, which may be its consequences
    if complaint := liveness.failure():
        raise FaultError(complaint if failure is None else f"{complaint} Also: {failure}")
    if failure:
        raise failure
    if has_ended:
        raise FaultError(
            "The server stopped because one of its processes ended. If the log above gives no cause, it was killed "
            "from outside; `dmesg` shows whether that was for lack of memory."
        )


@contextmanager
def _signals_raise_stop() -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> None:
        raise _Stop

    previous = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or previous[number] != signal.SIG_IGN:  # nohup keeps its meaning
            signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def greeting(settings: ServeSettings, plan: Plan) -> str:
    """The message that the server is up, with a request to paste into a shell. That takes the key from VLLM_API_KEY."""
    body = {
        "model": model_names(settings.served_model_name)[0],
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": _TRIAL_TOKENS,
    }
    url = _url(settings, _LOOPBACK_FOR_WILDCARD.get(settings.host, settings.host))
    key = "" if settings.api_key is None else ' -H "Authorization: Bearer $VLLM_API_KEY"'
    return (
        f"v41 is serving {model_names(settings.served_model_name)[0]} at {_url(settings, settings.host)}\n"
        f"Plan: {plan.summary()}.\n"
        f"Watch it, and chat, at {url.removesuffix('v1')}\n"
        f"{_DUMMY_NOTE if settings.dummy else ''}"
        f"Try: curl {shlex.quote(f'{url}/chat/completions')}{key} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}"
    )


def _url(settings: ServeSettings, host: str) -> str:
    scheme = "https" if "--ssl-certfile" in flag_names(settings.vllm_args) else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.port}/v1"
