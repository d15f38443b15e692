"""The launcher's pieces that need no server."""

import multiprocessing
import os
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from v41.errors import FaultError, InputError
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.vllm_flags import check_user_flags
from v41.plugin.compat.torch_shim import apply_torch_shim
from v41.plugin.launcher.environment import server_environment
from v41.plugin.launcher.preflight import check_shared_memory, claim_state_folder, is_listening, reserve_port
from v41.settings.serve import ServeSettings


def environment(device, **inherited):
    paths = {"model": Path("model"), "state_dir": Path("state")}
    settings = ServeSettings(**paths, device=device, tp=1, max_model_len=64, switches={"decoder_skip": 0})
    return server_environment(settings, RunFolder(Path("run")), inherited)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--max-num-seqs", "2"],
        ["--max_num_seqs=2"],
        ["--max-num-s", "2"],
        ["-pp", "2"],
        ["--enable-prefix-caching"],
        ["--enable-lora"],
        ["--speculative-config.method", "ngram"],
        ["--disable-log-stats", "--logprobs-mode", "processed_logprobs"],
        ["--config", "more.yaml"],
    ],
    ids=" ".join,
)
def test_a_vllm_flag_that_would_not_work_is_refused(arguments):
    with pytest.raises(InputError, match=r"is not supported.*These work: --allow-credentials"):
        check_user_flags(arguments)


def test_flags_of_the_http_server_pass_in_any_spelling():
    check_user_flags(["--max_logprobs", "-1", "--no-enable-log-deltas", "--override-generation-config.top_k=5"])
    with pytest.raises(InputError, match="Did you mean --root-path"):
        check_user_flags(["--root-pth", "/a"])


def test_the_environment_keeps_the_users_choices_unless_they_break_us():
    theirs = {"VLLM_ENGINE_READY_TIMEOUT_S": "5", "VLLM_TARGET_DEVICE": "cpu", "VLLM_API_KEY": "k", "VLLM_PLUGINS": "a"}
    made = environment("cuda", **theirs, CUDA_VISIBLE_DEVICES="2")
    assert (made["VLLM_ENGINE_READY_TIMEOUT_S"], made["CUDA_VISIBLE_DEVICES"]) == ("5", "2")
    assert (made["VLLM_PLUGINS"], made["VLLM_V41_DECODER_SKIP"], made["VLLM_NO_USAGE_STATS"]) == ("a,v41", "0", "1")
    assert not {"VLLM_TARGET_DEVICE", "VLLM_API_KEY"} & set(made)
    assert environment("cpu", CUDA_VISIBLE_DEVICES="2")["CUDA_VISIBLE_DEVICES"] == ""


def test_a_reserved_port_is_exclusive_before_it_listens():
    with reserve_port("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    with reserve_port("127.0.0.1", port) as listener:
        assert not is_listening(listener)
        with pytest.raises(InputError, match="in use"), reserve_port("127.0.0.1", port):
            pass
        listener.listen()
        assert is_listening(listener)


def test_the_first_failure_is_the_one_reported():
    with RunFolder.create() as folder:
        assert folder.reported_failure() is None
        folder.report_failure(InputError("the cause"))
        folder.report_failure(FaultError("a consequence"))
        failure = folder.reported_failure()
    assert (type(failure), str(failure)) == (InputError, "the cause")
    assert not folder.path.exists()


def test_a_long_temporary_path_leaves_room_for_sockets(tmp_path, monkeypatch):
    parent = tmp_path / ("x" * 100)
    parent.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(parent))
    with RunFolder.create() as folder:
        assert len(str(folder.path / ("u" * 36))) <= 107


def test_a_containers_small_shared_memory_is_refused_before_loading(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    check_shared_memory(1, "cuda")
    with pytest.raises(FaultError, match=r"64 MiB free.*--shm-size"):
        check_shared_memory(4, "cpu")


def test_a_state_folder_is_exclusive_under_any_name_until_it_is_released(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "state")
    with claim_state_folder(tmp_path / "state") as usable:
        assert usable
        with pytest.raises(InputError, match="Another v41 server"), claim_state_folder(tmp_path / "link"):
            pass
    with claim_state_folder(tmp_path / "link") as usable:
        assert usable


def test_a_read_only_state_folder_gets_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # permissions would not stop root
    with claim_state_folder(tmp_path) as usable:
        assert not usable
    assert f"will be saved in --state-dir {tmp_path}: it is read-only" in caplog.text


def exit_code_of_fork(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["worker.Worker", "scheduler.Scheduler"])
def test_a_forked_process_can_sum_on_many_threads(monkeypatch, name):
    apply_torch_shim()
    ours = pkgutil.resolve_name(f"v41.plugin.core.{name}")

    def sum_and_exit(*arguments, **options):
        assert torch.get_num_threads() == 16
        assert torch.ones((4, 1 << 18)).sum(0).eq(4).all()
        os._exit(0)

    def fork_as_vllm_does():
        torch.set_num_threads(16)
        torch.get_num_threads()  # torch's set-up of this thread, which in the fork would renew the pool in time
        config = SimpleNamespace(scheduler_config=SimpleNamespace())
        assert [exit_code_of_fork(lambda: ours(vllm_config=config)) for _ in range(3)] == [0] * 3

    monkeypatch.setattr(ours.__base__, "__init__", sum_and_exit)
    # On a new thread, as OpenMP hangs in the fork of one that has used it, which pytest's may have.
    assert exit_code_of_fork(lambda: ThreadPoolExecutor().submit(fork_as_vllm_does).result()) == 0
