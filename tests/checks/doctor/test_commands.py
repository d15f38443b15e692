"""`v41 doctor`, `v41 report`, and the checks with which `v41 serve` starts."""

import json
import os
import shutil
import socket
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from tests.checks.doctor.test_cards import plug_in_v100
from v41.checks.doctor import report
from v41.checks.doctor.findings import failed
from v41.errors import FaultError
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.launcher.environment import server_environment
from v41.plugin.launcher.launch import serve
from v41.settings.machine import MIB


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def doctor(v41, synth_dir, port):
    def run(*arguments):
        result = v41("doctor", "--model", synth_dir, "--phase", 2, "--chunk", 64, "--port", port, "--json", *arguments)
        answer = json.loads(result.stdout)
        assert result.returncode == (0 if answer["ok"] else 1)
        return {finding["check"]: finding for finding in answer["findings"]}

    return run


def failures(findings):
    return [check for check, finding in findings.items() if finding["status"] == "failed"]


@pytest.fixture
def launches(monkeypatch):
    launches = []
    monkeypatch.setattr("v41.plugin.launcher.install.ensure_vllm", lambda offline: None)
    monkeypatch.setattr("v41.plugin.launcher.launch.serve", lambda settings, plan: launches.append(settings) or 0)
    return launches


def test_for_real_without_a_gpu(doctor, monkeypatch):
    monkeypatch.setattr("v41.checks.doctor.disk.SECONDS", 0.01)
    findings = doctor()
    assert failures(findings) in (["driver"], ["cards"])  # the latter where a driver's cards are hidden
    assert {findings[check]["status"] for check in ("torch", "compiler", "kernel build", "port", "plan")} == {"ok"}
    assert "Engram" in findings["disk"]["detail"]
    assert "if the cards were 4x32GiB" in findings["plan"]["detail"]
    assert failures(doctor("--device", "cpu", "--quick")) == []


def test_the_reference_box_passes_without_starting_cuda(doctor, box, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1024 * MIB))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=62 << 30, available=60 << 30))
    monkeypatch.setattr("v41.settings.machine.memory_limit", lambda: None)
    monkeypatch.setattr("v41.checks.doctor.host.memory_limit", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_init", lambda: pytest.fail("CUDA was initialised"))
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: pytest.fail("CUDA was initialised"))
    assert {finding["status"] for finding in doctor("--quick").values()} == {"ok"}


@pytest.mark.parametrize(("visible", "cards"), [("0,1,2,3", [0, 1, 2, 3]), ("3,1", [3, 1, 3, 1])])
def test_the_planned_kv_pool_is_tried_on_each_ranks_card(doctor, box, monkeypatch, visible, cards):
    trials, plans = [], []

    def try_pool(uuids, nbytes):
        trials.append((uuids, nbytes))
        return failed("KV pool", "rank 2 cannot pin it", "Serve with a smaller --cache-ram")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("v41.checks.doctor.host.check_ram", lambda plan: plans.append(plan) or [])
    monkeypatch.setattr("v41.checks.doctor.kv_pool.check_kv_pool", try_pool)
    for slow in ("gpus.check_gpus", "software.check_compilers"):
        monkeypatch.setattr(f"v41.checks.doctor.{slow}", lambda *_, **__: [])
    monkeypatch.setattr("v41.checks.doctor.disk.SECONDS", 0.01)
    flags = "--phase", 3, "--tp", 4, "--max-model-len", "16K", "--cache-ram", "64MiB"

    assert "KV pool" not in doctor(*flags, "--quick")
    assert "KV pool" in failures(doctor(*flags))
    assert trials == [([box.cards[card].uuid for card in cards], plans[-1].pool.nbytes)]
    assert plans[-1].pool.nbytes > 0


def test_faults_of_the_host_are_all_named_in_one_run(doctor, box, monkeypatch, port):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 * MIB))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=62 << 30, available=60 << 30))
    for module in ("v41.settings.machine", "v41.checks.doctor.host"):
        monkeypatch.setattr(f"{module}.memory_limit", lambda: 512 * MIB)
    with socket.create_server(("127.0.0.1", port)):
        findings = doctor("--quick")
    remedies = {"shared memory": "--shm-size", "port": "--port", "plan": "v41 plan", "cgroup": "MemoryMax"}
    assert failures(findings) == list(remedies)
    assert all(remedy in findings[check]["remedy"] for check, remedy in remedies.items())


