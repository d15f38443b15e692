"""`v41 build`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from v41.cli.options import JsonOption
from v41.errors import FaultError


def build(
    arch: Annotated[
        str, typer.Option("--arch", metavar="sm_70|compute_70", help="sm_70 for a V100, compute_70 for newer cards.")
    ] = "sm_70",
    json_output: JsonOption = False,
) -> None:
    """Compile the kernels and the host libraries, and report what each kernel takes on a V100. Needs no GPU."""
    from v41.ops.toolchain.build import ensure_built
    from v41.ops.toolchain.cache import kernel_cache_dir
    from v41.ops.toolchain.host import build_host_libraries

    built = ensure_built(arch, progress=_print_progress)
    kernels = [asdict(kernel) for kernel in built.resources]
    print(f"{len(kernels)} kernels are ready in {kernel_cache_dir()}", file=sys.stderr)
    for library in build_host_libraries():
        print(f"{library} is ready", file=sys.stderr)
    if json_output:
        print(json.dumps({"arch": built.target, "kernels": kernels}, indent=2))
    else:
        _print_table(kernels)
    if violations := built.violations():
        raise FaultError("\n".join(violations))


def _print_progress(unit: str, done: int, total: int) -> None:
    print(f"[{done}/{total}] compiled {unit}", file=sys.stderr)


def _print_table(kernels: list[dict[str, object]]) -> None:
    figures = [field for field in kernels[0] if field != "name"]
    columns = (Column(field.replace("_", " ").capitalize(), justify="right") for field in figures)
    table = Table(Column("Kernel", no_wrap=True), *columns, box=None, pad_edge=False)
    for kernel in kernels:
        table.add_row(*map(str, kernel.values()))
    Console().print(table)
