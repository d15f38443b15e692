"""`v41 fetch` against a stand-in for the hub. The hub's library reads its variables once, so each run is a process."""

import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tests.checkpoint import small_release
from tests.checkpoint.small_release import ENGRAM, small_releases
from tests.checkpoint.stand_in_hub import Hub, serving
from v41.checkpoint import published
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.official_tensors import SHARD_NAMES
from v41.checkpoint.fetch import check_folder, choose_release, sole_writer, survey
from v41.checkpoint.files import open_checkpoint
from v41.cli.main import app
from v41.errors import FaultError, InputError

MIB = 1 << 20
B2, B3, B4 = (f"Synth-0000{number}-of-00006.gguf" for number in (2, 3, 4))


@pytest.fixture
def hub(small_source):
    files = {}
    for release in small_releases(small_source):
        folders = dict.fromkeys((*release.shards, release.engram), release.layout)
        folders |= dict.fromkeys((*release.official_drafter, release.converted_drafter), "drafter")
        for file, folder in folders.items():
            files[file.repository, file.revision, file.name] = (small_source / folder / file.name).read_bytes()
    with serving(Hub(files)) as hub:
        yield hub


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my models" / "v4.1"


@pytest.fixture
def v41(hub, small_source, tmp_path, pytestconfig):
    def run(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "no_proxy": "*"}
        environment |= {"V41_CACHE_DIR": str(tmp_path / "cache")} | variables
        command = [sys.executable, "-m", small_release.__name__, small_source, *arguments]
        result = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert "Traceback" not in result.stderr
        return result

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith(".lock")}


def test_it_gets_exactly_the_needed_files_through_a_cut_a_wrong_byte_and_a_429(v41, hub, folder, small_source):
    hub.faults |= {B2: ["cut", "cut"], B3: ["flip"], B4: [429, 503]}
    result = v41("fetch", folder, HF_TOKEN="secret")
    assert result.returncode == 0, result.stderr
    drafter = {name: (small_source / "drafter" / name).read_bytes() for name in SHARD_NAMES}
    wanted = contents(small_source / "B") | drafter
    assert contents(folder) == wanted
    assert not any(hub.faults.values())
    # A cut costs no byte, and a wrong byte costs its file.
    assert hub.sent == {name: len(data) * (2 if name == B3 else 1) for name, data in wanted.items()}
    assert f"{B3} arrived damaged" in result.stderr
    assert hub.tokens == {"hub": {"Bearer secret"}, "cdn": {None}}
    assert (open_checkpoint(folder).layout, find_drafter(folder)) == ("B", folder)

    hub.sent.clear()
    again = v41("fetch", folder, "--json")
    assert {file["action"] for file in json.loads(again.stdout)["files"]} == {"keep"}
    assert not hub.sent
    assert "Hashing" not in again.stderr


def test_a_download_that_broke_off_goes_on_in_the_next_run(v41, hub, folder, small_source):
    hub.broken_from[B2] = 2 * MIB
    broken = v41("fetch", folder, "--no-drafter")
    assert broken.returncode == 1
    assert f"cannot get {B2} from {hub.url}" in broken.stderr and "Run the same command again" in broken.stderr
    assert not (folder / B2).exists()

    hub.broken_from.clear()
    hub.sent.clear()
    assert v41("fetch", folder, "--no-drafter").returncode == 0
    assert contents(folder) == contents(small_source / "B")
    assert hub.sent[B2] == (folder / B2).stat().st_size - 2 * MIB


def test_it_mends_the_other_layout_and_loses_nothing(v41, hub, folder, small_source):
    shutil.copytree(small_source / "A", folder)
    sound, cut, damaged, missing = sorted(folder.glob("*-of-*"))
    os.truncate(cut, MIB + 1)
    own_bytes = damaged.read_bytes()[:-1] + b"?"
    damaged.write_bytes(own_bytes)
    missing.unlink()
    (folder / ENGRAM).unlink()
    shutil.copy(small_source / "B" / ENGRAM, folder.parent)
    (drafter,) = (small_source / "drafter").glob("*.gguf")
    (folder / "draft").mkdir()
    shutil.copy(drafter, folder / "draft")

    plan = json.loads(v41("fetch", folder, "--replace", "--dry-run", "--json").stdout)
    assert [file["action"] for file in plan["files"]] == ["keep", "resume", "replace", "download", "keep", "keep"]
    assert (plan["layout"], hub.sent, cut.stat().st_size) == ("A", {}, MIB + 1)

    assert v41("fetch", folder, "--replace").returncode == 0
    sizes = {path.name: path.stat().st_size for path in (cut, damaged, missing)}
    assert hub.sent == sizes | {cut.name: sizes[cut.name] - MIB - 1}
    assert sum(hub.sent.values()) == plan["download_bytes"]
    assert (folder / f"{damaged.name}.replaced-1").read_bytes() == own_bytes
    verdict = v41("verify", sound)
    assert verdict.returncode == 0 and "the hashes are sound" in verdict.stdout


