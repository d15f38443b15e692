"""However a server ends, it says why and leaves nothing behind."""

import signal
import socket
from pathlib import Path

import openai
import pytest

from tests.plugin.server.faults import CRASH_MESSAGE, CRASH_PROMPT, LOAD_MESSAGE, STALL_MESSAGE
from tests.plugin.server.harness import MODEL, fault_environment, launched, serving, wait_until
from tests.plugin.server.shared_server import CHAT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's view of /v1/completions


@pytest.fixture
def two_ranks(synth_dir):
    return "--model", synth_dir, "--device", "cpu", "--tp", 2, "--max-model-len", "16K"


def endless_stream(server):
    request = {"model": MODEL, "prompt": [0], "max_tokens": 10_000, "extra_body": {"ignore_eos": True}}
    stream = server.openai.completions.create(**request, stream=True)
    next(stream)
    return stream


def shared_memory(server):
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in server.processes())
    return {Path(word) for word in maps.split() if word.startswith("/dev/shm/psm_")}


def test_the_demo_chats_and_ctrl_c_stops_it_in_mid_reply(tmp_path):
    with serving("--demo", "--device", "cpu", env={"V41_CACHE_DIR": str(tmp_path)}, cold=True) as server:
        message = server.openai.chat.completions.create(model=MODEL, messages=CHAT, max_tokens=4, seed=0)
        assert message.choices[0].message.reasoning  # the default phase thinks
        with endless_stream(server):
            server.press_ctrl_c()
            assert server.wait_for_exit() == 0
        assert server.leftovers() == []
        assert "AttributeError" not in server.log and "KeyboardInterrupt" not in server.log


def test_an_exception_on_a_later_rank_ends_the_server(two_ranks, tmp_path):
    with serving(*two_ranks, env=fault_environment(tmp_path)) as server:
        assert server.post_completion(CRASH_PROMPT).status_code == 500
        assert server.wait_for_exit() == 1
        assert server.log.splitlines()[-1] == f"v41: error: Rank 1 failed: RuntimeError: {CRASH_MESSAGE}"
        assert server.leftovers() == []


def test_a_spawned_worker_serves_and_its_death_ends_the_server(synth_dir):
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with serving("--model", synth_dir, "--device", "cpu", env=env, cold=True) as server:
        (worker,) = (process for process in server.processes() if "EngineCore" in " ".join(process.cmdline()))
        stream = endless_stream(server)
        worker.kill()
        with pytest.raises(openai.APIError):
            list(stream)
        assert server.wait_for_exit() == 1
        assert server.leftovers() == []


def test_a_workers_refusal_reaches_the_user_as_a_message(two_ranks, tmp_path):
    with launched(*two_ranks, env=fault_environment(tmp_path, at_load="refuse")) as server:
        assert server.wait_for_exit() == 2
        assert server.log.splitlines()[-1] == f"v41: error: {LOAD_MESSAGE}"
        assert "Traceback" not in server.log
        assert server.leftovers() == []


def test_a_failed_allocation_names_the_setting_that_sizes_it(synth_dir, tmp_path):
    flags = "--model", synth_dir, "--device", "cpu", "--max-model-len", "16K", "--cache-ram", "1GiB"
    with launched(*flags, env=fault_environment(tmp_path, at_load="starve")) as server:
        assert server.wait_for_exit() == 1
        assert "takes: --cache-ram (prefix cache, 1.00 GiB), " in server.log.splitlines()[-1]
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_during_loading(two_ranks, tmp_path, number, status):
    cold = number == signal.SIGKILL  # the server learns of that by a lock, which it must not have inherited
    with launched(*two_ranks, env=fault_environment(tmp_path, at_load="stall"), cold=cold) as server:
        server.wait_for_log(STALL_MESSAGE)
        segments = shared_memory(server)
        assert segments and server.leftovers()
        server.process.send_signal(number)
        assert server.wait_for_exit() == status
        if number == signal.SIGKILL:  # nobody is left to wait for the clean-up
            wait_until(lambda: not server.leftovers())
        assert server.leftovers() == []
        assert not any(segment.exists() for segment in segments)
        assert "Traceback" not in server.log


def test_a_port_is_taken_from_the_start_and_ctrl_c_works_then_too(two_ranks):
    with launched(*two_ranks, cold=True) as first:  # a warm one would be past its imports already
        first.wait_for_log("Starting the server")
        with launched(*two_ranks, port=first.port) as second:
            assert second.wait_for_exit() == 2
            assert f"Port {first.port} is in use" in second.log
        first.processes()
        first.press_ctrl_c()
        assert first.wait_for_exit() == 0
        assert first.leftovers() == []
        assert "Traceback" not in first.log


def test_a_busy_port_is_refused_before_loading(two_ranks):
    flags = *two_ranks, "--draft", "none"
    with socket.create_server(("127.0.0.1", 0)) as holder, launched(*flags, port=holder.getsockname()[1]) as server:
        assert server.wait_for_exit() == 2
        planning, refusal = server.log.splitlines()
        assert "Planning the memory" in planning
        assert refusal == f"v41: error: Port {server.port} is in use. Stop what holds it, or give another --port."
