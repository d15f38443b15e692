"""A fault under a running server ends it with status 1 and the cause. No wrong token leaves, and nothing is lost."""

import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.plugin.server.faults import DEAD_LANE_PROMPT, DEVICE_FAULT_PROMPT, HANG_PROMPT, STALL_MESSAGE
from tests.plugin.server.harness import MODEL, fault_environment, serving, wait_until
from tests.plugin.server.shared_server import CHAT

CONTEXT = 16384
SLOTS = 2
PROMPT = [0, *range(20, 40)]
LONG_PROMPT = [0, *(20 + number * number % 397 for number in range(CONTEXT // 2))]
ENDLESS = CONTEXT // 4
PROMISED_SECONDS = 30  # the waits within it go by the clock, so a busy machine hardly adds to them
SMALL_FILE_BYTES = 64 << 10  # room for the log
STREAMS = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": ENDLESS, "ignore_eos": True},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": ENDLESS, "ignore_eos": True},
    "/v1/messages": {"messages": CHAT, "max_tokens": ENDLESS},
    "/v1/responses": {"input": CHAT, "max_output_tokens": ENDLESS},
}


@pytest.fixture
def flags(synth_dir):
    def flags(tp, device="cpu", model=synth_dir):
        sizes = "--max-model-len", CONTEXT, "--chunk", 64, "--offload", 0.4, "--cache-ram", "64MiB"
        return "--model", model, "--device", device, "--tp", tp, "--max-num-seqs", SLOTS, *sizes

    return flags


@pytest.fixture
def clients():
    with ThreadPoolExecutor(len(STREAMS) + 1) as threads:
        yield threads


def ranks(server):
    """The rank processes of a server with several, in order. They are the children of the scheduler's process."""
    found = (each for each in server.processes() if [up.pid for up in each.parents()[2:3]] == [server.process.pid])
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def status(server):
    return server.http.get("/v41/status").json()


def replying(server):
    return sum(request["reply_tokens"] > 0 for request in status(server)["running_requests"])


def assert_fails(server, cause):
    start = time.monotonic()
    assert server.wait_for_exit() == 1, server.log
    assert time.monotonic() - start < PROMISED_SECONDS
    assert re.match(f"v41: error: {cause}", server.log.splitlines()[-1]), server.log
    assert server.leftovers() == []


def stream_events(server, path, admitted):
    """Raises unless the body ends as HTTP says it must."""
    with server.http.stream("POST", path, json={"model": MODEL, "stream": True, **STREAMS[path]}) as response:
        admitted.set()
        response.read()
    assert response.status_code == 200
    data = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(each) for each in data if each != "[DONE]"]


def open_streams(server, clients):
    """Opens a stream on each API: the first two are being answered, and the others wait."""
    streams = {}
    for path in STREAMS:
        streams[path] = clients.submit(stream_events, server, path, admitted := threading.Event())
        wait_until(admitted.is_set)
        wait_until(lambda: replying(server) == min(len(streams), SLOTS))
    wait_until(lambda: status(server)["queued"] == len(streams) - SLOTS)
    return streams


def final_errors(streams):
    """The message of each stream's last event, which must be an error in its API's form."""
    completion, chat, message, response = (stream.result()[-1] for stream in streams.values())
    assert (message["type"], response["type"]) == ("error", "response.failed")
    return {each["error"]["message"] for each in (completion, chat, message, response["response"])}


def test_sigterm_ends_each_apis_stream_with_an_error_and_saves_the_conversation(flags, clients, tmp_path):
    with serving(*flags(2), "--state-dir", tmp_path) as server:
        streams = open_streams(server, clients)
        whole = clients.submit(server.post_completion, PROMPT, max_tokens=ENDLESS)
        wait_until(lambda: status(server)["queued"] == len(streams) + 1 - SLOTS)
        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert final_errors(streams) == {"The server is stopping."}
        assert whole.result().status_code == 503
        assert "Traceback" not in server.log
        assert server.leftovers() == []
        assert list(tmp_path.glob("hot-experts-*"))


