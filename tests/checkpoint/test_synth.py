import errno
import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import typer
from gguf import GGMLQuantizationType as Type
from gguf import dequantize
from typer.testing import CliRunner

from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.formats import SUPPORTED_TYPES
from v41.checkpoint.reader import RankReader
from v41.checkpoint.slices import check_world_size
from v41.checkpoint.synth import (
    RELEASE,
    TINY,
    plan_checkpoint,
    random_blocks,
    release_shapes,
    write_checkpoint,
)
from v41.checkpoint.synth.geometries import with_layers
from v41.checkpoint.synth.writer import write_files
from v41.cli.synth import synth
from v41.errors import FaultError, InputError


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def run_synth(*arguments):
    app = typer.Typer()
    app.command()(synth)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("type", [*SUPPORTED_TYPES, Type.MXFP4], ids=lambda type: type.name)
@pytest.mark.parametrize("std", [0.005, 2.0])
def test_random_blocks_have_the_asked_moments(type, std):
    values = dequantize(random_blocks(type, 129, 768, np.random.default_rng(1), std), type)
    assert values.shape == (129, 768)
    assert abs(values.mean()) < 0.05 * std
    assert values.std() == pytest.approx(std, rel=0.1)
    # Independent values would give 0.18. Runs with offsets of their own make products of these matrices grow.
    assert values.reshape(-1, 32).mean(axis=1).std() < 0.3 * std


def test_random_blocks_refuse_what_they_cannot_make():
    rng = np.random.default_rng(0)
    for type, columns, std, cause in [
        (Type.Q4_K, 256, 1.0, "cannot make Q4_K"),
        (Type.Q5_K, 100, 1.0, "not whole Q5_K blocks"),
        (Type.IQ1_M, 256, 1e9, "does not fit FP16"),
    ]:
        with pytest.raises(ValueError, match=cause):
            random_blocks(type, 1, columns, rng, std)


def test_both_layouts_hold_the_same_model(synth_layouts):
    a, b = (open_checkpoint(synth_layouts[layout]) for layout in "AB")
    with RankReader(a, 1, 4) as from_a, RankReader(b, 1, 4) as from_b:
        for name in b.tensors:
            values = from_b.floats(name)
            assert np.isfinite(values).all() and values.any()
            np.testing.assert_array_equal(from_a.floats(name), values, err_msg=name)
    tokens = list(range(TINY.vocab_size))
    found = []
    for checkpoint in (a, b):
        table = checkpoint.engram_table
        offsets = table.byte_offsets(checkpoint.engram_hash.rows(tokens, 0, len(tokens)))
        found.append(np.fromfile(table.path, np.uint8)[offsets[..., None] + np.arange(table.row_bytes)])
    np.testing.assert_array_equal(*found)


def test_the_seed_decides_the_bytes(synth_dir, tmp_path):
    assert contents(write_checkpoint(tmp_path / "same", TINY).parent) == contents(synth_dir)
    other = contents(write_checkpoint(tmp_path / "other", TINY, seed=1).parent)
    assert all(other[name] != data for name, data in contents(synth_dir).items() if "00001" not in name)


def test_tiny_mixes_expert_types_and_splits_four_ways(synth_dir):
    tensors = open_checkpoint(synth_dir).tensors
    for matrix in ("gate", "down"):
        types = {tensors[f"blk.{layer}.ffn_{matrix}_exps.weight"].type for layer in range(TINY.layers)}
        assert types == {Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS}
    for world_size in (1, 2, 4):
        check_world_size(TINY, world_size)


@pytest.mark.parametrize("layout", "AB")
@pytest.mark.parametrize(
    "geometry",
    [
        with_layers(TINY, 5),
        with_layers(TINY, 8),
        replace(TINY, candidate_source_layer=None, engram_layers=(0, 2, 5), engram_max_ngram=2),
        replace(TINY, compress_ratios=(0, 1, 0, 2, 2, 0), engram_layers=(4,), heads=4, window=16, swiglu_limit=7.3),
    ],
)
def test_other_geometries_come_back_from_their_headers(tmp_path, layout, geometry):
    assert open_checkpoint(write_checkpoint(tmp_path, geometry, layout=layout, engram_buckets=2)).geometry == geometry


