"""`v41 bench`."""

import json
import sys
from dataclasses import asdict

import typer

from v41.cli.bench.cache import cache
from v41.cli.bench.engram import engram
from v41.cli.bench.hardware import hardware
from v41.cli.bench.kv import kv
from v41.cli.bench.project import project
from v41.cli.bench.rehearsal import rehearsal
from v41.cli.bench.speed import speed
from v41.cli.bench.tune import tune
from v41.cli.options import JsonOption
from v41.cli.selftest import FilterOption
from v41.errors import FaultError

app = typer.Typer(no_args_is_help=True, help="Time parts of v41 on this machine.")
app.command()(cache)
app.command()(engram)
app.command()(kv)
app.command()(project)
app.command()(hardware)
app.command()(rehearsal)
app.command()(speed)
app.command()(tune)

_HEADING = (
    f"{'median µs':>10} {'spread':>8} {'GB/s':>7} {'TFLOP/s':>8}  case [kernels]; * marks operands that stay in L2"
)


@app.command()
def ops(pattern: FilterOption = "", json_output: JsonOption = False) -> None:
    """Time the kernels at the release's shapes, on the first visible GPU."""
    from v41.checks.bench.ops import time_case
    from v41.checks.selftest.ops import gpu
    from v41.checks.selftest.ops.table import TIMED_CASES, matching

    cases = matching(TIMED_CASES, pattern)
    rig = next(gpu.visible_rigs())
    text = sys.stderr if json_output else sys.stdout
    print(f"{rig.device}: {rig.card}, running {rig.code}: {len(cases)} cases", _HEADING, sep="\n", file=text)

    timings, failed = [], {}
    for case in cases:
        try:
            timing = time_case(case, rig)
        except (FaultError, RuntimeError) as error:  # torch's, such as a lack of memory; the other timings still count
            failed[case.name] = str(error)
            print(f"FAILED {case.name}: {error}", file=text)
            if rig.still_works():
                continue
            break
        timings.append(asdict(timing))
        figures = f"{timing.median_us:10.1f} {timing.spread_us:8.1f} {timing.gb_per_s:7.0f} {timing.tflop_per_s:8.2f}"
        print(f"{figures} {' ' if timing.cold else '*'}{case.name} [{' '.join(timing.kernels)}]", file=text, flush=True)

    if json_output:
        print(json.dumps({"card": rig.card, "code": rig.code, "cases": timings, "failed": failed}, indent=2))
    if failed:
        raise FaultError(f"{len(cases) - len(timings)} of {len(cases)} cases could not be timed")
