import json
import os

import pytest

from v41.checks.bench import engram as engram_bench

# Has io_uring forbidden, and is fastest with batches.
FAKE_FIO = """#!/bin/sh
echo "$@" >> "$0.calls"
case "$*" in
  *io_uring*) echo "fio: io_uring is not permitted" >&2; exit 1;;
  *batch*) rate=3000;;
  *) rate=1000;;
esac
echo "note: a remark"
echo '{"jobs": [{"read": {"iops": '$rate'}}]}'
"""
BRIEFLY = ("--rounds", 1, "--seconds", 0.01)


@pytest.fixture(autouse=True)
def short_passes(monkeypatch):
    monkeypatch.setattr(engram_bench, "_PASS_TOKENS", 16)
    monkeypatch.setattr(engram_bench, "_DECODE_STEPS", 3)


def test_the_reader_is_compared_with_fios_best_engine(v41, tmp_path, monkeypatch):
    fio, table = tmp_path / "fio", tmp_path / "table"
    fio.write_text(FAKE_FIO)
    fio.chmod(0o755)
    table.write_bytes(bytes(8 << 20))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    report = json.loads(v41("bench", "engram", "--file", table, "--readers", 7, *BRIEFLY, "--json").stdout)
    assert report["best_engine"] == "libaio, batched"
    assert report["ratio"] == report["reader_rates"][0] / 3000 > 0
    assert "not permitted" in report["fio_failures"]["io_uring"]
    for call in map(str.split, (tmp_path / "fio.calls").read_text().splitlines()):
        assert {"--readonly", f"--filename={table}", f"--bs={report['block_bytes']}"} <= set(call)
        assert "--iodepth=7" in call or "--numjobs=7" in call


def test_without_fio_the_reader_is_timed_alone(v41, synth_dir, monkeypatch):
    real_which = engram_bench.shutil.which
    monkeypatch.setattr(engram_bench.shutil, "which", lambda name: None if name == "fio" else real_which(name))
    result = v41("bench", "engram", "--model", synth_dir, *BRIEFLY)
    assert result.returncode == 0
    assert "Install fio" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((), "either --model or --file"), (("--file", "absent"), "not a file"), (("--file", __file__), "too few")],
)
def test_wrong_input_is_named(v41, arguments, cause):
    result = v41("bench", "engram", *arguments)
    assert result.returncode == 2
    assert cause in result.stderr
