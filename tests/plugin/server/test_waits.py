"""With VLLM_V41_SPIN_WAITS off, the waits of a server's processes sleep."""

import os
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import pytest
import torch

from v41.errors import FaultError
from v41.plugin.compat.torch_shim import apply_torch_shim
from v41.settings.switches import env_readers


@pytest.fixture(autouse=True)
def _shim():
    apply_torch_shim()


@pytest.mark.parametrize(
    ("cards", "spin", "naps"), [("0", "1", []), ("0", "0", [1e-4]), ("", "1", [0.002]), ("", "0", [0.002])]
)
def test_vllms_queues_nap_on_a_cpu_and_where_waits_do_not_spin(monkeypatch, cards, spin, naps):
    from vllm import envs
    from vllm.distributed.device_communicators import shm_broadcast

    from v41.plugin import hooks
    from v41.plugin.compat import patches

    slept = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
    monkeypatch.setenv("VLLM_V41_SPIN_WAITS", spin)
    monkeypatch.setitem(vars(envs), "VLLM_PLUGINS", ["v41"])
    monkeypatch.setattr("vllm.model_executor.models.registry.ModelRegistry.register_model", lambda *_: None)
    monkeypatch.setattr("vllm.v1.worker.gpu.spec_decode.speculator_config.register_speculative_method", lambda *_: None)
    monkeypatch.setattr(patches, "time", SimpleNamespace(sleep=slept.append))
    monkeypatch.setattr(shm_broadcast, "sched_yield", os.sched_yield)
    hooks.register_model()
    shm_broadcast.sched_yield()
    assert slept == naps


@pytest.mark.parametrize("spin", [True, False])
def test_a_rank_on_a_gpu_follows_the_switch(monkeypatch, tmp_path, spin):
    from v41.comm import board, group
    from v41.plugin.core import worker

    gpu, sleepers, pauses = torch.device("cuda", 0), [], []
    monkeypatch.setenv("VLLM_V41_SPIN_WAITS", str(int(spin)))
    monkeypatch.setattr(worker, "envs", SimpleNamespace(**{name: read() for name, read in env_readers().items()}))
    monkeypatch.setattr(worker, "share_cpus", lambda *_: None)
    monkeypatch.setattr(worker, "sleep_in_synchronize", sleepers.append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(group.dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(board, "_shared", lambda rank, nbytes: bytearray(nbytes))
    rank = SimpleNamespace(rank=0, distributed_init_method="", parallel_config=SimpleNamespace(world_size=2))
    rank._config, rank._resources = SimpleNamespace(device="cuda"), ExitStack()
    rank._failures_end_the_server = nullcontext
    worker.Worker.init_device(rank)
    assert sleepers == ([] if spin else [gpu])

    clock = iter([0, 0.001, 1e9])  # the other rank is a millisecond late, and then never comes
    monkeypatch.setattr(board, "time", SimpleNamespace(monotonic=clock.__next__, sleep=pauses.append))
    with pytest.raises(FaultError, match="for rank 1"):
        rank._group.exchange([])
    assert len(pauses) == (0 if spin else 1)


_WAIT_FOR_A_GPU = """
import time, torch
from v41.ops.toolchain.driver import sleep_in_synchronize
torch.zeros(1, device="cuda:0")
sleep_in_synchronize(torch.device("cuda", 0))
torch.cuda._sleep(10**9)
wall, cpu = time.perf_counter(), time.thread_time()
torch.cuda.current_stream().synchronize()
print((time.thread_time() - cpu) / (time.perf_counter() - wall))
"""


@pytest.mark.gpu
def test_a_wait_for_a_stream_leaves_the_cpu_idle():
    """In a process of its own, as the setting lasts."""
    assert float(subprocess.check_output([sys.executable, "-c", _WAIT_FOR_A_GPU])) < 0.2
