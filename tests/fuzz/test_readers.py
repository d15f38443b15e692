"""A short, seeded run of the fuzzer, and the cases that its small files cannot reach."""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import v41
from tests.checkpoint.conftest import editable, originals, synth_layouts  # noqa: F401
from tests.fuzz import run
from v41.checkpoint.header import read_header
from v41.errors import InputError


def test_only_named_errors_come_out(pytestconfig):
    command = [sys.executable, "-m", run.__name__, "--cases=100"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for target, counts in json.loads(result.stdout).items():
        assert counts["read"] and counts["refused"], f"{target} never gets past the first check, or never trips one"


@pytest.mark.parametrize(
    ("reader", "outcome"),
    [
        (lambda: bytes(2 * run.SPARE_BYTES), "MemoryError"),
        (lambda: [None for _ in iter(int, 1) if False], "RuntimeError"),
    ],
)
def test_the_caps_catch_a_reader_without_bounds(monkeypatch, reader, outcome):
    monkeypatch.setattr(run, "CPU_SECONDS", 0.05)
    counts = run.outcomes(lambda folder: lambda random: reader, seed=0, cases=1)
    assert [name.split()[0] for name, count in counts.items() if count] == [outcome]


def test_a_damaged_count_in_a_large_file_is_not_believed(tmp_path):
    array_of_bytes = struct.pack("<Q1sIIQ", 1, b"k", 9, 0, 100 << 20)
    (path := tmp_path / "large.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + array_of_bytes)
    os.truncate(path, 40 * 10**9)
    with pytest.raises(InputError, match="claims 104,857,600 items"):
        read_header(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hyper_connection.sinkhorn_iterations", 2**30),
        ("attention.sliding_window", 2**30),
        ("attention.indexer.top_k", 2**30),
        ("attention.indexer.candidate_block_size", 2**40),
    ],
)
def test_a_size_that_no_tensor_vouches_for_is_bounded(editable, key, value):  # noqa: F811
    message = editable("B").set({key: value}).refusal()
    assert key in message and "at most" in message


def test_nothing_stored_is_loaded_with_pickle():
    """The ranks' messages to each other are pickled, but by the libraries, and never reach a disk."""
    loaders = re.compile(
        r"(import|from) (\w*pickle|marshal|shelve|dill|joblib)\b|torch\.load\b|allow_pickle|yaml\.unsafe"
    )
    sources = list(Path(v41.__file__).parent.rglob("*.py"))
    found = [path.name for path in sources if loaders.search(path.read_text())]
    assert found == ["probe_child.py"]  # it reads only a pipe from its own parent
