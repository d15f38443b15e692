"""`v41 bench cache`, and what `v41 bench rehearsal` does without a GPU."""

import json

import numpy as np
import pytest

from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY
from v41.cli.bench import reference_box
from v41.memory.experts.trace import TraceWriter

TINY_SHAPE = TINY.layers, TINY.experts, TINY.experts_per_token


@pytest.fixture(scope="module")
def planned(synth_dir):
    return reference_box.plan_reference_box(open_checkpoint(synth_dir))


@pytest.fixture
def bench_cache(v41, synth_dir, planned, monkeypatch):
    monkeypatch.setattr(reference_box, "plan_reference_box", lambda checkpoint: planned)  # planning takes a second
    return lambda *arguments: v41("bench", "cache", "--model", synth_dir, *arguments)


def write_trace(path, shape, rounds, rows=1):
    layers, experts, picks = shape
    writer = TraceWriter(path, *shape)
    for index in range(rounds):
        writer.round((index * picks + np.tile(np.arange(picks), (layers, rows, 1))) % experts)
    writer.close()
    return path


def test_a_synthetic_run_says_so(bench_cache):
    result = bench_cache("--rounds", 40)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("SYNTHETIC")
    assert "no misses to divide by" in result.stdout  # the whole of this model is resident


def test_a_recorded_trace_is_replayed_up_to_where_it_was_cut(bench_cache, tmp_path):
    path = write_trace(tmp_path / "trace", TINY_SHAPE, rounds=41)
    path.write_bytes(path.read_bytes()[:-1])
    report = json.loads(bench_cache("--trace", path, "--resident", 0.75, "--json").stdout)
    assert (report["synthetic"], report["cut_short"], report["counted_rounds"]) == (False, True, 30)
    assert report["ours"]["resident"] == pytest.approx(0.75, abs=0.05)
    # Going round more experts than it holds, an LRU misses every time.
    assert report["ours"]["lru_misses"] == TINY.layers * TINY.experts_per_token > report["ours"]["belady_misses"]


def test_wrong_input_is_named(bench_cache, tmp_path):
    causes = {
        ("--trace", tmp_path / "absent"): "cannot read",
        ("--trace", write_trace(tmp_path / "other", (3, 8, 2), rounds=1)): "3 layers that pick 2 of 8",
        ("--trace", write_trace(tmp_path / "empty", TINY_SHAPE, rounds=0)): "no decode round",
        ("--trace", write_trace(tmp_path / "wide", TINY_SHAPE, rounds=1, rows=49)): "49 rows",
        **{("--rounds", 1, "--resident", share): "residency of" for share in ("0", "1.5", "nan")},
    }
    for arguments, cause in causes.items():
        result = bench_cache(*arguments)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_the_rehearsal_names_what_it_lacks(v41, tmp_path):
    result = v41("bench", "rehearsal")
    assert (result.returncode, "needs a GPU" in result.stderr) == (1, True)
    result = v41("bench", "rehearsal", "--timeline", tmp_path / "absent" / "timeline.json")
    assert (result.returncode, "writable folder" in result.stderr) == (2, True)
