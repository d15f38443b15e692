"""The page's files, the figures behind its charts, and `v41 status`."""

import json
import re
from urllib.parse import urljoin

import httpx
import pytest
from typer.testing import CliRunner

from tests.plugin.page.samples import BUSY_WORDS, busy_status
from tests.plugin.server.harness import free_port
from tests.plugin.server.shared_server import KEY
from v41.cli.main import app
from v41.engine.prefix.cache import Lookup
from v41.errors import FaultError, InputError
from v41.plugin.common.page import PAGE_FILES
from v41.plugin.common.status import LoadingReporter, Status, StatusFile
from v41.plugin.common.throughput import Throughput
from v41.plugin.core import status_board
from v41.plugin.core.status_board import Progress, StatusBoard


def test_the_page_and_all_that_it_links_come_without_a_key_while_the_model_loads(launcher):
    found, to_fetch = set(), ["/"]
    with httpx.Client(base_url=launcher.url, trust_env=False) as client:
        for path in to_fetch:
            response = client.get(path).raise_for_status()
            assert "default-src 'none'" in response.headers["content-security-policy"]
            assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", response.text)
            assert ("javascript" in response.headers["content-type"]) == path.endswith(".js")
            found.add(path)
            links = re.findall(r'(?:href=|src=|from )"(?!data:)([^"]+)"', response.text)
            to_fetch += {urljoin(path, link) for link in links} - set(to_fetch)
    assert found == set(PAGE_FILES)


def test_tokens_are_spread_over_the_time_that_they_took():
    history = Throughput()
    history.count(1000, 0, 1001, 1006)
    history.count(0, 10, 1006.2, 1006.3)
    assert history.prompt[-5:] == pytest.approx([0, 100, 200, 200, 0])
    assert (history.reply[-2:], history.end_time) == (pytest.approx([0, 5]), 1008)
    history.end_before(1007)
    assert (history.prompt[-1], any(history.reply)) == (pytest.approx(200), False)
    history.end_before(1010)
    assert history.prompt[-3:] == pytest.approx([200, 0, 0])
    history.end_before(10**9)
    assert history.prompt == Throughput().prompt


def test_a_chunk_counts_from_its_first_slice_and_without_the_cached_tokens(tmp_path, monkeypatch):
    class Clock:
        now = 1000
        time = monotonic = staticmethod(lambda: Clock.now)

    monkeypatch.setattr(status_board, "time", Clock)
    file = StatusFile(tmp_path / "status.json")
    board = StatusBoard(file, 1, None, drafting=False)
    board.queued("a", 701, Clock.now)
    board.started("a", Lookup(0, 100, "a reason"), None)
    for Clock.now, computed, sampled in ((1002, 100, 0), (1006, 700, 0), (1008, 701, 1), (1010, 702, 4)):
        board.stepped([Progress("a", computed, 0, sampled)], {"expert_hits": 0, "expert_misses": 0})
    board.refresh()
    history = Status.model_validate_json(file.read()).throughput
    assert (history.prompt[-6:], history.reply[-3:]) == (pytest.approx([0, 100, 100, 100, 0.5, 0]), [0, 0.5, 2])


def status(url, *flags, key=KEY):
    arguments, environment = ["status", "--url", url, *flags], {"VLLM_API_KEY": key}
    return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False).stdout


def test_the_terminal_shows_the_loading_and_then_the_same_as_the_page(launcher):
    LoadingReporter(launcher.status)(3 * 10**9, 10**10)
    assert status(launcher.url) == "loading: the first rank has read 3.0 GB of 10.0 GB\n"
    launcher.status.write(busy_status())
    shown = status(launcher.url)
    assert [words for words in BUSY_WORDS if words not in shown] == []
    assert "▁" * 24 + "█" * 6 in shown and "\x1b" not in shown
    assert json.loads(status(launcher.url, "--json")) == busy_status().model_dump()


def test_the_terminal_names_what_is_wrong(launcher):
    with pytest.raises(InputError, match="wants a valid key"):
        status(launcher.url, key=None)
    with pytest.raises(InputError, match="needs a terminal"):
        status(launcher.url, "--watch")
    with pytest.raises(FaultError, match=r"no status came from http://127\.0\.0\.1:\d+: the connection failed"):
        status(f"127.0.0.1:{free_port()}")
