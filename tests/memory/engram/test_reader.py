import ctypes
import errno
import itertools
import multiprocessing
import os
import platform
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from v41.checkpoint.files import open_checkpoint
from v41.checks.bench.engram import file_as_table
from v41.errors import FaultError
from v41.memory.engram.reader import EngramColumns, EngramReader, engram_host_bytes
from v41.ops.toolchain.host import host_folder, host_sources
from v41.settings.paths import host_compiler

FILE_BYTES = 16 << 20
COLUMN = range(23, 24)  # of the longest n-grams


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1000, size=count).tolist()


def stored_blocks(hashing, table, columns, tokens, start, stop):
    file = np.memmap(table.path, dtype=np.uint8, mode="r")
    offsets = table.byte_offsets(hashing.rows(tokens, start, stop)[:, :, columns]).transpose(1, 0, 2)
    return file[offsets[..., None] + np.arange(table.row_bytes)].reshape(len(offsets), stop - start, -1)


def distinct_rows(hashing, columns, tokens):
    return len(np.unique(hashing.rows(tokens, 0, len(tokens))[:, :, columns]))


@pytest.fixture
def stored(tmp_path):
    """The hash and the table of a file of random bytes, in the release's rows."""
    path = tmp_path / "table"
    path.write_bytes(np.random.default_rng(0).bytes(FILE_BYTES))
    return file_as_table(path)


@pytest.fixture
def no_direct_io(monkeypatch):
    real_open = os.open

    def refusing_open(path, flags, *rest, **named):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(path, flags, *rest, **named)

    monkeypatch.setattr(os, "open", refusing_open)


def reads_and_hits(reader):
    counts = reader.counters()
    return counts["engram_reads"], counts["engram_cache_hits"]


@pytest.fixture(params=["as the system allows", "buffered"])
def either_way(request):
    if request.param == "buffered":
        request.getfixturevalue("no_direct_io")


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_rows_held_in_ram_are_the_same_and_spare_their_share_of_the_reads(stored, share):
    source, tokens = (*stored, range(20, 24)), random_tokens(2000)
    with closing(EngramReader(*source, cache_bytes=0)) as reader:
        held = reader.hold(share)
        assert held.unread_bytes == sum(held.reading()) == pytest.approx(share * FILE_BYTES * 4 / 24, rel=0.05)
        assert np.array_equal(reader.read(tokens, 0, 2000), stored_blocks(*source, tokens, 0, 2000))
        reads, hits = reads_and_hits(reader)
    assert hits / (reads + hits) == pytest.approx(share, abs=0.02)


