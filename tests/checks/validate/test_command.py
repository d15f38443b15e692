"""Lengths, wrong input, the key and the three kinds of output."""

import os
import re
import signal
import socket
import threading
from html.parser import HTMLParser

import pytest

from tests.checks.validate.mock_server import MODEL, Mock, Refusal, serving

KEY = "a-key-made-up-for-the-tests"
HOSTILE = '<script>alert(1)</script>"><img src=x> [bold]\x1b[2J'


@pytest.mark.parametrize("lacks", [set(), {"/tokenize"}], ids=["counted", "scaled"])
def test_500k_fits_the_full_context_with_its_answer(validate, mock, lacks):
    mock.context, mock.lacks = 524_288, lacks
    (row,) = validate("needle", "--lengths", "500K", "--depths", "0.5").check["rows"]
    assert row["found"]
    assert 511_900 < row["prompt_tokens"] <= 512_000


@pytest.mark.parametrize("lacks", [set(), {"/tokenize"}], ids=["counted", "scaled"])
def test_default_lengths_fit_themselves_to_the_context(validate, mock, lacks):
    mock.context, mock.lacks = 16_384, lacks
    result = validate("needle", "ttft", "turns")
    assert result.returncode == 0, result.stderr
    lengths = {name: sorted({row["length"] for row in each["rows"]}) for name, each in result.report["checks"].items()}
    assert lengths == {"needle": [8192, 16_336], "ttft": [100, 2048, 8192, 16_383], "turns": [4096, 15_872]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["needle", "--lengths", "1K,4K"], "--lengths can go up to 4,048"),
        (["needle", "turns", "--lengths", "4000"], "--lengths can go up to 3,584"),
        (["needle", "--lengths", "2K", "--max-model-len", "1K"], "context of 1,024"),
        (["needle", "--max-model-len", "8K"], "the server's is 4,096"),
        (["needle", "--lengths", "8Q"], "a value of --lengths is '8Q'"),
        (["needle", "--lengths", ""], "a value of --lengths is ''"),
        (["needle", "--depths", "50"], "a fraction from 0 to 1"),
        (["soak", "--cancel", "nan"], "a fraction from 0 to 1"),
        (["soak", "--tolerance", "nan"], "--tolerance"),
        (["soak", "--pid", 2**22], "no such process"),
        (["decode", "--tokens", 1], "2 or more"),
        (["decode", "--tokens", 5000], "lower --tokens"),
        (["concurrency", "--tokens", 5000], "lower --tokens"),
        (["concurrency", "--lengths", "4K"], "--lengths can go up to 4,095"),
        (["neddle"], "the nearest is needle"),
        (["all", "--model", "other"], f"the server has {MODEL}"),
        (["all", "--html", "."], "--html"),
        (["all", "--html", "no/such/folder/report.html"], "--html"),
        (["all", "--api-key", "two words"], "--api-key is not usable"),
        (["all", "--url", "ftp://127.0.0.1"], "an HTTP address"),
        (["all", "--url", "http://127.0.0.1:port"], "an HTTP address"),
    ],
)
def test_wrong_input_is_refused_before_anything_runs(validate, mock, arguments, words):
    result = validate(*arguments)
    assert (result.returncode, result.stdout, mock.chats) == (2, "", [])
    assert words in result.stderr


def test_the_url_may_be_written_in_several_ways(validate, mock):
    for url in (f"{mock.url}/", f"{mock.url}/v1/", mock.url.removeprefix("http://")):
        assert validate("tools", "--calls", 1, "--url", url).report["server"]["url"] == mock.url
    result = validate("tools", "--url", mock.url.replace("//", f"//user:{KEY}@"))
    assert result.returncode == 2
    assert KEY not in result.stderr


def test_no_server(validate):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        result = validate("all", "--url", f"http://127.0.0.1:{ours.getsockname()[1]}")
    assert result.returncode == 1
    assert result.stderr.startswith("v41: error: no OpenAI-compatible server answers at")
    assert "Connect call failed" in result.stderr


def test_a_server_that_is_loading(validate, mock):
    mock.faults = {"loading"}
    result = validate("all")
    assert result.returncode == 1
    assert "is not ready: HTTP 503 from /v1/models: still loading" in result.stderr


def test_a_silent_server_times_out(validate, mock):
    done = threading.Event()
    mock.on_chat = lambda _: done.wait()
    try:
        result = validate("ttft", "--timeout", 1)
    finally:
        done.set()
    assert result.returncode == 1
    assert "sent nothing for 1 s" in result.stderr


def test_heartbeats_do_not_hide_a_server_that_hangs(validate, mock):
    mock.faults = {"only beats"}
    result = validate("tools", "--calls", 1, "--timeout", 1)
    assert result.returncode == 1
    assert "no token for 1 s" in result.stderr


