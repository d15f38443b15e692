"""What the network can reach."""

from types import SimpleNamespace

import psutil
import pytest

from tests.plugin.server.harness import free_port
from v41.errors import InputError
from v41.plugin.launcher.launch import serve
from v41.plugin.launcher.preflight import claim_state_folder
from v41.settings.serve import ServeSettings


def start_without_a_model(folder, **options):
    """Starts a server whose model is missing, so that the start ends before the port listens."""
    paths = {"model": folder / "missing", "state_dir": folder}
    settings = ServeSettings(**paths, device="cpu", tp=1, max_model_len=64, port=free_port(), **options)
    serve(settings, SimpleNamespace(summary=str))


def test_no_process_listens_beyond_loopback(server):
    connections = [each for process in server.processes() for each in process.net_connections()]
    assert {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "secret", False), ("localhost", None, False)]
)
def test_an_open_port_without_a_key_gets_a_warning(tmp_path, caplog, monkeypatch, host, key, warns):
    monkeypatch.setattr("v41.plugin.launcher.launch.setproctitle", lambda title: None)
    with pytest.raises(InputError, match="missing"):
        start_without_a_model(tmp_path, host=host, api_key=key)
    assert ("Set --api-key" in caplog.text) == warns


def test_a_second_server_on_a_state_folder_is_refused_before_it_opens_the_model(tmp_path):
    with claim_state_folder(tmp_path), pytest.raises(InputError, match="Another v41 server"):
        start_without_a_model(tmp_path)
