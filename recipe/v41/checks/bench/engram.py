"""Times the Engram reader on random rows, in turns with fio on the same file."""

import shutil
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from v41.checkpoint.engram import EngramHash, EngramTable
from v41.checkpoint.synth import RELEASE
from v41.checkpoint.synth.hashing import SMALL_BUCKETS, make_engram_hash
from v41.checks.bench import fio
from v41.errors import FaultError, InputError
from v41.memory.engram.reader import CACHE_BYTES, EngramReader

_RELEASE_TYPE = GGMLQuantizationType.Q4_K
_PASS_TOKENS = 2048  # in all columns: as many rows as one rank of four reads for a chunk of 8,192
_DECODE_STEPS = 200
_TABLE_TO_CACHE = 64  # the least ratio of table to cache, so that the cache stays cold
_US_PER_SECOND = 1e6


@dataclass(frozen=True)
class EngramTimings:
    """The benchmark's results. Each list of rates has the reads a second of every round."""

    path: str
    table_bytes: int
    row_bytes: int
    block_bytes: int
    direct: bool
    readers: int
    reader_rates: list[float]
    token_rows: int
    token_median_us: float  # to read one token's rows, as a decode step does
    fio_rates: dict[str, list[float]]  # by engine; empty without fio
    fio_failures: dict[str, str]

    @property
    def best_engine(self) -> str | None:
        return max(self.fio_rates, key=lambda name: median(self.fio_rates[name]), default=None)

    @property
    def ratio(self) -> float | None:
        """The reader's median rate over that of fio's best engine."""
        return median(self.reader_rates) / median(self.fio_rates[self.best_engine]) if self.best_engine else None


def file_as_table(path: Path) -> tuple[EngramHash, EngramTable]:
    """Any file, taken as a table of the release's rows, and a hash that spreads over all of it."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    block_values, block_bytes = GGML_QUANT_SIZES[_RELEASE_TYPE]
    row_bytes = RELEASE.engram_head_dim // block_values * block_bytes
    hashing = make_engram_hash(RELEASE, np.arange(RELEASE.vocab_size), 0, SMALL_BUCKETS)
    size, least = path.stat().st_size, sum(hashing.layer_rows) * row_bytes
    if size < least:
        raise InputError(f"{path} has {size:,} bytes, too few to stand for an Engram table; it needs {least:,}")
    hashing = replace(hashing, primes=hashing.primes + (size - least) // row_bytes // hashing.primes.size)
    return hashing, EngramTable(path, _RELEASE_TYPE, row_bytes, sum(hashing.layer_rows), ((0, 0),))


def time_reader(hashing: EngramHash, table: EngramTable, readers: int, rounds: int, seconds: float) -> EngramTimings:
    """Times the reader and each of fio's engines in turn, for `seconds` each, so other load falls on all alike."""
    extent = range(table.offset, int(table.byte_offsets(np.array([table.rows - 1]))[0]) + table.row_bytes)
    columns = range(hashing.primes.shape[1])
    cache_bytes = min(CACHE_BYTES, len(extent) // _TABLE_TO_CACHE)
    engines = fio.engines(readers) if shutil.which("fio") else {}
    reader_rates: list[float] = []
    fio_rates: dict[str, list[float]] = {name: [] for name in engines}
    fio_failures: dict[str, str] = {}

    reader = EngramReader(hashing, table, columns, readers=readers, cache_bytes=cache_bytes, max_tokens=_PASS_TOKENS)
    with closing(reader):
        job = fio.RandomReads(table.path, extent, reader.file.block_bytes, readers, direct=not reader.file.refusal)
        for _ in range(rounds):
            reader_rates.append(_reads_per_second(reader, hashing, seconds))
            for name in list(fio_rates):
                try:
                    fio_rates[name].append(fio.reads_per_second(job, engines[name], seconds))
                except FaultError as error:  # as io_uring does in most containers
                    fio_failures[name] = str(error)
                    del fio_rates[name]
        token_seconds = median(_time_random_pass(reader, hashing, 1) for _ in range(_DECODE_STEPS))

    return EngramTimings(
        path=str(table.path),
        table_bytes=len(extent),
        row_bytes=table.row_bytes,
        block_bytes=job.block_bytes,
        direct=job.direct,
        readers=readers,
        reader_rates=reader_rates,
        token_rows=hashing.primes.size,
        token_median_us=token_seconds * _US_PER_SECOND,
        fio_rates=fio_rates,
        fio_failures=fio_failures,
    )


def _reads_per_second(reader: EngramReader, hashing: EngramHash, seconds: float) -> float:
    """The reader's rate. Only rows from the disk count, but the time includes hashing and copies."""
    before = reader.counters()["engram_reads"]
    spent = 0.0
    while spent <= seconds:
        spent += _time_random_pass(reader, hashing, _PASS_TOKENS)
    return (reader.counters()["engram_reads"] - before) / spent


def _time_random_pass(reader: EngramReader, hashing: EngramHash, count: int) -> float:
    history = hashing.multipliers.shape[1]
    # Unseeded: rows that an earlier run read may lie in the disk's own cache.
    tokens = np.random.default_rng().integers(len(hashing.token_map), size=history + count).tolist()
    began = time.perf_counter()
    reader.read(tokens, history, len(tokens))
    return time.perf_counter() - began