@pytest.fixture
def settings_of_serve(v41, box, launches, synth_dir):
    def run(*arguments):
        result = v41("serve", "--model", synth_dir, "--phase", 2, "--chunk", 64, *arguments)
        assert result.returncode == 0, result.stderr
        return launches[-1], result.stderr

    return run


@pytest.mark.parametrize(
    ("count", "quota", "tp", "shortage"),
    [
        (10, None, 4, None),
        (9, None, 4, "9 CPUs, and spinning waits at TP 4 need 10 CPUs"),
        (4, None, 1, None),
        (64, 13.5, 4, "64 CPUs under a cgroup quota of 13.5, and spinning waits at TP 4 need a quota of 14"),
        (64, 14, 4, None),
        (10, 10, 4, None),  # a quota that these CPUs cannot use up
    ],
)
def test_doctor_and_serve_agree_on_when_waits_yield(doctor, settings_of_serve, cpus, count, quota, tp, shortage):
    cpus.count, cpus.quota = count, quota
    finding = doctor("--quick", "--tp", tp)["CPUs"]
    settings, log = settings_of_serve("--tp", tp)
    environment = server_environment(settings, RunFolder(settings.state_dir), {})
    if shortage is None:
        assert (finding["status"], environment["VLLM_V41_SPIN_WAITS"]) == ("ok", "1")
        assert "yield" not in log and "OMP_WAIT_POLICY" not in environment
    else:
        assert (finding["status"], environment["VLLM_V41_SPIN_WAITS"]) == ("warning", "0")
        assert all(shortage in text and "yield" in text for text in (finding["detail"], log))
        assert ("--cpus," in finding["remedy"]) == (quota is not None)
        assert environment["OMP_WAIT_POLICY"] == "PASSIVE"


def test_a_user_may_insist_on_spinning(doctor, settings_of_serve, cpus, monkeypatch):
    cpus.count = 2
    monkeypatch.setenv("VLLM_V41_SPIN_WAITS", "1")
    assert settings_of_serve()[0].switches.spin_waits
    assert "VLLM_V41_SPIN_WAITS makes them spin" in doctor("--quick")["CPUs"]["detail"]


def test_doctor_and_serve_count_nccls_share_of_shared_memory(doctor, settings_of_serve, monkeypatch):
    settings, _ = settings_of_serve()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=383 * MIB))
    monkeypatch.setattr("v41.plugin.launcher.launch.reserve_port", lambda *_: pytest.fail("the server began to start"))
    finding = doctor("--quick")["shared memory"]
    assert finding["status"] == "failed" and "4 ranks need 384 MiB" in finding["detail"]
    with pytest.raises(FaultError, match=finding["detail"]):
        serve(settings, plan=None)
    for arguments in (("--tp", 2), ("--tp", 4, "--device", "cpu")):
        assert doctor("--quick", *arguments)["shared memory"]["status"] == "ok"


def test_shared_memory_that_holds_no_all_to_all_is_only_a_warning(doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=671 * MIB))
    finding = doctor("--quick")["shared memory"]
    assert finding["status"] == "warning" and "under 672" in finding["detail"]


def test_cards_that_hide_their_memory_leave_the_plan_unknown(doctor, box):
    box.unsupported = {"nvmlDeviceGetMemoryInfo"}
    assert doctor("--quick")["plan"]["status"] == "unknown"


def test_a_missing_model_is_a_finding_and_the_text_gives_each_remedy(v41, tmp_path, port):
    result = v41("doctor", "--quick", "--device", "cpu", "--model", tmp_path, "--port", port)
    assert result.returncode == 1 and result.stderr.endswith("not ready: see checkpoint\n")
    assert f"failed   checkpoint     {tmp_path} holds no model" in result.stdout
    assert "Remedy: `v41 verify" in result.stdout


