"""Knowing a checkpoint by its content, and noticing that a file has changed."""

import os
import shutil
import time

import pytest

from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.fingerprint import fingerprint
from v41.checkpoint.watch import WatchedFile
from v41.errors import FaultError


def flip(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def test_a_copy_has_the_same_fingerprint_in_every_release(tiny, tiny_dir, tmp_path):
    copies = [shutil.copy(path, tmp_path) for path in tiny.files]
    assert fingerprint(open_checkpoint(tmp_path).files) == fingerprint(tiny.files) == "c5210af26995684e21b673194028dc42"
    assert os.path.getmtime(copies[0]) != tiny.files[0].stat().st_mtime


def test_every_tensor_and_the_header_count(tiny, tmp_path):
    places = [(tensor.path, tensor.offset + tensor.nbytes - 1) for tensor in tiny.tensors.values()]
    places.append((tiny.engram_table.path, tiny.engram_table.offset))
    places.append((tiny.path, tiny.path.read_bytes().index(b"<think>")))
    for path in tiny.files:
        copy = tmp_path / path.name
        shutil.copy(path, copy)
        seen = {fingerprint([copy])}
        offsets = [offset for owner, offset in places if owner == path]
        for offset in offsets:
            flip(copy, offset)
            seen.add(fingerprint([copy]))
        assert len(seen) == 1 + len(offsets)


@pytest.fixture
def watched(tmp_path):
    (path := tmp_path / "shard").write_bytes(b"weights")
    file = WatchedFile.of(path)
    time.sleep(0.02)  # the file system's clock has ticks
    return file


def overwrite_and_set_the_time_back(path):
    before = path.stat()
    flip(path, 0)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_a_copy(path):
    os.replace(shutil.copy2(path, path.with_name("copy")), path)


@pytest.mark.parametrize("change", [lambda path: flip(path, 0), overwrite_and_set_the_time_back, replace_by_a_copy])
def test_a_change_is_noticed(watched, change):
    change(watched.path)
    with pytest.raises(FaultError, match=f"{watched.path} has changed"):
        watched.check()


def test_reading_linking_and_new_permissions_are_no_change_but_deleting_is(watched):
    for harmless in (watched.path.read_bytes, lambda: os.link(watched.path, f"{watched.path}.bak")):
        harmless()
        watched.check()
    watched.path.chmod(0o400)
    watched.check()
    watched.check()
    watched.path.unlink()
    with pytest.raises(FaultError, match="can no longer be found"):
        watched.check()
