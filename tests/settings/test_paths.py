from pathlib import Path

import pytest

from v41.errors import FaultError
from v41.settings.paths import cache_dir, default_state_dir, host_compiler


def test_cache_dir_precedence(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("V41_CACHE_DIR", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_dir() == Path("/home/someone/.cache/v41")
    monkeypatch.setenv("XDG_CACHE_HOME", "/var/cache")
    assert cache_dir() == Path("/var/cache/v41")
    monkeypatch.setenv("V41_CACHE_DIR", "here")
    assert cache_dir() == tmp_path / "here"


def test_the_state_follows_xdg(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_STATE_HOME", "")
    assert default_state_dir() == Path("/home/someone/.local/state/v41")
    monkeypatch.setenv("XDG_STATE_HOME", "/var/lib")
    assert default_state_dir() == Path("/var/lib/v41")


def test_host_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(FaultError, match="no C\\+\\+ compiler"):
        host_compiler()
    (tmp_path / "c++").touch(0o755)
    assert host_compiler() == str(tmp_path / "c++")
    monkeypatch.setenv("CXX", "clang++")
    with pytest.raises(FaultError, match="CXX is 'clang"):
        host_compiler()
    (tmp_path / "clang++").touch(0o755)
    assert host_compiler() == str(tmp_path / "clang++")