def test_a_complete_file_of_unknown_hash_is_left_alone_and_the_rest_is_fetched(v41, hub, folder, small_source):
    shutil.copytree(small_source / "B", folder)
    own_bytes = (folder / B2).read_bytes()[:-1] + b"?"
    (folder / B2).write_bytes(own_bytes)
    (folder / B3).unlink()
    (drafter,) = (small_source / "drafter").glob("*.gguf")
    (folder / drafter.name).write_bytes(drafter.read_bytes()[:MIB])

    result = v41("fetch", folder)
    assert result.returncode == 1 and str(folder / B2) in result.stderr and "--replace" in result.stderr
    assert "conflict" in result.stdout and "Every file is there" not in result.stdout
    assert contents(folder) == contents(small_source / "B") | {B2: own_bytes, drafter.name: drafter.read_bytes()}
    assert set(hub.sent) == {B3, drafter.name}


def with_another_byte(path, data):
    path.write_bytes(data[:-1] + b"?")


def with_a_lost_header(path, data):
    path.write_bytes(bytes(100) + data[100:])


def as_a_smaller_build(path, data):
    shutil.copy(path.with_name("Synth-00001-of-00006.gguf"), path)


def as_a_smaller_build_of_a_later_gguf_version(path, data):
    path.write_bytes(b"GGUF\4" + data[5:-64])


def as_a_link_to_another_build(path, data):
    with_another_byte(target := path.parent.with_name("blob"), data)
    path.symlink_to(target)


def beside_an_unfinished_replacement(path, data):
    with_another_byte(path, data)
    path.with_name(f".{path.name}.partial").write_bytes(data[:MIB])


def as_an_error_page(path, data):
    path.write_text("<html>Too many requests</html>")


def as_a_broken_link(path, data):
    path.symlink_to("absent")


def as_a_link_to_an_unfinished_download(path, data):
    (target := path.parent.with_name("blob")).write_bytes(data[:MIB])
    path.symlink_to(target)


@pytest.fixture
def surveyed(folder, small_source, tmp_path, monkeypatch):
    """A function that says what fetch would do about one file in a copy of layout B."""
    monkeypatch.setenv("V41_CACHE_DIR", str(tmp_path / "cache"))
    shutil.copytree(small_source / "B", folder)
    (release,) = (each for each in small_releases(small_source) if each.layout == "B")
    return lambda name, replace: next(
        each for each in survey(folder, release, False, replace) if each.file.name == name
    )


@pytest.mark.parametrize(
    ("write", "complete"),
    [
        (with_another_byte, True),
        (with_a_lost_header, True),
        (as_a_smaller_build, True),
        (as_a_smaller_build_of_a_later_gguf_version, True),
        (as_a_link_to_another_build, True),
        (beside_an_unfinished_replacement, True),
        (as_an_error_page, False),
        (as_a_broken_link, False),
        (as_a_link_to_an_unfinished_download, False),
    ],
)
def test_only_what_a_failed_download_left_is_replaced_unasked(surveyed, folder, write, complete):
    data = (path := folder / B2).read_bytes()
    path.unlink()
    write(path, data)
    unasked, asked = surveyed(B2, replace=False), surveyed(B2, replace=True)
    assert (unasked.conflict, unasked.needs_download) == ((path, False) if complete else (None, True))
    assert asked.needs_download and asked.in_the_way == (path,) and asked.beginning != path


def test_an_engram_file_is_not_replaced_unasked_for_a_failed_download_under_its_other_name(surveyed, folder):
    (folder / "Synth-00006-of-00006.gguf").write_text("<html>Too many requests</html>")
    assert surveyed(ENGRAM, replace=False).conflict == folder / ENGRAM


