"""`v41 validate soak` against a real server with offload, the drafter and the prefix cache. `-s` shows the samples."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from tempfile import TemporaryFile

import pynvml
import pytest

from tests.plugin.server.harness import serving
from tests.plugin.soak.samples import growth, table_row, take_sample
from v41.checkpoint.synth import TINY, write_checkpoint
from v41.checkpoint.synth.geometries import FEWEST_LAYERS, with_layers

pytestmark = pytest.mark.soak

CLIENTS = 16
PROGRESS = re.compile(r"soak: ([\d,]+) of")
# About the least that has every kind of layer and divides between two ranks.
SMALLEST = replace(with_layers(TINY, FEWEST_LAYERS), heads=4, head_dim=256, index_heads=2, sinkhorn_iterations=2)
# Caches this small are full, and evicting, before the warm-up ends.
FLAGS = "--offload", 0.4, "--max-model-len", 2048, "--chunk", 256, "--cache-ram", "8MiB", "--cache-disk", "24MiB"
SWITCHES = {"VLLM_V41_KV_HOT_POSITIONS": "256"}
MUST_HAVE_HAPPENED = (
    *("v41_expert_misses_total", "v41_staged_bytes_total", "v41_kv_misses_total"),
    *("vllm:spec_decode_num_drafts_total", "vllm:prefix_cache_hits_total"),
)


def soak(server, requests, tokens, gpu_bytes=lambda: 0):
    sizes = "--requests", requests, "--clients", CLIENTS, "--tokens", tokens, "--lengths", "96,320"
    command = [sys.executable, "-m", "v41", "validate", "soak", "--url", server.url, "--json", *map(str, sizes)]
    samples = []
    with TemporaryFile() as report:
        with subprocess.Popen(command, stdout=report, stderr=subprocess.PIPE, text=True) as client:
            for line in client.stderr:
                if done := PROGRESS.search(line):
                    samples.append(take_sample(int(done[1].replace(",", "")), server.process.pid, gpu_bytes()))
                print(table_row(samples[-1]) if done else line.rstrip(), flush=True)
        grown = samples and growth(samples, CLIENTS)
        print(f"Grown since the warm-up: {grown or 'nothing'}")  # also when the soak itself has failed
        assert client.returncode == 0, server.log[-6000:]
        report.seek(0)
        summary = json.load(report)["checks"]["soak"]["summary"]

    assert (samples[-1].requests, summary["failed"], summary["cancelled"]) == (requests, 0, requests // 5)
    assert summary["largest_drift"] is not None
    assert [name for name in MUST_HAVE_HAPPENED if not server.metric(name)] == []
    assert "Traceback" not in server.log
    assert grown == []


def test_two_thousand_requests_leave_memory_threads_and_descriptors_flat(tmp_path):
    model = write_checkpoint(tmp_path, SMALLEST, drafter=True).parent
    with serving("--model", model, "--device", "cpu", "--tp", 2, *FLAGS, env=SWITCHES) as server:
        soak(server, requests=2000, tokens=2)


def gpu_meter(server):
    """The bytes that the server's processes hold. In a container NVML may not know them, and then it is the cards'."""
    pynvml.nvmlInit()
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    pids = {process.pid for process in server.processes()}

    def of_the_server():
        users = (user for card in cards for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card))
        return sum(user.usedGpuMemory or 0 for user in users if user.pid in pids)

    with suppress(pynvml.NVMLError):
        if of_the_server():
            print("GPU memory is that of the server's processes.")
            return of_the_server
    print("GPU memory is that of the whole cards, so nothing else may use them meanwhile.")
    return lambda: sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)


@pytest.mark.gpu
def test_three_hundred_requests_leave_gpu_memory_flat(tmp_path):
    model = write_checkpoint(tmp_path, TINY, drafter=True).parent
    with serving("--model", model, "--device", "cuda", "--tp", 1, *FLAGS, env=SWITCHES) as server:
        soak(server, requests=300, tokens=4, gpu_bytes=gpu_meter(server))
