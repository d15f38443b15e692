"""Finding a checkpoint's files, wherever users put them."""

import os
from pathlib import Path

import pytest

from tests.checkpoint.editable import refusal
from tests.checkpoint.gguf_files import write_gguf
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY

layouts = pytest.mark.parametrize("layout", "AB")
ENGRAM = "Synth-Engram-IQ4_NL.gguf"
SHARD_6 = "Synth-00006-of-00006.gguf"


@layouts
def test_a_folder_or_any_of_its_files_opens(synth_layouts, layout):
    folder = synth_layouts[layout]
    files = tuple(sorted(folder.iterdir()))
    for path in (folder, *files):
        checkpoint = open_checkpoint(path)
        assert (checkpoint.path, checkpoint.files) == (files[0], files)
        assert (checkpoint.layout, checkpoint.geometry) == (layout, TINY)


@layouts
def test_either_engram_header_serves_either_backbone(editable, layout):
    model, other = editable(layout), editable("B" if layout == "A" else "A")
    model.engram = other.engram
    checkpoint = model.open()
    assert checkpoint.engram_table.rows == sum(tensor.shape[0] for tensor in other.engram.tensors.values())
    assert len(checkpoint.engram_table.parts) == len(other.engram.tensors)


@pytest.mark.parametrize("header", "AB")
def test_the_split_name_of_the_engram_file_comes_first(editable, header):
    model = editable("B")
    model.engram = editable(header).engram
    model.engram.name = SHARD_6
    folder = model.write()
    (folder / ENGRAM).write_bytes(b"not this one")
    assert open_checkpoint(folder).engram_table.path == folder / SHARD_6


@layouts
def test_the_engram_file_may_be_one_folder_up(editable, layout, monkeypatch):
    folder = editable(layout).write()
    moved = (folder / ENGRAM).rename(folder.parent / ENGRAM)
    monkeypatch.chdir(folder)
    assert open_checkpoint(Path(".")).engram_table.path == moved


@layouts
def test_links_into_a_hub_cache_are_not_resolved(synth_layouts, tmp_path, layout):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, path in enumerate(synth_layouts[layout].iterdir()):
        os.link(path, blobs / f"{number:064x}")
        (snapshot / path.name).symlink_to(f"../../blobs/{number:064x}")
    (second,) = snapshot.glob("*-00002-*")
    assert {path.parent for path in open_checkpoint(second).files} == {snapshot}
    second.resolve().unlink()
    assert f"{second} is a broken link" in refusal(snapshot)


def test_files_published_beside_the_model_are_passed_over(editable):
    folder = editable("B").write()
    for name in ("mmproj-BF16.gguf", "dspark-Q8_0.gguf", "engram-IQ4_NL.gguf", "._Synth.gguf", "chat_template.jinja"):
        (folder / name).write_bytes(b"unread")
    (folder / "Synth-Engram-link.gguf").symlink_to(ENGRAM)
    assert open_checkpoint(folder).engram_table.path.resolve() == folder / ENGRAM


def test_a_merged_file_that_holds_its_table_opens(editable):
    model = editable("B").set({"split.count": 0})
    tensors = {name: tensor for file in (*model.shards, model.engram) for name, tensor in file.tensors.items()}
    model.folder.mkdir()
    write_gguf(model.folder / "merged.gguf", model.metadata, tensors)
    assert open_checkpoint(model.folder).files == (model.folder / "merged.gguf",)


def test_a_folder_of_several_builds_is_refused_but_each_opens(editable):
    editable("A").write()
    folder = editable("B").write()
    names = ("Synth-00001-of-00004.gguf", "Synth-00001-of-00006.gguf")
    assert f"several builds; name one by its first shard: {names[0]}, {names[1]}" in refusal(folder)
    assert [open_checkpoint(folder / name).layout for name in names] == ["A", "B"]


def test_several_engram_files_are_refused(editable):
    folder = editable("B").write()
    (folder / "Synth-Engram-Q6_K.gguf").write_bytes(b"another")
    assert f"several Engram files ({ENGRAM}, Synth-Engram-Q6_K.gguf)" in refusal(folder)


@layouts
@pytest.mark.parametrize("number", [1, 2, 4])
def test_a_missing_shard_is_named(editable, layout, number):
    folder = editable(layout).write()
    (path,) = folder.glob(f"*-0000{number}-of-*")
    path.unlink()
    assert f"the shard {path} is missing" in refusal(folder)


@pytest.mark.parametrize(("layout", "wanted"), [("A", ENGRAM), ("B", f"{SHARD_6} or *Engram*.gguf")])
def test_a_missing_engram_file_is_named(editable, layout, wanted):
    folder = editable(layout).write()
    (folder / ENGRAM).unlink()
    assert f"Engram file is missing: {wanted} is neither in {folder} nor in {folder.parent}" in refusal(folder)


def test_a_renamed_first_shard_is_refused(editable):
    model = editable("A")
    model.shards[0].name = "model.gguf"
    assert "first of 4 shards by its header, and of 1 by its name" in refusal(model.write() / "model.gguf")


def test_a_path_without_a_model_is_refused(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "holds no model (no .gguf file)" in refusal(tmp_path)
    (tmp_path / ENGRAM).touch()
    assert f"holds no model (only {ENGRAM})" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe.gguf")
    assert "not a regular file" in refusal(tmp_path / "pipe.gguf")
