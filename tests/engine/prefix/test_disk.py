"""Snapshots on disk: restarts, the limit, and each way in which a file or the disk can let us down."""

import errno
import os
import shutil
import signal
import stat
import tempfile
import threading
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.prefix.driver import MAKER
from tests.engine.prefix.ledger import LEAST_PAGES, Rig, text
from tests.engine.prefix.test_cache import SEEDED
from v41.engine.prefix import entry_file
from v41.engine.prefix.folder import RECORD

FIXTURE = Path(__file__).parent / "fixtures" / "snapshots-v1"
FIXTURE_IDENTITY = "0123456789abcdef" * 2
OTHER = MAKER.model_copy(update={"tp": 2})
FIXTURE_PROMPT = list(range(1, 301))
PROMPT = text(0, 1200)
VERSION_AT, COUNT_AT, TOKENS_AT = 8, 52, 68


@pytest.fixture
def folder(tmp_path):
    """A snapshot folder that holds one turn of a conversation."""
    rig = Rig(tmp_path / "snapshots")
    rig.serve(PROMPT)
    rig.cache.close()
    return rig.disk.folder


def sizes(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != RECORD}


def test_a_restart_resumes_from_files_that_only_their_owner_can_read(folder, caplog):
    rig = Rig(folder)
    first, second = rig.serve(PROMPT), rig.serve(PROMPT)
    assert (first.cached, second.cached, caplog.text) == (1199, 1199, "")
    assert "on disk" in first.reason and "in RAM" in second.reason
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_the_first_releases_files_go_to_the_first_server_that_matches_them(tmp_path, caplog):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")

    def cached(**options):
        rig = Rig(folder, **options)
        served = rig.serve(FIXTURE_PROMPT, steps=0)
        rig.cache.close()
        return served.cached

    assert cached(maker=OTHER, unrecorded="f" * 32) == 0
    assert cached(unrecorded=FIXTURE_IDENTITY) == 299
    assert cached(maker=OTHER, unrecorded=FIXTURE_IDENTITY) == 0
    assert cached(unrecorded="e" * 32) == 299  # as once the model files have new times
    assert (sizes(folder), caplog.text) == (sizes(FIXTURE), "")


def test_what_ram_has_evicted_comes_back_from_disk(tmp_path):
    rig, prompts = Rig(tmp_path, LEAST_PAGES), [text(seed, 2900) for seed in range(3)]
    assert [rig.serve(prompt).cached for prompt in prompts * 2] == [0] * 3 + [2899] * 3


def test_the_limit_drops_the_conversation_used_longest_ago_even_across_a_restart(folder):
    rig = Rig(folder, limit=2 * sum(sizes(folder).values()))
    rig.serve(text(1, 1200))
    rig.restart()
    for path in folder.iterdir():  # the file system's clock may be too coarse to tell these requests apart
        os.utime(path, (0, path.stat().st_mtime - 100))
    rig.serve(PROMPT)
    rig.restart()
    rig.serve(text(2, 1200))
    rig.restart()
    assert sum(sizes(folder).values()) <= rig.disk.limit_bytes
    assert [rig.serve(text(seed, 1200), steps=0).cached > 0 for seed in range(3)] == [True, False, True]


def test_a_lower_limit_holds_from_the_start(folder):
    Rig(folder, limit=5000).cache.close()
    assert 0 < sum(sizes(folder).values()) <= 5000


