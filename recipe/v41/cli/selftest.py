"""`v41 selftest`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from v41.cli.options import JsonOption
from v41.errors import FaultError

FilterOption = Annotated[
    str, typer.Option("--filter", metavar="REGEX", show_default=False, help="Only cases whose name has a match.")
]

RanksOption = Annotated[
    int | None,
    typer.Option(
        "--ranks",
        metavar="N",
        min=1,
        max=8,
        show_default=False,
        help="Check collectives between N ranks, which may share cards. Default: one a GPU, or none with --filter.",
    ),
]


def selftest(
    pattern: FilterOption = "",
    quick: Annotated[bool, typer.Option("--quick", help="Only the small cases, which launch every kernel.")] = False,
    ranks: RanksOption = None,
    json_output: JsonOption = False,
) -> None:
    """Check the kernels and the vision tower on each visible GPU, and the collectives between the GPUs."""
    from v41.checks.selftest import collectives
    from v41.checks.selftest import run as checks
    from v41.checks.selftest.ops import gpu
    from v41.checks.selftest.ops.table import CASES, QUICK_CASES, matching
    from v41.checks.selftest.tower import TOWER_CASE, tower_problems

    with_tower = pattern in ("", TOWER_CASE)
    cases = [] if pattern == TOWER_CASE else matching(QUICK_CASES if quick else CASES, pattern)
    text = sys.stderr if json_output else sys.stdout

    def print_failure(name: str, problems: list[str]) -> None:
        print(f"FAILED {name}", *problems, sep="\n    ", file=text, flush=True)

    reports = []
    for rig in gpu.visible_rigs():
        print(f"{rig.device}: {rig.card}, running {rig.code}: {len(cases) + with_tower} cases", file=text, flush=True)
        report = checks.selftest(rig, cases, on_failure=print_failure)
        if with_tower:
            if problems := tower_problems(rig.device, quick):
                report.failed[TOWER_CASE] = problems
                print_failure(TOWER_CASE, problems)
            else:
                report.passed += 1
        reports.append(report)
        for reason in dict.fromkeys(report.skipped.values()):
            names = [name for name, why in report.skipped.items() if why == reason]
            print(f"SKIPPED {names[0]} and {len(names) - 1} more: {reason}", file=text)
        counts = f"{report.passed} passed, {len(report.failed)} failed, {len(report.skipped)} skipped"
        print(f"{rig.device}: {counts}; {report.kernels} kernels ran, in {report.seconds} s", file=text, flush=True)

    faulty = [report.device for report in reports if report.failed]
    between_ranks = None
    if (ranks := ranks or (1 if pattern else len(reports))) > 1:
        between_ranks = collectives.check_collectives(ranks)
        print(between_ranks, file=text, flush=True)
        if between_ranks.problems:
            faulty.append("the collectives")
    if json_output:
        summary = {"ok": not faulty, "gpus": [asdict(report) for report in reports]}
        print(json.dumps(summary | {"collectives": between_ranks and asdict(between_ranks)}, indent=2))
    if faulty:
        raise FaultError(f"the selftest failed on {', '.join(faulty)}")