def test_the_key_is_sent_and_never_shown(validate, mock, monkeypatch, tmp_path):
    mock.key = KEY
    assert validate("tools").returncode == 2
    wrong = validate("tools", "--api-key", f"not-{KEY}")
    assert wrong.returncode == 2
    assert KEY not in wrong.stderr
    assert validate("tools", "--api-key", KEY).returncode == 0

    def echo_the_key(body):
        if body.get("tools"):
            raise Refusal(500, f"headers were {KEY}")

    monkeypatch.setenv("VLLM_API_KEY", KEY)
    mock.says, mock.on_chat = f"my key is {KEY}", echo_the_key
    result = validate("needle", "tools", "--lengths", 300, "--html", tmp_path / "report.html")
    for output in (result.stdout, result.stderr, (tmp_path / "report.html").read_text()):
        assert KEY not in output
        assert "my key is [key]" in output
        assert "headers were [key]" in output


@pytest.mark.parametrize("key", [None, KEY])
def test_no_proxy_and_nothing_meant_for_openai_is_used(validate, mock, monkeypatch, key):
    with serving(Mock()) as elsewhere:
        for name in ("http_proxy", "all_proxy", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, elsewhere.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", "private")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
        assert validate("tools", "--calls", 2, *(["--api-key", key] if key else [])).returncode == 0
    assert elsewhere.headers == []
    assert "private" not in "".join(map(str, mock.headers))
    assert {headers["Authorization"] for headers in mock.headers} == {key and f"Bearer {key}"}


@pytest.mark.parametrize("status", [307, 429, 500])
def test_a_request_is_sent_once(validate, mock, status):
    def refuse(_):
        raise Refusal(status, "not now")

    mock.on_chat = refuse
    assert f"HTTP {status} from /v1/chat/completions: not now" in validate("tools").stderr
    assert len(mock.chats) == 1


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.text = path.read_text(), [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_labels_the_published_figures(v41, mock, tmp_path):
    mock.faults = {"forgets the start"}
    flags = ("--lengths", "1K,2K", "--prompts", 1, "--requests", 10, "--tokens", 20, "--html", tmp_path / "report.html")
    result = v41("validate", "all", "--url", mock.url, *flags)
    page = Page(tmp_path / "report.html")
    assert [tag for tag, _ in page.tags].count("svg") == 4
    cells = [attributes["class"] for tag, attributes in page.tags if tag == "td" and "title" in attributes]
    assert cells == ["failed"] * 2 + ["passed"] * 4
    assert all(link.startswith("#") for link in re.findall(r"""(?:href=|src=|url\()["']?([^"')]*)""", page.source))
    for output in (page.text, result.stdout):
        assert "#1277, as published: 53.5 ms a round" in output
        assert "4 of 6 found" in output
        assert "Mock-Q2" in output and "2 mock cards" in output
    leads = re.findall(r"<b>[\d,.]+</b> tokens a second<br><span.*?>(\w+ \w+)", page.source.partition("<nav>")[0])
    assert leads == ["writing fresh", "reading a", "writing for"]


@pytest.mark.parametrize("is_v41", [True, False])
def test_published_figures_stand_beside_no_small_or_unknown_model(v41, mock, tmp_path, is_v41):
    mock.description["full_size"], mock.lacks = False, set() if is_v41 else {"/v41/status"}
    flags = ("--lengths", "2K", "--prompts", 1, "--tokens", 20, "--html", tmp_path / "report.html")
    result = v41("validate", "ttft", "decode", "turns", "--url", mock.url, *flags)
    page = Page(tmp_path / "report.html")
    assert result.returncode == 0 and "#1277" not in page.source + result.stdout
    assert ("2 mock cards" if is_v41 else "does not tell its weights or its hardware") in page.text


def test_a_models_words_stay_text(v41, mock, tmp_path):
    mock.says = HOSTILE
    result = v41("validate", "needle", "--url", mock.url, "--lengths", 300, "--html", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert HOSTILE.partition("\x1b")[0] in page.text
    assert "[bold]" in result.stdout
    assert "\x1b" not in result.stdout + page.source


def test_ctrl_c_keeps_what_was_measured(validate, mock, tmp_path):
    done = threading.Event()

    def interrupt(body):
        if len(body["messages"][0]["content"]) > 4000:
            os.kill(os.getpid(), signal.SIGINT)
            done.wait()

    mock.on_chat = interrupt
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        result = validate("needle", "tools", "--lengths", "300,3K", "--html", tmp_path / "report.html")
    finally:
        done.set()
        signal.signal(signal.SIGINT, previous)
    assert (result.returncode, result.report["ok"]) == (130, False)
    assert (result.check["status"], len(result.check["rows"])) == ("unfinished", 3)
    assert "no reply" in Page(tmp_path / "report.html").text
