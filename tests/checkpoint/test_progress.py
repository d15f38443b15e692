import io
import sys
from types import SimpleNamespace

from v41.checkpoint import progress
from v41.checkpoint.progress import loading_bar


def test_a_log_gets_an_occasional_line(capsys, caplog, monkeypatch):
    caplog.set_level("INFO", "v41")
    seconds = iter([0, 4, 10, 15, 20, 20])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    with loading_bar(4 * 10**9, "Loading", enabled=True) as advance:
        for _ in range(4):
            advance(10**9)
    assert capsys.readouterr().out == ""
    assert caplog.messages == [
        "Loading: 2.0 GB of 4.0 GB, 200.0 MB/s, 0:00:10 left",
        "Loading: 4.0 GB of 4.0 GB, 200.0 MB/s, 0:00:00 left",
        "Loading: 4.0 GB in 20.0 s",
    ]


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("COLUMNS", "100")
    with loading_bar(4 * 10**9, "Loading [rank 0]", enabled=True) as advance:
        advance(10**9)
    assert all(text in terminal.getvalue() for text in ("Loading [rank 0]", "━", "1.0/4.0 GB"))


def test_disabled_it_prints_nothing(capsys):
    with loading_bar(10, "Loading", enabled=False) as advance:
        advance(10)
    assert capsys.readouterr() == ("", "")
