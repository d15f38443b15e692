"""Finding the projector, refusing a wrong one, and what `fetch`, `verify` and the plan make of it."""

import hashlib
import math
import shutil
from dataclasses import replace

import pytest

from tests.checkpoint.gguf_files import read_gguf, write_gguf
from tests.vision import BIASES, PROJECTOR
from v41.checkpoint import published
from v41.checkpoint.fetch import survey
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.projector import RELEASE_VISION, find_projector, open_projector, projector_shapes
from v41.checkpoint.published import RELEASES, PublishedFile
from v41.checkpoint.verify import verify_checkpoint
from v41.cli.projector_choice import fit_projector
from v41.engine.images import shared_tower
from v41.errors import InputError
from v41.settings.choices import gather


@pytest.fixture
def folder(seeing_dirs, tmp_path, monkeypatch):
    monkeypatch.setenv("V41_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(seeing_dirs["A"], tmp_path / "model", symlinks=True)


@pytest.fixture
def release(folder, monkeypatch):
    """Makes the files in `folder` the published ones."""

    def like(path):
        data = path.read_bytes()
        return PublishedFile("a/b", "main", path.name, {hashlib.sha256(data).hexdigest(): len(data)})

    *shards, engram = map(like, open_checkpoint(folder).files)
    own = replace(RELEASES[0], shards=tuple(shards), engram=engram, projector=like(PROJECTOR), image_bias=like(BIASES))
    monkeypatch.setattr(published, "RELEASES", [own])
    return own


def rewrite(folder, content):
    (folder / PROJECTOR.name).unlink()
    (folder / PROJECTOR.name).write_bytes(content)


def chosen(folder, flag=None, **options):
    return fit_projector(gather({"mmproj": flag}), open_checkpoint(folder), **options)["mmproj"].value


def test_the_releases_tensors_have_the_published_size():
    shapes = projector_shapes(RELEASE_VISION).values()
    assert (len(shapes), sum(math.prod(shape) * (2 if len(shape) == 2 else 4) for shape in shapes)) == (
        298,
        972_189_696,
    )
    assert all((release.image_bias is None) == (release.layout == "B") for release in RELEASES)


def test_it_is_found_beside_the_model_or_one_folder_up_unless_turned_off(folder):
    assert (chosen(folder), chosen(folder, "none")) == (folder / PROJECTOR.name, None)
    moved = (folder / PROJECTOR.name).rename(folder.parent / PROJECTOR.name)
    assert find_projector(folder) == moved
    moved.unlink()
    assert (chosen(folder), chosen(folder, str(PROJECTOR))) == (None, PROJECTOR)


def test_both_layouts_have_one_identity_and_other_weights_another(seeing_dirs, folder):
    def identity(path):
        checkpoint = open_checkpoint(path)
        projector = open_projector(path, checkpoint)
        with shared_tower(projector.geometry, checkpoint.geometry, projector.values(), half=False) as tower:
            return tower.identity

    rewrite(folder, PROJECTOR.read_bytes()[:-4] + bytes(4))
    assert identity(seeing_dirs["A"]) == identity(seeing_dirs["B"]) != identity(folder)
    rewrite(folder, PROJECTOR.read_bytes()[:-4] + b"\xff" * 4)
    with pytest.raises(InputError, match=r"v\.image_newline has values that are NaN"):
        identity(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"general.architecture": "deepseek4-vision"}, "the release before 1017"),
        ({"clip.projector_type": "gemma3"}, "another model.*'gemma3'"),
        ({"clip.vision.projection_dim": 4096}, "another model: its embeddings have 4096"),
        ({"clip.vision.patch_size": 16}, "patch_size is 16"),
        ({"clip.vision.block_count": 4}, r"lacks v\.blk\.3"),
    ],
)
def test_a_wrong_projector_is_refused_by_name(folder, caplog, change, cause):
    path, (metadata, tensors) = folder / PROJECTOR.name, read_gguf(PROJECTOR)
    path.unlink()
    write_gguf(path, metadata | change, tensors)
    with pytest.raises(InputError, match=f"{path.name}.*{cause}"):
        chosen(folder, str(path))
    assert chosen(folder) is None and path.name in caplog.text  # one that was only found leaves a server of text


def test_layout_a_needs_its_bias_file_and_a_model_its_image_token(folder, tiny):
    (folder / BIASES.name).unlink()
    with pytest.raises(InputError, match=f"needs {folder / BIASES.name}"):
        open_projector(folder, open_checkpoint(folder))
    with pytest.raises(InputError, match="vocabulary lacks"):
        open_projector(PROJECTOR, tiny)


def test_only_its_hash_tells_another_releases_tower(folder, release):
    path = folder / PROJECTOR.name
    report = verify_checkpoint(folder, None, "new", path)
    assert [(file.path.name, file.note) for file in report.files[-2:]] == [
        (name, "the published hash") for name in (PROJECTOR.name, BIASES.name)
    ]
    assert report.problems == [] and chosen(folder, check_hash=True) == path
    rewrite(folder, PROJECTOR.read_bytes()[:-4] + bytes(4))
    assert "the tower of another release" in verify_checkpoint(folder, None, "new", path).problems[0]
    with pytest.raises(InputError, match="the tower of another release"):
        chosen(folder, str(path), check_hash=True)


def test_fetch_gets_what_is_missing_of_both_files(folder, release):
    def wanted(projector):
        return [item.path for item in survey(folder, release, False, False, projector) if item.needs_download]

    assert wanted(True) == []
    (folder / PROJECTOR.name).unlink()
    (folder / BIASES.name).unlink()
    (folder / BIASES.name).write_text("Not found")
    assert (wanted(True), wanted(False)) == ([folder / PROJECTOR.name, folder / BIASES.name], [])
