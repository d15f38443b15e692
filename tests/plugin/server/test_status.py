"""GET /v41/status and each request's line in the log."""

import re
import socket

import httpx
import pytest

from tests.plugin.server.faults import STALL_MESSAGE
from tests.plugin.server.harness import MODEL, fault_environment, launched, wait_until
from tests.plugin.server.shared_server import KEY
from v41.plugin.common.access import Access
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.status import STATUS_PATH, LoadingReporter, RequestRecord, StatusFile
from v41.plugin.launcher.loading_server import LoadingServer


def status(server):
    return server.http.get(STATUS_PATH).json()


def test_a_request_has_one_line_with_the_figures_of_the_status(server):
    prompt = [0, *range(150, 100, -1)]
    for name in ("the-first", "the-second"):
        server.complete(prompt, max_tokens=3, request_id=name, cache_salt="of this test alone")
    wait_until(lambda: "the-second" in server.log)
    found = status(server)
    second, first = found["recent_requests"][:2]
    assert (found["state"], found["running"], found["queued"]) == ("idle", None, 0)
    counts = "prompt_tokens", "cached_tokens", "computed_tokens", "reply_tokens", "rounds", "end"
    assert [second[key] for key in counts] == [51, 50, 51, 3, 2, "length"]
    assert (first["cached_tokens"], "too few" in first["cache"] or "no cached" in first["cache"]) == (0, True)
    assert min(first["prefill_tokens_per_second"], first["decode_tokens_per_second"], first["expert_hits"]) > 0
    for record in (first, second):
        (line,) = (line for line in server.log.splitlines() if record["id"] in line)
        assert line.endswith(RequestRecord(**record).log_line())
    assert "50 of 51 prompt tokens cached (matches a conversation in RAM up to token 50, with a snapshot there)" in line
    cache = found["prefix_cache"]
    assert cache["conversations"][0]["tokens"] == 53
    assert 0 < cache["ram_bytes"] < cache["ram_limit_bytes"] and cache["disk_bytes"] > 0 and 0 < cache["hit_rate"] < 1
    assert found["experts"] == {"resident_fraction": 1, "hit_rate": 1}
    assert (found["server"]["model"], found["server"]["full_size"]) == (MODEL, False)
    assert re.fullmatch(r".+ \(no GPU\), \d+ GiB of RAM, TP 2", found["server"]["hardware"])
    wait_until(lambda: all(any(status(server)["throughput"][kind]) for kind in ("prompt", "reply")))


def test_a_prefill_and_the_queue_show_and_each_cancelled_request_has_its_line(server):
    def stream(name):
        body = {"model": MODEL, "prompt": [0, *[77] * 10_000], "stream": True, "request_id": name}
        return server.http.stream("POST", "/v1/completions", json=body)

    with stream("the-runner"):
        wait_until(lambda: (status(server)["running"] or {}).get("computed_tokens"))
        with stream("the-waiter"):
            wait_until(lambda: status(server)["queued"] == 1)
            found = status(server)
        wait_until(lambda: status(server)["queued"] == 0)
    assert [request["queue_seconds"] >= 0 for request in found["waiting_requests"]] == [True]
    assert (found["state"], found["running"]["prompt_tokens"]) == ("prefill", 10_001)
    wait_until(lambda: status(server)["state"] == "idle")
    assert re.search(r"the-waiter.* ended \(abort\): [\d.]+ s in the queue\.\n", server.log)
    assert re.search(r"the-runner.* ended \(abort\): .* 0 reply tokens", server.log)


def test_a_clients_name_for_its_request_cannot_forge_a_line():
    line = RequestRecord(id="a\nERROR \x1b[2J" + "b" * 10_000, prompt_tokens=1, end="abort").log_line()
    assert line.isprintable() and len(line) < 200


def test_the_port_answers_while_the_model_loads(synth_dir, tmp_path):
    flags = "--model", synth_dir, "--device", "cpu", "--tp", 2, "--allowed-hosts", "box.lan"
    with launched(*flags, env=fault_environment(tmp_path, at_load="stall"), key=KEY) as server:
        server.wait_for_log(STALL_MESSAGE)
        wait_until(lambda: status(server)["loading"]["done_bytes"] == status(server)["loading"]["total_bytes"] > 0)
        assert status(server)["state"] == "loading"
        assert server.http.get("/health").status_code == 503
        assert server.http.get("/").status_code == 200
        for host, code in (("box.lan", 503), ("rebound.example", 403)):
            assert server.http.get("/health", headers={"Host": host}).status_code == code
        refusal = server.post_completion([0] * 200_000)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "10")
        assert "still loading" in refusal.json()["error"]["message"]


@pytest.fixture
def loading(tmp_path):
    """A client of a launcher that has a key, and the launcher's folder."""
    folder = RunFolder(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        LoadingServer(listener, folder, Access(api_key=KEY, hosts=("*",), is_loopback=True))
        with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False) as client:
            yield client, folder
    folder.ready.touch()


def test_loading_progress_needs_the_key(loading):
    client, folder = loading
    LoadingReporter(StatusFile(folder.status))(3, 10)
    for headers in ({"x-api-key": KEY}, {"Authorization": f"bearer {KEY}"}):
        assert client.get(STATUS_PATH, headers=headers).json()["loading"] == {"done_bytes": 3, "total_bytes": 10}
    for headers in ({}, {"x-api-key": b"\xff"}, {"Authorization": f"Basic {KEY}"}, {"x-api-key": KEY[:-1]}):
        assert client.get(STATUS_PATH, headers=headers).status_code == 401
    assert client.post("/v1/completions", json={}).status_code == 401
    assert client.post("/v1/completions", json={}, headers={"X-Api-Key": KEY}).status_code == 503


def test_the_launcher_takes_no_connection_once_the_api_server_is_ready(loading):
    client, folder = loading
    assert client.get("/health").status_code == 503
    folder.ready.touch()
    with pytest.raises(httpx.ReadTimeout):
        client.get("/health", timeout=0.3)


def test_a_status_that_cannot_be_written_gets_one_warning(tmp_path, caplog):
    report = LoadingReporter(StatusFile(tmp_path / "gone" / "status.json"))
    report(10, 10)
    report(10, 10)
    assert len(caplog.messages) == 1
