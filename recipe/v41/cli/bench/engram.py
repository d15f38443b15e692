"""`v41 bench engram`."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from v41.cli.options import JsonOption
from v41.errors import InputError

if TYPE_CHECKING:
    from v41.checks.bench.engram import EngramTimings


def engram(
    model: Annotated[Path | None, typer.Option(metavar="PATH", help="Read this checkpoint's Engram table.")] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Or any file of some GB, without holes. It is only read.")
    ] = None,
    readers: Annotated[int, typer.Option(metavar="N", min=1, max=1024, help="Reads in flight.")] = 64,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Turns that the reader and fio each take.")] = 3,
    seconds: Annotated[float, typer.Option(metavar="S", min=0.01, max=600, help="The length of a turn.")] = 2,
    json_output: JsonOption = False,
) -> None:
    """Time random Engram reads from the disk, beside fio's if fio is installed."""
    # Imported here so that `v41 --help` does not wait for numpy and gguf.
    from v41.checkpoint.files import open_checkpoint
    from v41.checks.bench.engram import file_as_table, time_reader

    if model and not file:
        checkpoint = open_checkpoint(model)
        hashing, table = checkpoint.engram_hash, checkpoint.engram_table
    elif file and not model:
        hashing, table = file_as_table(file)
    else:
        raise InputError("give either --model or --file")

    timings = time_reader(hashing, table, readers, rounds, seconds)
    if json_output:
        print(json.dumps(asdict(timings) | {"best_engine": timings.best_engine, "ratio": timings.ratio}, indent=2))
    else:
        _print_report(timings)


def _print_report(timings: "EngramTimings") -> None:
    print(f"{timings.path}: {decimal(timings.table_bytes)} in rows of {timings.row_bytes} bytes")
    way = "direct" if timings.direct else "buffered"
    print(f"{timings.readers} {way} reads in flight, in blocks of {timings.block_bytes} bytes")
    print(f"{'reads a second':<24}{'median':>10}{'least':>10}{'most':>10}")
    fio_rates = {f"fio {name}": rates for name, rates in timings.fio_rates.items()}
    for name, rates in {"v41": timings.reader_rates, **fio_rates}.items():
        print(f"{name:<24}{median(rates):10,.0f}{min(rates):10,.0f}{max(rates):10,.0f}")
    for name, failure in timings.fio_failures.items():
        print(f"fio {name} did not run: {failure}")
    print(f"One token's {timings.token_rows} rows take {timings.token_median_us:,.0f} µs (median).")
    if timings.ratio is not None:
        print(f"v41 reaches {timings.ratio:.0%} of fio's best ({timings.best_engine}).")
    elif not timings.fio_failures:
        print("Install fio to compare this with what the disk can do.")