def test_every_file_is_pinned_to_a_commit():
    for release in published.RELEASES:
        companions = *release.official_drafter, release.converted_drafter, release.projector
        for file in (*release.shards, release.engram, *companions):
            assert re.fullmatch("[0-9a-f]{40}", file.revision), file.name


def test_a_file_that_is_always_wrong_never_gets_its_name(v41, hub, folder):
    hub.faults[B2] = ["flip"] * 100
    result = v41("fetch", folder)
    assert result.returncode == 1 and f"{B2} arrived damaged twice" in result.stderr
    assert not list(folder.glob(f"*{B2}*"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (401, "401 Unauthorized ('The token is expired'). If the repository is gated"),
        ("whole", "not serve byte ranges"),
    ],
)
def test_a_refusal_is_explained(v41, hub, folder, fault, message):
    hub.faults[B2] = [fault] * 100
    result = v41("fetch", folder)
    assert result.returncode == 1 and message in result.stderr


def test_other_bytes_on_the_hub_are_refused_before_any_download(v41, hub, folder):
    (key,) = (key for key in hub.files if key[2] == SHARD_NAMES[-1])
    hub.files[key] = bytes(len(hub.files[key]))
    result = v41("fetch", folder)
    assert result.returncode == 1 and f"{SHARD_NAMES[-1]} is not the published file" in result.stderr
    assert not hub.sent


def test_a_mirror_that_gives_no_hashes_will_do(v41, hub, folder, small_source):
    hub.gives_hashes = False
    assert v41("fetch", folder, "--no-drafter").returncode == 0
    assert contents(folder) == contents(small_source / "B")


def test_a_mirror_without_ranges_is_refused_before_any_download(v41, hub, folder):
    hub.serves_ranges = False
    result = v41("fetch", folder)
    assert result.returncode == 1 and "not serve byte ranges" in result.stderr
    assert not contents(folder)


def test_a_proxy_or_a_token_that_cannot_be_used_is_named(v41, hub, folder):
    socks = {"all_proxy": hub.url.replace("http", "socks"), "no_proxy": ""}
    for variables, name in ((socks, "ALL_PROXY"), ({"HF_TOKEN": "“secret”"}, "HF_TOKEN")):
        result = v41("fetch", folder, **variables)
        assert result.returncode == 2 and name in result.stderr and "secret" not in result.stderr


def test_the_release_needs_258_gb(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200 * 10**9))
    monkeypatch.setattr("v41.checkpoint.fetch.download", lambda items: pytest.fail("it began to download"))
    real, dry = (CliRunner().invoke(app, ["fetch", str(folder), *flags]) for flags in ([], ["--dry-run", "--json"]))
    for result in (real, dry):
        assert isinstance(result.exception, FaultError)
        assert "has 200.0 GB free, and the missing files need 257.7 GB. Free 57.7 GB" in str(result.exception)
    assert round(json.loads(dry.stdout)["download_bytes"] / 1e9, 1) == 257.7


def test_a_second_fetch_into_a_folder_is_refused(folder):
    with sole_writer(folder), pytest.raises(InputError, match="another `v41 fetch`"), sole_writer(folder):
        pass


def test_a_folder_that_cannot_be_written_will_do_if_it_is_complete(v41, hub, folder):
    assert v41("fetch", folder).returncode == 0
    (lock := folder / ".v41-fetch.lock").unlink(missing_ok=True)
    lock.symlink_to("absent/lock")  # as permissions would not stop root
    assert v41("fetch", folder).returncode == 0
    (folder / B2).unlink()
    result = v41("fetch", folder)
    assert result.returncode == 2 and "cannot write to the folder" in result.stderr


def test_wrong_input(folder, tmp_path):
    with pytest.raises(InputError, match="one of IQ2_XXS, IQ1_M, IQ2_XS"):
        choose_release(folder, "Q4_K", None)
    assert str(choose_release(folder, "iq1_m", "A")) == "the published IQ1_M build in layout A"
    (tmp_path / "file").touch()
    for path, cause in ((tmp_path / "file", "Not a directory"), (tmp_path / ("x" * 300), "too long")):
        with pytest.raises(InputError, match=cause):
            check_folder(path)
    with pytest.raises(InputError, match="cannot write to the folder"), sole_writer(tmp_path / "file" / "model"):
        pass