@pytest.mark.parametrize(
    ("rank", "state", "device"),
    [
        *((rank, state, "cpu") for rank, state in ((0, "idle"), (1, "prefill"), (0, "decode"))),
        *(
            pytest.param(rank, state, "cpu", marks=pytest.mark.soak)
            for rank, state in ((1, "idle"), (0, "prefill"), (1, "decode"))
        ),
        pytest.param(1, "decode", "cuda", marks=pytest.mark.gpu),  # rank 0's GPU is left waiting in a peer collective
    ],
)
def test_a_killed_rank_is_named(flags, clients, rank, state, device):
    with serving(*flags(2, device)) as server:
        prompt = LONG_PROMPT if state == "prefill" else PROMPT
        reply = state != "idle" and clients.submit(server.post_completion, prompt, max_tokens=ENDLESS)
        wait_until(lambda: status(server)["state"] == state or reply.done())
        assert not (reply and reply.done()), server.log
        ranks(server)[rank].kill()
        assert_fails(server, f"Rank {rank} was killed")
        assert not reply or reply.result().status_code == 500


def test_a_full_disk_and_then_a_killed_scheduler_lose_no_earlier_conversation(flags, clients, tmp_path):
    with serving(*flags(2), "--state-dir", tmp_path) as server:
        expected = server.complete(PROMPT, max_tokens=2)["token_ids"]
        wait_until(lambda: len(list(tmp_path.rglob("*.kv"))) >= 3)  # the prompt's snapshot and the reply's, and rows
        # From here on the disk is full, as far as snapshots go.
        scheduler = ranks(server)[0].parent()
        scheduler.rlimit(psutil.RLIMIT_FSIZE, (SMALL_FILE_BYTES,) * 2)
        server.complete(LONG_PROMPT[:30], max_tokens=1)
        server.wait_for_log("Cannot write snapshots")
        streams = open_streams(server, clients)
        scheduler.kill()
        assert_fails(server, "The scheduler was killed")
        assert all(final_errors(streams))
    with serving(*flags(2), "--state-dir", tmp_path) as server:
        reply = server.post_completion(PROMPT, max_tokens=2).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PROMPT) - 1
        assert reply["choices"][0]["token_ids"] == expected


def test_a_stopped_rank_is_no_hang(flags, clients):
    with serving(*flags(2)) as server:
        ranks(server)[1].send_signal(signal.SIGSTOP)
        reply = clients.submit(server.post_completion, PROMPT)
        assert_fails(server, "Rank 1 has been stopped")
        assert reply.result().status_code == 500


@pytest.mark.parametrize("tp", [1, 2])
def test_a_step_that_never_ends_is_no_hang(flags, tmp_path, tp):
    env = fault_environment(tmp_path) | {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "8"}
    with serving(*flags(tp), env=env) as server:
        assert server.post_completion(HANG_PROMPT).status_code == 500
        assert_fails(server, "A step has taken 4 s")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cuda_error(flags, tmp_path, device):
    """Whoever next calls the driver hears of it: torch, or our launcher."""
    with serving(*flags(2, device), env=fault_environment(tmp_path)) as server:
        assert server.post_completion(DEVICE_FAULT_PROMPT).status_code == 500, server.log
        assert_fails(server, r"(Rank 1 failed: \w+: CUDA error|.* CUDA_ERROR_ASSERT): device-side assert triggered")


def test_a_dead_lane(flags, clients, tmp_path):
    with serving(*flags(2), env=fault_environment(tmp_path)) as server:
        reply = clients.submit(server.post_completion, DEAD_LANE_PROMPT)
        server.wait_for_log(STALL_MESSAGE)
        assert_fails(server, "the expert lane did not")
        assert reply.result().status_code == 500
