"""`v41 bench tune`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from v41.cli.options import JsonOption


def tune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the winners, and store nothing.")] = False,
    json_output: JsonOption = False,
) -> None:
    """Time the kernels' variants on the first visible GPU, and keep the fastest. No bit of output changes."""
    from v41.checks.bench import tune as tuning
    from v41.checks.selftest.ops import gpu
    from v41.ops.cuda.tiling import store_tiling

    rig = next(gpu.visible_rigs())
    text = sys.stderr if json_output else sys.stdout
    print(f"{rig.device}: {rig.card}, running {rig.code}. Each candidate's time, against the default's:", file=text)
    choices = []
    for choice in tuning.tune(rig, tuning.RELEASE_TRIALS):
        choices.append(asdict(choice))
        times = [f"{candidate}: {ratio:.2f}" for candidate, ratio in choice.relative_times.items()]
        times += [f"{candidate}: OTHER BITS, left out" for candidate in choice.other_bits]
        print(f"{choice.field} = {choice.chosen} (default {choice.default}); {', '.join(times)}", file=text, flush=True)

    path = None if dry_run else str(store_tiling(rig.launcher, rig.tiling))
    if path is not None:
        print(f"Stored in {path}. The next `v41 serve` uses it on cards of this kind.", file=text)
    if json_output:
        print(json.dumps({"card": rig.card, "code": rig.code, "choices": choices, "path": path}, indent=2))
