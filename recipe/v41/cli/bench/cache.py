"""`v41 bench cache`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from v41.cli.options import JsonOption

if TYPE_CHECKING:
    from v41.checks.bench.cache.replay import CacheReport

_ROWS = {
    "lru_misses": "per-layer LRU: misses",
    "belady_misses": "Belady's optimum: misses",
    "misses": "v41: misses",
    "background_loads": "     background loads",
    "write_backs": "     write-backs",
    "swaps": "     of these, within a miss",
}
_RATIOS = {
    "gain_from_residency": "gain from residency (LRU, left over right)",
    "gain_from_policy": "gain from policy (LRU over v41, right)",
    "gain": "both (LRU left over v41 right)",
    "gain_in_loads": "both, with background loads as misses",
    "misses_over_belady": "v41 over Belady's optimum (right)",
}
_LABEL_WIDTH = 44


def cache(
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A trace that a server recorded. Default: a synthetic one.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The checkpoint that was served. Default: the IQ2_XXS release.")
    ] = None,
    resident: Annotated[
        float | None, typer.Option(metavar="F", help="The share of experts on the GPUs. Default: the plan's.")
    ] = None,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, max=100_000, help="Of a synthetic trace.")] = 6000,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Of a synthetic trace.")] = 0,
    json_output: JsonOption = False,
) -> None:
    """Replay routing through the expert cache, beside per-layer LRU and the optimum. Needs no GPU or weights."""
    from v41.memory.experts.trace import read_trace

    recorded = None if trace is None else read_trace(trace)

    from v41.checkpoint.files import open_checkpoint
    from v41.checkpoint.release import release_checkpoint
    from v41.checks.bench.cache.replay import Replay
    from v41.checks.bench.cache.workload import synthetic_trace
    from v41.cli.bench.reference_box import plan_reference_box

    checkpoint = release_checkpoint() if model is None else open_checkpoint(model)
    replay = Replay(checkpoint.geometry, *plan_reference_box(checkpoint))
    routing = recorded or synthetic_trace(checkpoint.geometry, rounds, seed)
    report = replay.compare(routing, resident)

    source = f"SYNTHETIC routing, seed {seed}" if recorded is None else f"Routing recorded in {trace}"
    if json_output:
        origin = {"source": source, "synthetic": recorded is None, "cut_short": routing.cut_short}
        print(json.dumps(origin | asdict(report) | report.ratios(), indent=2))
    else:
        _print_report(source + (", up to its last whole record" if routing.cut_short else ""), report)


def _print_report(source: str, report: "CacheReport") -> None:
    print(
        f"{source}: {report.counted_rounds:,} rounds and {report.counted_prompts:,} prompts, "
        f"after {report.warm_up_rounds:,} rounds of warm-up."
    )
    print("Prompts neither flush the LRU nor the optimum, and only v41 lends them slots.\n")
    columns = asdict(report.baseline), asdict(report.ours)
    print(f"{'A round, with this share resident':<{_LABEL_WIDTH}}", *(f"{each['resident']:8.1%}" for each in columns))
    for name, label in _ROWS.items():
        print(f"{label:<{_LABEL_WIDTH}}", *(f"{each[name]:8.2f}" for each in columns))
    print()
    for name, ratio in report.ratios().items():
        print(f"{_RATIOS[name]:<{_LABEL_WIDTH}}", "no misses to divide by" if ratio is None else f"{ratio:8.2f} ×")
