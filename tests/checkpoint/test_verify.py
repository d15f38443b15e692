"""`v41 verify`, and what `v41 serve` says of the same faults."""

import hashlib
import json
import os
import shutil
import tarfile
from types import SimpleNamespace

import pytest

from tests.checkpoint.small_release import ENGRAM, small_releases
from tests.cli.conftest import v41  # noqa: F401
from tests.data_files import RELEASE_DIR
from tests.plugin.server.test_cache_config import POOL, settings
from v41.checkpoint import published
from v41.checkpoint.drafter.official_tensors import SHARD_NAMES
from v41.checkpoint.fetch import survey
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.verify import open_with_advice, verify_checkpoint
from v41.errors import InputError
from v41.plugin.launcher.cache_config import maker_of

# ruff: noqa: F811

DRAFTER = "dspark-Synth-Q8_0.gguf"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("V41_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def as_published(small_source, monkeypatch):
    monkeypatch.setattr(published, "RELEASES", small_releases(small_source))


@pytest.fixture
def copy_of(small_source, tmp_path):
    def copy(layout):
        folder = shutil.copytree(small_source / layout, tmp_path / "my model")
        shutil.copy(small_source / "drafter" / DRAFTER, folder)
        return folder

    return copy


def shard(folder, number):
    (path,) = folder.glob(f"*-0000{number}-of-*")
    return path


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def truncated(folder, other):
    os.truncate(shard(folder, 3), 100_000)
    return shard(folder, 3), "is truncated"


def cut_in_its_header(folder, other):
    os.truncate(shard(folder, 1), 100)
    return shard(folder, 1), "is truncated"


def missing(folder, other):
    (path := shard(folder, 4)).unlink()
    return path, "is missing"


def without_the_first(folder, other):
    (path := shard(folder, 1)).unlink()
    return path, "is missing"


def of_the_other_layout(folder, other):
    (path := shard(folder, 3)).unlink()
    shutil.copy(shard(other, 3), folder)
    return path, "two layouts cannot be mixed"


def renamed_from_the_other_layout(folder, other):
    shutil.copy(shard(other, 2), shard(folder, 2))
    return shard(folder, 2), "layouts cannot be mixed"


def without_engram(folder, other):
    (folder / ENGRAM).unlink()
    return "Engram", "is missing"


def truncated_engram(folder, other):
    os.truncate(folder / ENGRAM, 1000)
    return folder / ENGRAM, "is truncated"


def an_error_page(folder, other):
    shard(folder, 2).write_text("<html>Too many requests</html>")
    return shard(folder, 2), "is not a GGUF file"


@pytest.mark.parametrize("layout", "AB")
@pytest.mark.parametrize(
    "damage",
    [
        truncated,
        cut_in_its_header,
        missing,
        without_the_first,
        of_the_other_layout,
        renamed_from_the_other_layout,
        without_engram,
        truncated_engram,
        an_error_page,
    ],
)
def test_verify_and_serve_name_the_faulty_file(v41, copy_of, small_source, layout, damage):
    folder = copy_of(layout)
    path, cause = damage(folder, small_source / ("B" if layout == "A" else "A"))
    for arguments, status in ((["verify"], 1), (["serve", "--dry-run", "--model"], 2)):
        result = v41(*arguments, folder)
        assert result.returncode == status
        assert any(str(path) in line and cause in line for line in result.stderr.splitlines()), result.stderr


def test_files_that_are_each_sound_are_not_passed_off_as_a_checkpoint(v41, copy_of, small_source):
    folder = copy_of("A")
    assert "do not make a checkpoint" not in v41("verify", folder).stdout
    renamed_from_the_other_layout(folder, small_source / "B")
    table = v41("verify", folder).stdout
    assert "FAULTY" not in table and "do not make a checkpoint" in table


@pytest.mark.parametrize("layout", "AB")
def test_any_sound_checkpoint_passes_without_hashes(v41, copy_of, layout):
    folder = copy_of(layout)
    report = json.loads(v41("verify", folder, "--json").stdout)
    assert (report["ok"], report["published"]) == (True, None)
    assert {file["path"] for file in report["files"]} == set(map(str, folder.iterdir()))


def test_every_faulty_file_is_named_at_once_with_the_command_that_mends_them(v41, copy_of, as_published):
    folder = copy_of("B")
    os.truncate(shard(folder, 2), 100_000)
    flip_last_byte(shard(folder, 3))
    with shard(folder, 4).open("ab") as file:
        file.write(bytes(64))
    (folder / ENGRAM).unlink()
    os.truncate(folder / DRAFTER, 100_000)
    result = v41("verify", folder, "--json")
    report = json.loads(result.stdout)
    causes = [None, "truncated", "SHA-256", "after its last tensor", None, "is missing", "truncated"]
    for file, cause in zip(report["files"], causes, strict=True):
        assert cause in file["problem"] if cause else file["problem"] is None
    assert result.returncode == 1
    assert f"`v41 fetch '{folder}' --build IQ2_XXS --layout b`" in result.stderr


def test_hashes_are_remembered_by_size_and_time(v41, copy_of, as_published):
    folder = copy_of("A")
    assert "Not every file was hashed" in v41("verify", folder, "--quick").stdout
    assert "Hashing" in v41("verify", folder).stderr
    again = v41("verify", folder)
    assert "the hashes are sound" in again.stdout and "Hashing" not in again.stderr

    path, before = shard(folder, 2), shard(folder, 2).stat()
    flip_last_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert v41("verify", folder).returncode == 0
    assert f"{path} is damaged" in v41("verify", folder, "--rehash").stderr
    assert f"{path} is damaged" in v41("verify", folder, "--quick").stderr
    flip_last_byte(path)
    assert v41("verify", folder).returncode == 0


def test_a_cache_that_is_damaged_or_closed_only_costs_time(v41, copy_of, as_published, tmp_path):
    folder = copy_of("A")
    v41("verify", folder)
    for record in (tmp_path / "cache/hashes").iterdir():
        record.write_text("{")
    assert "Hashing" in v41("verify", folder).stderr
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    result = v41("verify", folder)
    assert result.returncode == 0 and "cannot remember" in result.stderr


def test_the_official_drafter_is_checked(v41, tiny_dir, tmp_path):
    with tarfile.open(tiny_dir / "dspark.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    drafter = tmp_path / "dspark"
    assert v41("verify", tiny_dir, "--draft", drafter).stdout.count(".safetensors") == 2
    os.truncate(drafter / SHARD_NAMES[1], 200_000)
    (problem,) = verify_checkpoint(tiny_dir, drafter, "new").problems
    assert f"{drafter / SHARD_NAMES[1]} is truncated" in problem
    assert v41("verify", tiny_dir, "--draft", "none").returncode == 0


def test_a_download_that_stopped_before_the_drafter_is_pointed_out(v41, copy_of, as_published):
    folder = copy_of("B")
    commands = (["verify", folder, "--quick"], ["serve", "--dry-run", "--model", folder])
    assert not any("no drafter" in v41(*command).stderr for command in commands)
    (folder / DRAFTER).unlink()
    for command in commands:
        result = v41(*command)
        assert result.returncode == 0 and "no drafter" in result.stderr and "`v41 fetch" in result.stderr
        assert "no drafter" not in v41(*command, "--draft", "none").stderr


def test_a_path_without_a_checkpoint_is_wrong_input(v41, tmp_path):
    assert [v41("verify", path).returncode for path in (tmp_path, tmp_path / "absent", "", "~nobody-41")] == [2] * 4


def test_a_mistyped_drafter_is_no_fault_of_the_files(v41, copy_of, as_published, tmp_path):
    result = v41("verify", copy_of("B"), "--draft", tmp_path / "absent")
    assert result.returncode == 2 and "absent does not exist" in result.stderr
    assert "Hashing" not in result.stderr and "v41 fetch" not in result.stderr


def test_the_table_agrees_with_the_release_rebuilt_from_its_tensors(releases):
    """The first shard and the Engram file have keys that we never saw, so only the others can be exact."""
    for layout, checkpoint in releases.items():
        (release,) = (each for each in published.RELEASES if (each.build, each.layout) == ("IQ2_XXS", layout))
        files = (*release.shards, release.engram)
        assert [file.name for file in files] == [path.name for path in checkpoint.files]
        assert [file.nbytes for file in files[1:-1]] == [path.stat().st_size for path in checkpoint.files[1:-1]]


def test_the_table_holds_the_published_sizes_and_hashes():
    _, *rows = (RELEASE_DIR / "files.tsv").read_text().splitlines()
    assert set(rows) == {
        f"{file.repository}\t{file.revision}\t{file.name}\t{size}\t{sha256}"
        for release in published.RELEASES
        for file in (*release.shards, release.engram, *release.official_drafter, release.converted_drafter)
        for sha256, size in file.versions.items()
    }


@pytest.fixture
def hashed_as(tmp_path, monkeypatch):
    """A published build in layout A, as sparse files with a version 1 record of each one's hash."""
    monkeypatch.setattr("v41.checkpoint.verify._check_gguf", lambda path: None)  # they have no headers

    def write(build, prefixes):
        (release,) = (each for each in published.RELEASES if (each.build, each.layout) == (build, "A"))
        (records := tmp_path / "cache/hashes").mkdir(parents=True)
        for number, file in enumerate((*release.shards, release.engram), start=1):
            sha256, nbytes = next(iter(file.versions.items()))
            (path := tmp_path / file.name).touch()
            os.truncate(path, nbytes)
            record = {"version": 1, "nbytes": nbytes, "modified_ns": path.stat().st_mtime_ns}
            record["sha256"] = prefixes.get(number, sha256).ljust(64, "0")
            name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
            (records / f"{name}.json").write_text(json.dumps(record))
        monkeypatch.setattr("v41.checkpoint.hashes.digest_of", lambda *_: pytest.fail("a record was not read"))
        return release, verify_checkpoint(tmp_path / release.shards[0].name, None, "new").files

    return write


@pytest.mark.parametrize(
    ("build", "prefixes"),
    [("IQ2_XXS", {4: "92e1b7aa"}), ("IQ1_M", {3: "fb1dd52e", 4: "25eb979d"}), ("IQ2_XS", {4: "18305a5a"})],
)
def test_atomicchats_shards_are_sound_and_are_kept(hashed_as, tmp_path, caplog, build, prefixes):
    release, files = hashed_as(build, prefixes)
    assert [file.problem for file in files] == [None] * 5
    assert {number for number, file in enumerate(files, start=1) if "AtomicChat" in file.note} == set(prefixes)
    assert all(item.sound for item in survey(tmp_path, release, drafter=False, replace=True))
    assert "neither" not in caplog.text


def test_a_mixture_of_two_publishers_shards_is_a_problem_and_is_not_served(hashed_as, tmp_path, caplog, monkeypatch):
    release, files = hashed_as("IQ1_M", {3: "fb1dd52e"})
    assert not any(file.problem for file in files)
    assert "neither one's model" in verify_checkpoint(files[0].path, None, "new").joint_problems[-1]
    opened = SimpleNamespace(files=[file.path for file in files])
    monkeypatch.setattr("v41.checkpoint.verify.open_checkpoint", lambda path: opened)
    with pytest.raises(InputError, match="neither one's model"):
        open_with_advice(files[0].path, check_hashes=True)
    files[3].path.unlink()
    survey(tmp_path, release, drafter=False, replace=False)
    assert "neither one's model" in caplog.text


@pytest.mark.parametrize("prefix", ["34d68c99", "25eb979d"], ids=["its own first digits", "another shard's"])
def test_a_hash_must_be_the_files_own_in_full(hashed_as, prefix):
    _, files = hashed_as("IQ1_M", {2: prefix})
    assert "or is another build" in files[1].problem


def test_serve_hashes_a_verified_file_again_once_it_has_changed(v41, copy_of, as_published, monkeypatch):
    monkeypatch.setattr("v41.plugin.launcher.launch.serve", lambda settings, plan: 0)
    folder = copy_of("B")
    assert v41("verify", folder).returncode == 0
    for status in (2, 0):  # damaged, and then mended
        flip_last_byte(folder / ENGRAM)
        os.utime(folder / ENGRAM, (0, status))
        result = v41("serve", "--model", folder)
        assert (result.returncode, "is hashed again" in result.stderr) == (status, True)
    assert "Hashing" not in v41("serve", "--model", folder).stderr


@pytest.mark.parametrize("command", [["verify"], ["fetch", "--dry-run", "--build", "IQ2_XXS", "--layout", "b"]])
def test_damage_that_was_found_and_mended_retires_stored_conversations(
    v41, copy_of, as_published, monkeypatch, command
):
    monkeypatch.setattr("v41.checkpoint.fetch.RELEASES", published.RELEASES)
    folder = copy_of("B")
    sound = shard(folder, 3).read_bytes()

    def identity():
        plan = SimpleNamespace(offload=0, pool=POOL)
        return maker_of(settings(), plan, open_checkpoint(folder), None).identity

    before = identity()
    v41(*command, folder)
    assert identity() == before
    flip_last_byte(shard(folder, 3))
    v41(*command, folder)
    shard(folder, 3).write_bytes(sound)
    assert identity() != before


def test_serve_refuses_what_verify_found_damaged_and_names_the_remedy(v41, copy_of, as_published):
    folder = copy_of("B")
    flip_last_byte(shard(folder, 3))
    assert v41("verify", folder).returncode == 1
    refused = v41("serve", "--dry-run", "--model", folder)
    assert refused.returncode == 2
    assert f"{shard(folder, 3)} is damaged" in refused.stderr and "`v41 fetch" in refused.stderr
    assert "--replace" in refused.stderr
    assert v41("serve", "--dry-run", "--model", folder, "--skip-checks").returncode == 0
