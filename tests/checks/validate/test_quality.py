"""`quality` on a mock whose loss is known, with its texts from a stand-in for their host."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from math import inf, nan
from random import Random
from statistics import fmean

import pytest
from pytest import approx

from tests.checks.validate.mock_server import encode, loss_of
from tests.checks.validate.test_checks import SMALL, assert_fails
from tests.checks.validate.test_command import Page
from v41.checks.validate.texts import PUBLISHED_TEXTS

K = 1024
NAMES = ("ja-kokoro.txt", "en-holmes.txt")


def made_up(characters, seed=0):
    """Random text that shares no character with the filler."""
    return "".join(Random(seed).choices("0123456789é語", k=characters))


STAND_INS = {
    each.name: f"{made_up(each.characters - len(each.ending), each.name)}{each.ending}\n" for each in PUBLISHED_TEXTS
}


def mean_loss(*pieces):
    return fmean(loss_of(*pair) for piece in pieces for pair in pairwise(piece))


class _Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        content = STAND_INS[self.path.removeprefix("/texts/")].encode()
        fault = self.server.fault if self.path.endswith(NAMES[1]) else None
        self.send_response(404 if fault == "404" else 200)
        if fault == "cut":
            self.send_header("Content-Length", str(len(content)))
        if fault == "cut chunk":
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        sent = {None: content, "cut chunk": b"ffff\r\n123", "login page": b"<html>Log in</html>"}
        self.wfile.write(sent.get(fault, content[:30_000]))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("V41_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path / "cache" / "texts"


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Host) as listener:
        listener.asked, listener.fault = [], None
        listener.flags = ("--texts-url", f"http://127.0.0.1:{listener.server_port}/texts/")
        thread = threading.Thread(target=listener.serve_forever, args=(0.01,))
        thread.start()
        yield listener
        listener.shutdown()
        thread.join()


@pytest.fixture
def text(tmp_path):
    """Saves a file, and returns the flag that names it."""

    def save(content, name="own.txt"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--text={path}"

    return save


def test_the_published_pieces_are_scored_and_set_beside_the_published_loss(validate, mock, host):
    mock.key = "a-key-made-up-for-the-tests"
    result = validate("quality", *host.flags, "--api-key", mock.key)
    assert result.returncode == 0, result.stderr
    pieces = [[0, *encode(STAND_INS[name])[479 * i : 479 * i + 479]] for name in NAMES for i in range(12)]
    assert mock.scored[:24] == pieces
    summary = result.check["summary"]
    assert (summary["mean_loss"], summary["tokens"]) == (approx(mean_loss(*pieces)), 24 * 479)
    assert (summary["published"]["mean_loss"], len(result.check["rows"])) == (1.047, 24)
    assert "The published loss of 1.047 is 05yuki's own" in result.stderr
    assert host.asked == [(f"/texts/{name}", None) for name in NAMES]


@pytest.mark.parametrize(
    ("loss", "status", "words"),
    [(1.076, 0, "1.0760, against the published"), (1.078, 1, "more than 0.03 above"), (0.1, 0, "below even")],
)
def test_the_published_loss_has_a_margin(validate, mock, host, loss, status, words):
    mock.logprob = lambda *_: -loss
    result = validate("quality", *host.flags, "--lengths", "1K")
    assert (result.returncode, result.report["ok"]) == (status, not status)
    assert words in result.stderr


def test_the_texts_are_downloaded_once_and_again_if_damaged(validate, host, cache):
    for _ in range(2):
        assert validate("quality", *host.flags, "--lengths", "1K").returncode == 0
    assert len(host.asked) == 2
    (cache / NAMES[0]).write_bytes((cache / NAMES[0]).read_bytes()[:-9])
    assert validate("quality", *host.flags, "--lengths", "1K").check["summary"]["published"]
    assert len(host.asked) == 3


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("404", "HTTP 404"),
        ("cut", "what came is not the whole"),
        ("cut without a length", "what came is not the whole"),
        ("cut chunk", "the transfer was cut short"),
        ("login page", "what came is not the whole"),
    ],
)
def test_a_failed_download_is_named_and_not_kept(validate, mock, host, cache, fault, words):
    host.fault = fault
    result = validate("quality", *host.flags)
    assert (result.returncode, mock.chats) == (1, [])
    assert f"v41: error: cannot download en-holmes.txt: {words}" in result.stderr
    assert [path.name for path in cache.iterdir()] == [NAMES[0]]


def test_without_a_network_the_texts_can_be_passed_by_hand(validate, mock, text):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        folder = f"http://127.0.0.1:{ours.getsockname()[1]}"
        result = validate("quality", "--texts-url", folder)
    assert result.returncode == 1
    for words in ("refused", f"{folder}/{NAMES[1]}", "quality --text ja-kokoro.txt --text en-holmes.txt"):
        assert words in result.stderr

    mock.logprob = lambda *_: -2.0
    saved = [text(f"\ufeff{STAND_INS[name]}\n".replace("\n", "\r\n"), f"copy of {name}") for name in NAMES[::-1]]
    assert_fails(validate("quality", *saved, "--lengths", "1K"), "above the published 1.047")


def test_other_texts_are_not_held_to_the_published_loss(validate, mock, text):
    mock.logprob = lambda *_: -2.0
    first, second = (text(STAND_INS[name], name) for name in NAMES)
    for flags in ([first], [first, second, text("more")], [first, text(STAND_INS[NAMES[1]][5:], f"cut/{NAMES[1]}")]):
        result = validate("quality", *flags, "--lengths", "1K")
        assert (result.returncode, result.check["summary"]["published"]) == (0, None)
        assert "1.047" not in result.stdout + result.stderr
        assert "was not judged" in result.stderr


def test_the_mean_is_over_tokens_and_can_be_held_to_a_figure(validate, mock, text):
    long, short = made_up(500), "x"
    flags = (text(long), text(short, "other/own.txt"))
    expected = mean_loss([0, *encode(long)[:479]], [0, *encode(long)[479:]], [0, *encode(short)])
    check = validate("quality", *flags, "--expect-loss", expected - 0.029).check
    assert (check["status"], check["summary"]["mean_loss"]) == ("passed", approx(expected))
    assert ([row["tokens"] for row in check["rows"]], check["summary"]["by_depth"]) == ([479, 21, 1], [])
    assert len({row["text"] for row in check["rows"]}) == 2
    assert_fails(validate("quality", *flags, "--expect-loss", expected - 0.031), "above the expected")


def test_a_bom_and_crlf_change_nothing(validate, mock, text):
    for content in ("one\ntwo é\n", "\ufeffone\r\ntwo é\r\n"):
        assert validate("quality", text(content)).returncode == 0
    assert mock.scored == [[0, *encode("one\ntwo é\n")]] * 2


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (b"", [], "own.txt, which is empty"),
        ("\ufeff\r\n", [], "which is empty"),
        ("café".encode("latin-1"), [], "own.txt, which is not UTF-8"),
        ("text".encode("utf-16"), [], "which is not UTF-8"),
        ("text", ["--text", "no/such.txt"], "such.txt, which cannot be read: No such file"),
        ("text", ["--text", "."], "Is a directory"),
        ("text", ["--expect-loss", "nan"], "expect-loss"),
        ("text", ["--lengths", "4K"], "--lengths can go up to 4,095"),
        ("text", ["--max-model-len", 480], "needs a context of 481"),
    ],
)
def test_wrong_input_is_refused_before_anything_runs(validate, mock, text, content, flags, words):
    result = validate("tools", "quality", text(content), *flags)
    assert (result.returncode, result.stdout, mock.chats) == (2, "", [])
    assert words in result.stderr


@pytest.mark.parametrize("logprob", [nan, -inf, inf, None, -9999.0, 0.5])
@pytest.mark.parametrize("position", [7, 1500])
def test_a_log_probability_that_cannot_be_fails(validate, mock, text, logprob, position):
    mock.logprob = lambda at, *_: logprob if at == position else -1.0
    result = validate("quality", text(made_up(2000)))
    assert_fails(result, f"the log-probability at position {position:,} is")
    assert result.check["summary"]["mean_loss"] == (None if position < 480 else 1)


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("prompt_logprobs", "gives no prompt_logprobs"),
        ("/tokenize", "HTTP 404 from /tokenize"),
        ("BOS", "tokenizer has no"),
        ("truncates", "scored 201 positions of a prompt of 480"),
        ("scores other tokens", "did not score the token at position 1"),
    ],
)
def test_a_server_that_cannot_score_fails_once(validate, mock, text, flaw, words):
    mock.lacks = mock.faults = {flaw}
    result = validate("quality", text(made_up(2000)))
    assert_fails(result, words)
    assert len(result.check["failures"]) == 1


def test_a_text_longer_than_the_context_fills_it(validate, mock, text):
    ids = encode(content := made_up(9000))
    result = validate("quality", text(content))
    assert mock.scored[12] == [0, *ids[:4094]]
    depths = result.check["summary"]["by_depth"]
    assert [(row["start"], row["stop"], row["tokens"]) for row in depths] == [
        (0, K, K - 1),
        (K, 2 * K, K),
        (2 * K, 4095, 2047),
    ]
    assert depths[1]["loss"] == approx(mean_loss(ids[K - 2 : 2 * K - 1]))
    assert "covers the first 5,748 tokens" in result.stderr


def test_a_text_longer_than_tokenize_takes_arrives_whole(validate, mock, text):
    mock.context, mock.logprob = None, lambda *_: -1
    content = "語" * 50_000 + "the end"
    assert validate("quality", text(content), "--max-model-len", "64K").returncode == 0
    assert mock.scored[12] == [0, *encode(content)]


@pytest.mark.parametrize("depth", [4 * K, 64 * K])
def test_a_jump_shows_where_it_starts(validate, mock, host, depth):
    """The published texts reach 128K among filler, whose own loss must count nowhere."""
    mock.context = 512 * K
    words = set(encode("".join(STAND_INS.values())))
    mock.logprob = lambda at, _, token: -1 - 0.5 * (at >= depth) if token in words else -50
    result = validate("quality", *host.flags)
    depths = result.check["summary"]["by_depth"]
    assert [row["stop"] for row in depths] == [K << power for power in range(8)]
    assert sum(row["tokens"] for row in depths) == sum(map(len, STAND_INS.values()))
    for row in depths:
        deep = row["start"] >= depth
        assert (row["loss"], row["change"], row["jumps"]) == (approx(1 + 0.5 * deep), approx(0.5 * deep), deep)
    assert f"it jumps at {depth // K}K to {2 * depth // K}K" in result.stderr


def test_a_harder_passage_is_no_jump(validate, mock, text):
    mock.logprob = lambda at, _, token: -5 if token == ord("b") else -1
    depths = validate("quality", text("a" * (2 * K - 1) + "b" * K)).check["summary"]["by_depth"]
    assert [(row["loss"], row["change"], row["jumps"]) for row in depths] == [(1, 0, False)] * 2 + [(5, 0, False)]


def test_all_takes_in_quality_only_when_asked(validate, host, text):
    def names(*arguments):
        result = validate("all", *arguments, *SMALL, "--requests", 2, "--calls", 1, "--tokens", 20, *host.flags)
        assert result.returncode == 0, result.stderr
        return list(result.report["checks"])

    assert "quality" not in names()
    assert (names(text("Some words."))[-2:], host.asked) == (["soak", "quality"], [])
    assert names("quality")[-2:] == ["soak", "quality"]


def test_the_report_has_both_tables_and_a_files_name_stays_text(validate, text, tmp_path):
    flags = (text(STAND_INS[name], f"<img src=x>\x1b{name}") for name in NAMES)
    validate("quality", *flags, "--html", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("svg"), tags.count("table"), tags.count("img")) == (1, 2, 0)
    for words in ("<img src=x>", "1K to 2K", "1.047 is 05yuki's own"):
        assert words in page.text
    assert "\x1b" not in page.source