def test_serve_stops_at_a_failed_check_before_it_opens_the_model(v41, box, launches, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_75 sm_90")
    box.cards[1].volatile_errors = 1
    result = v41("serve", "--model", "/no/such/model")
    assert (result.returncode, launches) == (1, [])
    assert "no code for sm_70" in result.stderr and "GPU 1 has had 1 uncorrected" in result.stderr
    assert "/no/such/model does not exist" in v41("serve", "--model", "/no/such/model", "--skip-checks").stderr


def test_serve_logs_a_warning_and_goes_on(v41, box, launches, synth_dir):
    box.cards[0].width = 4
    result = v41("serve", "--model", synth_dir, "--phase", 2, "--chunk", 64, "--tp", 1)
    assert (result.returncode, len(launches)) == (0, 1)
    assert "PCIe link: GPU 0 is linked at x4" in result.stderr


def test_serve_says_why_it_fell_to_the_cpu_and_what_binds_its_ram(v41, box, root, launches, synth_dir, monkeypatch):
    box.start_status = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    plug_in_v100(root, open_module=True)
    for module in ("v41.settings.machine", "v41.checks.doctor.host"):
        monkeypatch.setattr(f"{module}.memory_limit", lambda: 512 * MIB)
    result = v41("serve", "--model", synth_dir, "--phase", 2, "--chunk", 64)
    assert (result.returncode, launches) == (2, [])
    assert "cannot drive Volta" in result.stderr and "cgroup: its limit of 0.5 GiB" in result.stderr


def test_a_report_has_every_part_and_no_secret(v41, synth_dir, tmp_path, monkeypatch, port):
    config = tmp_path / "serve.yaml"
    config.write_text(
        f"api_key: first-secret\nphase: 2\nchunk: 64\nport: {port}\ndevice: cpu\nserved_model_name: a second-secret\n"
        "vllm_args: --hf-token=third-secret --ssl-keyfile-password fourth-secret"
    )
    monkeypatch.setenv("VLLM_API_KEY", "second-secret")
    monkeypatch.setenv("VLLM_S3_TOKEN", "fifth-secret")
    monkeypatch.setenv("VLLM_V41_EMPTY_CACHE_TOKENS", "7")
    monkeypatch.setenv("HOME", str(synth_dir.parent))
    assert v41("report", tmp_path / "report.json", "--model", synth_dir, "--config", config).returncode == 0
    text = (tmp_path / "report.json").read_text()
    assert "-secret" not in text and str(synth_dir) not in text
    content = json.loads(text)
    assert (content["format"], content["version"], content["versions"]["torch"]) == ("v41-report", 1, "2.10.0")
    assert content["settings"]["model"]["value"] == f"~/{synth_dir.name}"
    assert content["settings"]["vllm_args"]["value"] == ["--hf-token", "--ssl-keyfile-password"]
    assert content["variables"]["VLLM_V41_EMPTY_CACHE_TOKENS"] == "7"
    assert content["switches"]["VLLM_V41_EMPTY_CACHE_TOKENS"]["value"] == 7
    assert content["doctor"]["result"]["findings"] and content["plan"]["result"]["fits"]
    assert content["verify"]["result"]["ok"] and content["selftest"]["skipped"]


def test_a_report_runs_the_selftest_on_idle_cards_only(v41, box, monkeypatch):
    monkeypatch.setattr(report, "run_command", lambda arguments, seconds: arguments)
    assert json.loads(v41("report", "--json").stdout)["selftest"] == ["selftest", "--quick"]
    box.cards[3].free = MIB
    assert json.loads(v41("report", "--json").stdout)["selftest"] == {"skipped": "a card is in use"}


def test_a_report_never_replaces_a_file(v41, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert v41("report", tmp_path / "notes").returncode == 2
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_part_that_fails_or_hangs_is_recorded(tmp_path):
    refused = report.run_command(["switches", "--phase=9"], seconds=60)
    assert (refused["exit"], refused["result"]) == (2, None) and "--phase is '9'" in refused["log"][-1]
    os.mkfifo(tmp_path / "never written")
    before = set(psutil.Process().children())
    assert report.run_command(["switches", f"--config={tmp_path}/never written"], 0.5)["exit"] == "stopped after 0.5 s"
    assert set(psutil.Process().children()) <= before
