"""`v41 build`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from v41.checks.bench.speed.tables import Table, render
from v41.cli.options import JsonOption
from v41.errors import FaultError


def build(
    arch: Annotated[
        str, typer.Option("--arch", metavar="sm_70|compute_70", help="sm_70 for a V100, compute_70 for newer cards.")
    ] = "sm_70",
    instructions: Annotated[
        bool, typer.Option("--instructions", help="Also count the matrix kernels' sm_70 instructions for each weight.")
    ] = False,
    json_output: JsonOption = False,
) -> None:
    """Compile the kernels and the host libraries, and report what each kernel takes on a V100. Needs no GPU."""
    from v41.checks.bench.speed.volta import inner_loops, occupancy
    from v41.ops.toolchain.build import Target, ensure_built
    from v41.ops.toolchain.cache import kernel_cache_dir
    from v41.ops.toolchain.host import build_host_libraries
    from v41.ops.toolchain.sources import kernel_table

    table = kernel_table()
    built = ensure_built(arch, table, _print_progress)
    loops = inner_loops(table, ensure_built(Target.SM_70, table).images) if instructions else {}
    kernels = []
    for resources in built.resources:
        room, loop = occupancy(resources, table[resources.name].threads), loops.get(resources.name)
        figures = asdict(resources) | {"blocks": room.blocks, "occupancy": round(room.share, 2)}
        if instructions:
            figures["instructions_a_weight"] = loop and round(loop.instructions / loop.weights, 2)
            figures["for_tokens"] = loop and loop.tokens
        kernels.append(figures)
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
    heading = ["Kernel", *(field.replace("_", " ").capitalize() for field in kernels[0] if field != "name")]
    rows = [["" if figure is None else str(figure) for figure in kernel.values()] for kernel in kernels]
    print(render([Table(heading, rows)], markdown=False))