def test_held_rows_take_their_ram_before_they_are_read():
    """It needs a new process, since malloc might give this one pages that it has used before."""
    script = """
import numpy, psutil
from v41.memory.engram.held import HeldRows
before = psutil.Process().memory_info().rss
held = HeldRows(None, numpy.array([0]), numpy.array([256 << 20]))
print(psutil.Process().memory_info().rss - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) > 0.9 * (256 << 20)


def test_a_table_that_is_cut_short_before_it_is_held_is_a_fault(stored):
    with closing(EngramReader(*stored, COLUMN)) as reader:
        held = reader.hold(1)
        os.truncate(stored[1].path, FILE_BYTES // 2)
        with pytest.raises(FaultError, match=f"{stored[1].path}: it was cut short"):
            list(held.reading())


@pytest.mark.parametrize(("readers", "cache_bytes"), [(1, 0), (64, 1 << 15)])
def test_a_rank_gets_the_bytes_of_its_own_columns(synth_dir, either_way, readers, cache_bytes):
    checkpoint = open_checkpoint(synth_dir)
    source = checkpoint.engram_hash, checkpoint.engram_table, range(3, 6)
    tokens = [token % 5 for token in random_tokens(1100)]
    with closing(EngramReader(*source, readers=readers, cache_bytes=cache_bytes)) as reader:
        for start, stop in [(0, 1), (1, 7), (2, 1100), (1099, 1100)]:
            assert np.array_equal(reader.read(tokens, start, stop), stored_blocks(*source, tokens, start, stop))


def test_the_native_hash_finds_each_column_in_tables_that_lie_apart(stored):
    hashing, table = stored
    table = replace(table, parts=((0, 32), (hashing.layer_rows[0], FILE_BYTES)))
    tokens = random_tokens(9)
    for columns, start in (range(24), 0), (range(6, 12), 2), (range(15, 17), 5):
        stated = table.byte_offsets(hashing.rows(tokens, start, len(tokens))[:, :, columns]).transpose(1, 0, 2)
        assert np.array_equal(EngramColumns(hashing, table, columns).offsets(tokens, start), stated)
    for token in (-1, len(hashing.token_map)):
        with pytest.raises(ValueError, match="token ids must be from 0"):
            EngramColumns(hashing, table, COLUMN).offsets([token, 1], 1)


def test_a_row_comes_from_the_disk_once(stored):
    tokens = [5, 9] * 20
    distinct = distinct_rows(stored[0], COLUMN, tokens)
    with closing(EngramReader(*stored, COLUMN)) as reader:
        reader.read(tokens, 0, len(tokens))
        assert reads_and_hits(reader) == (distinct, 0)
        reader.read(tokens, 0, len(tokens))
    assert reads_and_hits(reader) == (distinct, distinct)


def test_only_the_callers_waits_for_a_chunks_rows_are_timed(stored, monkeypatch):
    monkeypatch.setattr("v41.memory.engram.reader.perf_counter", itertools.count().__next__)
    tokens = random_tokens(40)
    with closing(EngramReader(*stored, COLUMN)) as reader:
        gather, asked = reader.file.gather, threading.Event()
        monkeypatch.setattr(reader.file, "gather", lambda offsets: (asked.wait(timeout=10), gather(offsets))[1])
        reader.prefetch(tokens, 0, 40)
        assert reader.prefetched(0, 1) == []
        assert reader.counters()["prefill_engram_wait_seconds"] == 0
        assert reader.prefetched(1, 0) == []
        asked.set()
        reader.read(tokens, 0, 40)
    assert reader.counters()["prefill_engram_wait_seconds"] == 2


def test_a_sweep_flushes_only_rows_seen_once(stored):
    frequent, rare, sweep = random_tokens(20, seed=1), random_tokens(20, seed=2), random_tokens(1000, seed=3)
    with closing(EngramReader(*stored, COLUMN, cache_bytes=1 << 15)) as reader:

        def disk_reads(tokens):
            before = reader.counters()["engram_reads"]
            reader.read(tokens, 0, len(tokens))
            return reader.counters()["engram_reads"] - before

        for tokens in (frequent, frequent, rare, sweep):
            disk_reads(tokens)
        assert disk_reads(frequent) == 0
        assert disk_reads(rare) > len(rare)


def test_a_prefetch_reads_in_the_background_and_is_taken(stored, monkeypatch):
    tokens, returned = random_tokens(100), threading.Event()
    with closing(EngramReader(*stored, COLUMN, cache_bytes=0)) as reader:
        gather, gathers = reader.file.gather, []

        def gather_after_return(offsets):
            gathers.append(returned.wait(timeout=10))
            return gather(offsets)

        monkeypatch.setattr(reader.file, "gather", gather_after_return)
        reader.prefetch(tokens, 50, 100)
        returned.set()
        assert np.array_equal(reader.read(tokens, 50, 100), stored_blocks(*stored, COLUMN, tokens, 50, 100))
    assert gathers == [True] * len(stored[0].primes)


@pytest.mark.parametrize("changed", [47, 99], ids=["in the n-grams' reach", "last"])
def test_a_prefetch_of_tokens_that_then_change_is_not_taken(stored, either_way, changed):
    tokens = random_tokens(100)
    with closing(EngramReader(*stored, COLUMN)) as reader:
        reader.prefetch(tokens, 50, 100)
        tokens[changed] += 1
        assert np.array_equal(reader.read(tokens, 50, 100), stored_blocks(*stored, COLUMN, tokens, 50, 100))


@pytest.mark.parametrize("next_call", ["read", "prefetch", "close"])
def test_an_unwanted_prefetch_is_cancelled(stored, either_way, monkeypatch, next_call):
    tokens, cancelled = random_tokens(100), threading.Event()
    with closing(EngramReader(*stored, COLUMN)) as reader:
        gather, set_cancelled = reader.file.gather, reader.file.set_cancelled
        monkeypatch.setattr(reader.file, "gather", lambda offsets: (cancelled.wait(timeout=10), gather(offsets))[1])
        monkeypatch.setattr(reader.file, "set_cancelled", lambda value: (set_cancelled(value), cancelled.set()))
        reader.prefetch(tokens, 0, 100)
        getattr(reader, next_call)(*() if next_call == "close" else (tokens, 100, 100))
    assert reader.counters()["engram_reads"] == 0


def test_a_table_cut_short_while_serving_is_a_fault(stored, either_way):
    hashing, table = stored
    tokens = [1, 2, 3]
    last_row = table.byte_offsets(hashing.rows(tokens, 0, 3)[:, :, COLUMN]).max()
    with closing(EngramReader(*stored, COLUMN)) as reader:
        os.truncate(table.path, last_row + table.row_bytes)
        assert np.array_equal(reader.read(tokens, 0, 3), stored_blocks(*stored, COLUMN, tokens, 0, 3))
    with closing(EngramReader(*stored, COLUMN)) as reader:
        os.truncate(table.path, last_row + table.row_bytes - 1)
        reader.prefetch(tokens, 0, 3)
        for _ in ("prefetched", "not prefetched"):
            with pytest.raises(FaultError, match=f"{table.path}: it was cut short"):
                reader.read(tokens, 0, 3)


def replace_descriptors(path, other):
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.resolve() == path:
            os.dup2(other, int(link.name))


def test_a_read_that_the_system_refuses_is_a_fault(stored, either_way):
    path = stored[1].path
    with closing(EngramReader(*stored, COLUMN)) as reader, path.open("ab") as only_for_writing:
        replace_descriptors(path, only_for_writing.fileno())
        with pytest.raises(FaultError, match=f"{path}: .*Bad file descriptor"):
            reader.read([1, 2, 3], 0, 3)


def test_a_read_that_fails_once_started_is_a_fault(stored):
    """As a bad sector's would. The kernel accepts a direct read of an empty pipe, and fails it on completion."""
    path = stored[1].path
    empty, unused = os.pipe2(os.O_NONBLOCK)
    with closing(EngramReader(*stored, COLUMN)) as reader, open(empty), open(unused):
        replace_descriptors(path, empty)
        cause = os.strerror(errno.ESPIPE if reader.file.refusal else errno.EAGAIN)
        with pytest.raises(FaultError, match=f"{path}: {cause}"):
            reader.read([1, 2, 3], 0, 3)