@pytest.mark.parametrize("layers", [5, 6, 11])
def test_few_layers_of_the_release_cover_every_role(layers):
    def roles(geometry):
        return {
            (ratio, layer in geometry.kv_source_layers, layer in geometry.index_source_layers)
            for layer, ratio in enumerate(geometry.compress_ratios)
        }

    geometry = release_shapes(layers=layers, experts=16)
    assert (geometry.layers, geometry.experts, geometry.hidden_size) == (layers, 16, RELEASE.hidden_size)
    # Five layers show reuse in the encoder only.
    assert roles(RELEASE) - roles(geometry) == ({(1, False, False)} if layers == 5 else set())
    assert any(map(geometry.reindexes, geometry.index_source_layers))


def test_types_are_replaced_by_kind_or_by_name(tmp_path):
    types = {"attn_kv": Type.F16, "blk.2.attn_kv.weight": Type.IQ4_NL, "per_layer_token_embd": Type.Q8_0}
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, TINY, layout="A", types=types))
    assert [checkpoint.tensors[f"blk.{layer}.attn_kv.weight"].type for layer in (1, 2)] == [Type.F16, Type.IQ4_NL]
    assert checkpoint.engram_table.type == Type.Q8_0


@pytest.mark.parametrize(
    ("types", "cause"),
    [
        ({"attn_qkv": Type.F16}, "no tensor or kind"),
        ({"attn_kv": Type.Q4_K}, "is Q4_K; v41 reads"),
        ({"attn_norm": Type.Q8_0}, "only as F32, F16 or BF16"),
        ({"per_layer_token_embd": Type.Q5_K}, "rows of 64 are not whole blocks of 256"),
    ],
)
def test_impossible_types_are_refused(types, cause):
    with pytest.raises(InputError, match=cause):
        plan_checkpoint(TINY, types=types)


def test_a_tensor_is_never_whole_in_memory(tmp_path):
    files = plan_checkpoint(TINY, engram_buckets=30_000)[-1:]
    tracemalloc.start()
    try:
        write_files(tmp_path, files)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < files[0].tensors[0].nbytes / 4


@pytest.mark.parametrize(
    ("failure", "reported"), [(OSError(errno.ENOSPC, "No space"), FaultError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_write_leaves_nothing(tmp_path, failure, reported):
    def fail(count):
        raise failure

    with pytest.raises(reported):
        write_files(tmp_path, plan_checkpoint(TINY), fail)
    assert not list(tmp_path.iterdir())


def test_the_command_reports_what_it_wrote(tmp_path):
    result = run_synth(tmp_path / "new" / "model", "--layers", 5, "--experts", 4, "--layout", "a", "--json")
    report = json.loads(result.stdout)
    checkpoint = open_checkpoint(tmp_path / "new" / "model")
    assert (checkpoint.layout, checkpoint.geometry.layers, checkpoint.geometry.experts) == ("A", 5, 4)
    drafter = open_drafter(find_drafter(checkpoint.path), checkpoint.geometry)
    assert (drafter.geometry.tap_layers, drafter.geometry.stages.experts) == ((2, 3, 4), 4)
    assert report["drafter"] == str(drafter.path)
    assert report["files"] == list(map(str, checkpoint.files + drafter.files))
    assert report["bytes"] == sum(path.stat().st_size for path in checkpoint.files + drafter.files)


def test_a_drafter_can_be_left_out(tmp_path, synth_dir):
    assert json.loads(run_synth(tmp_path, "--no-drafter", "--json").stdout)["drafter"] is None
    assert contents(tmp_path) == contents(synth_dir)
    assert find_drafter(tmp_path) is None


def test_the_command_never_overwrites(tmp_path):
    (tmp_path / "Synth-Engram-IQ4_NL.gguf").write_bytes(b"precious")
    with pytest.raises(InputError, match=r"Engram-IQ4_NL\.gguf already exists"):
        run_synth(tmp_path)
    assert contents(tmp_path) == {"Synth-Engram-IQ4_NL.gguf": b"precious"}
    with pytest.raises(InputError, match="is not a folder"):
        run_synth(tmp_path / "Synth-Engram-IQ4_NL.gguf" / "inside")


def test_the_command_checks_free_space_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match=r"needs 146\.2 GB, and .* has 1\.0 GB free"):
        run_synth(tmp_path / "model", "--geometry", "release")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "value", "cause"), [("--layers", 4, "5 or more"), ("--experts", 1, "too few"), ("--seed", -1, "0 or more")]
)
def test_the_command_refuses_bad_values(tmp_path, flag, value, cause):
    with pytest.raises(InputError, match=cause):
        run_synth(tmp_path, flag, value)
