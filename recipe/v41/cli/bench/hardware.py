"""`v41 bench hardware`, which makes the tables of docs/hardware.md."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from v41.checks.bench.speed.tables import Table, render, span
from v41.cli.bench.speed import MarkdownOption
from v41.settings.choices import gather, to_switches
from v41.settings.machine import GIB, Machine, parse_cards

if TYPE_CHECKING:
    from v41.engine.plan.footprint import Footprints
    from v41.engine.plan.planner import Plan

CARD_COUNTS = 1, 2, 4, 8
_CARD_GIB = 16, 32
_RAM_GIB = 64, 96, 128, 192, 256, 384
_PLENTY = 1024 * GIB
_LONG_PROMPT = 131_072


def hardware(markdown: MarkdownOption = False) -> None:
    """Plan the release for boxes of 1 to 8 V100s, and estimate their speed. Needs no GPU, and takes a minute."""
    print(render([*box_tables(map(release_footprints, CARD_COUNTS)), check_table()], markdown))


def release_footprints(cards: int) -> "Footprints":
    from v41.checkpoint.drafter.release import release_drafter
    from v41.checkpoint.projector import RELEASE_VISION
    from v41.checkpoint.release import release_checkpoint
    from v41.engine.plan.footprint import Footprints

    switches = to_switches(gather({}))
    return Footprints(release_checkpoint(), release_drafter(), cards, switches, kernels=True, vision=RELEASE_VISION)


def box_tables(each_count: Iterable["Footprints"]) -> tuple[Table, Table]:
    """The memory that each box needs, and its speed."""
    from v41.engine.plan.allowances import SYSTEM_BYTES

    memory, speed = [], []
    for footprints in each_count:
        for size in _CARD_GIB:
            box, ample = f"{footprints.world_size} × {size} GB", _plan(footprints, size, _PLENTY)
            needed = ample.least_host_bytes
            usual = next(gib for gib in _RAM_GIB if gib * GIB >= needed + SYSTEM_BYTES)
            plan, least = _plan(footprints, size, usual * GIB), _plan(footprints, size, 0)
            drafter = "yes" if ample.ranks[0].footprint.drafter_bytes else "no"
            memory.append(
                [
                    box,
                    f"{100 * plan.resident_expert_fraction:.0f} %",
                    drafter,
                    str(ample.sequences),
                    f"{math.ceil(needed / GIB)} GiB",
                    f"{math.ceil(least.least_host_bytes / GIB)} GiB",
                ]
            )
            for links in ("nvlink", "pcie")[footprints.world_size == 1 :]:
                shown = "" if footprints.world_size == 1 else {"nvlink": "NVLink", "pcie": "PCIe"}[links]
                speed.append([box, f"{usual} GiB", shown, *_speeds(plan, links)])
    return (
        Table(["Cards", "Experts resident", "Drafter", "Requests at once", "RAM needed", "Least RAM"], memory),
        Table(
            ["Cards", "RAM", "Links", "Code, tokens/s", "Prose, tokens/s", "Follow-up, s", "8K, s", "128K, s"], speed
        ),
    )


def check_table() -> Table:
    from v41.checks.bench.speed.other_boxes import against_published

    rows = [
        [box, f"{each.name}, {each.unit}", span(each.total), f"{each.published:g}", each.verdict]
        for box, each in against_published()
    ]
    return Table(["Project and box", "Figure", "Our estimate", "Theirs", "Which is"], rows)


def _plan(footprints: "Footprints", card_gib: int, host_bytes: int) -> "Plan":
    """As `v41 plan` with every setting left open."""
    from v41.engine.plan.search import AUTO_SEQUENCES, LOWERED_SETTINGS, Sizes, find_plan

    defaults = gather({})
    wanted = Sizes(True, defaults["max_model_len"].value, defaults["chunk"].value, AUTO_SEQUENCES, None, None, None)
    (card_bytes,) = parse_cards(f"{card_gib}GiB")
    return find_plan(footprints, Machine(card_bytes, host_bytes), wanted, LOWERED_SETTINGS)[0]


def _speeds(plan: "Plan", links: str) -> list[str]:
    from v41.cli.estimate import estimate, wiring_of

    figures = estimate(plan, wiring_of(links, None, None))
    prompts = [seconds for tokens, seconds in figures["first_token_seconds"].items() if tokens <= _LONG_PROMPT]
    return list(map(span, [*figures["tokens_per_second"].values(), figures["follow_up_seconds"], *prompts]))