def test_a_request_does_not_wait_for_the_disk_and_a_stop_does(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("os.fsync", lambda descriptor: released.wait())
    rig = Rig(tmp_path)
    try:
        assert [rig.serve(PROMPT).cached for _ in range(2)] == [0, 1199]
        assert not list(tmp_path.glob("*.kv"))
    finally:
        released.set()
    rig.restart()
    assert rig.serve(PROMPT).cached == 1199


def test_a_full_disk_gets_one_warning_loses_nothing_and_is_tried_again(folder, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, longer = sizes(folder), PROMPT + text(1, 30)
    with monkeypatch.context() as disk:
        disk.setattr("os.fsync", full)
        rig = Rig(folder)
        assert [rig.serve(prompt, 9).cached for prompt in (longer, longer, text(2, 700))] == [1200, 1229, 0]
        rig.cache._disk.settle(wait=True)
    (warning,) = caplog.messages
    assert "No space left" in warning
    assert sizes(folder) == before
    rig.serve(longer, 2)
    rig.restart()
    assert [rig.serve(prompt).cached for prompt in (PROMPT, longer)] == [1199, 1229]


def test_a_folder_that_cannot_be_made_leaves_the_cache_in_ram(tmp_path, caplog):
    (tmp_path / "file").touch()
    rig = Rig(tmp_path / "file")
    assert [rig.serve(PROMPT).cached for _ in range(2)] == [0, 1199]
    assert "Snapshots stay in RAM only" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("whole_files", range(4))
def test_a_kill_in_the_middle_of_a_write_loses_nothing_earlier(folder, whole_files, caplog):
    longer, files = PROMPT + text(1, 500), iter(range(whole_files + 1))

    def die_with_half_written(descriptor):
        if next(files) == whole_files:
            os.truncate(f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            os.fsync = die_with_half_written
            rig = Rig(folder)
            rig.serve(longer, 9)
            rig.cache.close()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    rig = Rig(folder)
    assert {Path(name).suffix for name in sizes(folder)} == {".kv"}
    assert rig.serve(PROMPT).cached == 1199 <= rig.serve(longer).cached
    assert caplog.text == ""


def test_another_identitys_conversation_is_kept_and_evicted_from_its_end(folder, caplog):
    rig = Rig(folder, maker=OTHER, limit=sum(sizes(folder).values()))
    assert rig.serve(PROMPT[:5]).cached == 0
    rig.cache.close()
    assert sum(sizes(folder).values()) <= rig.disk.limit_bytes
    assert "on disk up to token 1,024" in Rig(folder).serve(PROMPT).reason
    assert caplog.text == ""


@pytest.mark.parametrize("older", [MAKER, OTHER])
def test_the_conversation_used_longest_ago_goes_first_whoever_made_it(tmp_path, older):
    for seed, maker in enumerate([older, OTHER if older is MAKER else MAKER]):
        before = sizes(tmp_path)
        for path in tmp_path.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 100))
        rig = Rig(tmp_path, maker=maker)
        rig.serve(text(seed, 1200))
        rig.cache.close()
    newer = sizes(tmp_path).keys() - before.keys()
    rig = Rig(tmp_path, limit=sum(sizes(tmp_path).values()) + 2000)  # a last block is there twice for a moment
    rig.serve(text(2, 1200))
    rig.cache.close()
    assert newer <= sizes(tmp_path).keys() and not before.keys() & sizes(tmp_path).keys()


def test_a_file_that_cannot_be_read_for_now_costs_no_file(folder, monkeypatch, caplog):
    before, real = sizes(folder), entry_file._read_header

    def fail_on_the_first_block(file, path):
        header, checksum = real(file, path)
        if not header.start:
            raise OSError(errno.EIO, "Input/output error")
        return header, checksum

    with monkeypatch.context() as disk:
        disk.setattr(entry_file, "_read_header", fail_on_the_first_block)
        Rig(folder).cache.close()
    assert (sizes(folder), "Input/output error" in caplog.text) == (before, True)
    assert Rig(folder).serve(PROMPT).cached == 1199


def test_a_request_straight_after_the_folder_was_deleted_stores_its_whole_conversation(folder, caplog):
    rig = Rig(folder)
    rig.serve(PROMPT)
    shutil.rmtree(folder)
    assert rig.serve(PROMPT + text(1, 300)).cached == 1200
    rig.restart()
    assert (rig.serve(PROMPT + text(1, 300)).cached, caplog.text) == (1499, "")


def test_a_later_format_and_other_files_are_left_alone(folder, caplog):
    for path in list(folder.glob("*.kv")):
        content = path.read_bytes()
        path.write_bytes(content[:VERSION_AT] + b"\2" + content[VERSION_AT + 1 :])
    (folder / "notes.txt").write_text("mine")
    os.mkfifo(folder / "pipe.kv")
    before = sizes(folder)
    Rig(folder).cache.close()
    assert "format version 2" in caplog.text
    assert sizes(folder) == before


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")])
def test_each_file_can_go_bad_under_a_running_server(folder, tmp_path, spoil, caplog):
    missed = 0
    for name in sizes(folder):
        rig = Rig(shutil.copytree(folder, tmp_path / name))
        spoil(tmp_path / name / name)
        caplog.clear()
        cached = rig.serve(PROMPT).cached
        if spoil is not Path.unlink:
            assert (cached < 1199) == ("Skipping a damaged snapshot file" in caplog.text)
        missed += cached < 1199
        rig.restart()
        assert rig.serve(PROMPT).cached == 1199  # what was lost has been written again
    assert missed == 6  # five blocks and the last snapshot


def resealed(content):
    """The file's content with its header's checksum recomputed, so that the checks behind it are reached."""
    end = TOKENS_AT + 4 * min(int.from_bytes(content[COUNT_AT : COUNT_AT + 4], "little"), 256)
    return content[:end] + zlib.crc32(content[:end]).to_bytes(4, "little") + content[end + 4 :]


@settings(SEEDED, max_examples=200)
@given(
    file=st.sampled_from(sorted(path.name for path in FIXTURE.glob("*"))),
    at=st.integers(0, TOKENS_AT) | st.integers(0, 4000),
    patch=st.binary(max_size=8) | st.sampled_from([b"\xff" * 4, b"\xff" * 8, b"\0" * 4, b"\0\1\0\0"]),
    cut=st.none() | st.integers(0, 4000),
    reseal=st.booleans(),
)
def test_no_change_to_a_file_raises_takes_memory_or_reaches_the_model(file, at, patch, cut, reseal):
    with tempfile.TemporaryDirectory() as parent:
        path = shutil.copytree(FIXTURE, Path(parent, "copy")) / file
        content = path.read_bytes()
        content = (content[:at] + patch + content[at + len(patch) :])[:cut]
        path.write_bytes(resealed(content) if reseal else content)
        tracemalloc.start()
        try:
            rig = Rig(path.parent, LEAST_PAGES, unrecorded=FIXTURE_IDENTITY)
            rig.serve(FIXTURE_PROMPT)
            rig.cache.close()
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
        finally:
            tracemalloc.stop()
