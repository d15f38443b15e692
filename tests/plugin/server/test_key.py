"""The API key."""

import hmac
import re

import httpx
import psutil
import pytest

from tests.plugin.server.shared_server import KEY
from v41.plugin.common.access import has_key


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.url, timeout=server.http.timeout, trust_env=False) as client:
        yield client


def test_every_route_that_holds_data_needs_the_key(server, stranger):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"\{.*?\}", "x", path)) for path, methods in paths.items() for method in methods]
    assert ("post", "/tokenize") in routes
    routes += [
        ("get", "/v41/status"),
        ("get", "/"),
        ("get", "/v41/page/main.js"),
        ("get", "/v41/page/__init__.py"),
        ("get", "/v41/page/%2e%2e/status"),
        ("get", "/docs"),
        ("get", "/openapi.json"),
        ("post", "/invocations"),
        ("options", "/v1/models"),
    ]
    unguarded = {path for method, path in routes if stranger.request(method, path).status_code != 401}
    assert unguarded == {"/health", "/metrics", "/", "/v41/page/main.js"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"bearer {KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": KEY, "Authorization": "Bearer another"}, 200),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": b"\xff"}, 401),
    ],
)
def test_the_ways_to_send_it(stranger, headers, status):
    assert stranger.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize("verdict", [False, True])
def test_only_a_constant_time_comparison_of_equal_lengths_decides(monkeypatch, verdict):
    lengths = set()
    monkeypatch.setattr(hmac, "compare_digest", lambda *pair: lengths.update(map(len, pair)) or verdict)
    for guess in (KEY, KEY[:-1], KEY * 9, "x" * len(KEY), ""):
        assert has_key([(b"x-api-key", guess.encode())], KEY) is verdict
    assert len(lengths) == 1


def test_a_browsers_preflight_is_answered(stranger):
    headers = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    response = stranger.options("/v1/chat/completions", headers=headers)
    assert response.headers["access-control-allow-origin"] == "http://localhost"


@pytest.mark.parametrize("path", ["/invocations", "/generative_scoring", "/scale_elastic_ep"])
def test_unsupported_routes_are_off(server, path):
    assert server.http.post(path, json={}).status_code == 404


def test_every_route_that_is_on_is_in_the_manual(server, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/api.md").read_text()
    table = manual.partition("## Routes")[2].partition("##")[0]
    assert set(server.http.get("/openapi.json").json()["paths"]) <= set(re.findall(r"[` ](/[\w/.{}]+)`", table))


def test_it_is_in_no_log_command_line_or_childs_environment(server):
    assert KEY not in server.log
    assert KEY not in " ".join(psutil.Process(server.process.pid).cmdline())
    for process in server.processes():
        assert KEY not in " ".join([*process.cmdline(), *process.environ().values()])