def test_a_missing_table_is_a_fault(stored):
    stored[1].path.unlink()
    with pytest.raises(FaultError, match=f"{stored[1].path}: No such file"):
        EngramReader(*stored, COLUMN)


def test_misuse_is_refused(stored):
    with closing(EngramReader(*stored, COLUMN, max_tokens=2)) as reader, pytest.raises(ValueError, match="at most 2"):
        reader.read([1, 2, 3], 0, 3)
    with pytest.raises(ValueError, match="closed"):
        reader.read([1], 0, 1)


def test_buffered_reading_is_logged_with_its_cause(stored, no_direct_io, monkeypatch):
    warnings = []
    monkeypatch.setattr("v41.memory.engram.reader.logger.warning", lambda text, *values: warnings.append(text % values))
    EngramReader(*stored, COLUMN).close()
    assert "refuses O_DIRECT" in warnings[0]


def test_the_table_stays_out_of_the_page_cache(stored, either_way):
    def cached_pages():
        view = np.memmap(stored[1].path, dtype=np.uint8, mode="r")
        pages = np.zeros(FILE_BYTES // os.sysconf("SC_PAGESIZE"), dtype=np.uint8)
        assert ctypes.CDLL(None).mincore(view.ctypes, ctypes.c_size_t(FILE_BYTES), pages.ctypes) == 0
        return np.count_nonzero(pages & 1)

    with stored[1].path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = cached_pages()  # none, unless the file system keeps its files in RAM
    with closing(EngramReader(*stored, range(24))) as reader:
        reader.read(random_tokens(10), 0, 10)
    assert cached_pages() - before < reader.counters()["engram_reads"] // 10


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_makes_its_own_reader(stored):
    tokens = random_tokens(10)

    def check():
        with closing(EngramReader(*stored, COLUMN)) as reader:
            reader.prefetch(tokens, 0, 10)
            assert np.array_equal(reader.read(tokens, 0, 10), stored_blocks(*stored, COLUMN, tokens, 0, 10))

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0


def test_the_planned_bytes_cover_the_resident_memory(stored):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    hashing, table = stored
    longest, columns = 8192, range(6)
    tokens = [5, 9] * longest
    with closing(EngramReader(*stored, columns)) as reader:
        held = reader.read(tokens, 0, 1)  # loads the code
    before = peak = resident_bytes()
    with closing(EngramReader(*stored, columns, readers=1, cache_bytes=0, max_tokens=longest)) as reader:
        for count in (longest, 3000, 7000, longest, longest):
            for start in (0, count):
                blocks = reader.read(tokens, start, start + count)
                peak = max(peak, resident_bytes())
                held = blocks
                reader.prefetch(tokens, count, 2 * count)
    planned = engram_host_bytes(table.row_bytes, len(hashing.primes) * len(columns), longest, 1, 0)
    held_bytes = sum(each.nbytes for each in held)
    assert held_bytes < peak - before < planned < 3 * held_bytes


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_native_reader_is_clean_under_sanitizers(sanitizers, tmp_path):
    program = tmp_path / "stress"
    # As one translation unit, the standard headers are compiled once.
    sources = [f"-include{source}" for source in host_sources("engram")]
    flags = ["-std=c++17", "-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-Wl,--wrap=syscall"]
    driver = Path(__file__).with_name("engram_stress.cpp")
    subprocess.run(
        [host_compiler(), *flags, f"-I{host_folder() / 'engram'}", *sources, driver, "-o", program], check=True
    )
    # Older sanitizer runtimes cannot place their shadow under a recent kernel's address randomisation.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode:
        fixed_addresses = []  # a container may forbid it
    result = subprocess.run(
        [*fixed_addresses, program, tmp_path / "table"], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
