"""`v41 plan`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Column, Table

from v41.cli.options import (
    CacheRamOption,
    ChunkOption,
    ConfigOption,
    DraftOption,
    JsonOption,
    MaxModelLenOption,
    MaxNumSeqsOption,
    OffloadOption,
    PhaseOption,
    TpOption,
    text_option,
)
from v41.errors import FaultError
from v41.settings.choices import gather
from v41.settings.fit import fit_to_cards, fit_to_machine
from v41.settings.machine import GIB, Machine, find_machine, parse_cards, parse_host_ram, rank_share

if TYPE_CHECKING:
    from v41.engine.plan.planner import Plan

_SHAPING_SETTINGS = ("phase", "device", "tp", "max_model_len", "chunk", "offload")


def plan(
    model: Annotated[
        str | None, text_option("PATH", "The checkpoint's folder, or any of its shards.", "the IQ2_XXS release")
    ] = None,
    draft: DraftOption = None,
    gpus: Annotated[str | None, text_option("4x32GiB", "How many cards, and of what size.", "this machine's")] = None,
    host_ram: Annotated[str | None, text_option("54GiB", "The RAM that the server may use.", "this machine's")] = None,
    phase: PhaseOption = None,
    config: ConfigOption = None,
    tp: TpOption = None,
    max_model_len: MaxModelLenOption = None,
    chunk: ChunkOption = None,
    max_num_seqs: MaxNumSeqsOption = None,
    offload: OffloadOption = None,
    cache_ram: CacheRamOption = None,
    json_output: JsonOption = False,
) -> None:
    """Show where each byte would go, on the GPUs and in RAM. Exits 1 if the model does not fit."""
    cards = None if gpus is None else parse_cards(gpus)
    host_bytes = None if host_ram is None else parse_host_ram(host_ram)
    flags = {"phase": phase, "model": model, "tp": tp, "max_model_len": max_model_len, "chunk": chunk}
    flags |= {"max_num_seqs": max_num_seqs, "offload": offload, "draft": draft, "cache_ram": cache_ram}
    choices = gather(flags, config)
    choices = fit_to_machine(choices) if cards is None else fit_to_cards(choices, len(cards))

    from v41.checkpoint.release import open_or_release
    from v41.cli.fitting import fit_to_checkpoint, plan_memory

    checkpoint = open_or_release(choices["model"].value)
    choices = fit_to_checkpoint(choices, checkpoint)
    machine = _machine(choices["device"].value, choices["tp"].value, cards, host_bytes)
    memory = plan_memory(choices, checkpoint, machine)

    settings = {"model": str(checkpoint.path)} | {name: choices[name].value for name in _SHAPING_SETTINGS}
    settings["max_num_seqs"] = memory.sequences
    if json_output:
        print(json.dumps(_report(memory, machine) | {"settings": settings}, indent=2))
    else:
        _print_plan(memory, machine, settings)
    if not memory.fits:
        raise FaultError(memory.problem)


def _machine(device: str, ranks: int, cards: list[int] | None, host_bytes: int | None) -> Machine:
    """This machine, with the cards or the RAM replaced where the user described them."""
    found = find_machine(device if cards is None else "cpu", ranks)
    if cards is not None:
        found = replace(found, gpu_bytes=rank_share(cards, ranks))
    return found if host_bytes is None else Machine(found.gpu_bytes, host_bytes)


def _report(memory: "Plan", machine: Machine) -> dict[str, object]:
    return {
        "fits": memory.fits,
        "problem": memory.problem,
        "resident_expert_fraction": memory.resident_expert_fraction,
        "gpu_bytes": memory.gpu_bytes,
        "host_bytes": memory.host_bytes,
        "available": {"gpu_bytes": machine.gpu_bytes, "host_bytes": machine.host_bytes},
    }


def _print_plan(memory: "Plan", machine: Machine, settings: Mapping[str, object]) -> None:
    print(", ".join(f"{name} {value}" for name, value in settings.items()))
    if machine.gpu_bytes is not None:
        _print_items("GPU, each rank", memory.gpu_bytes, machine.gpu_bytes)
    _print_items("RAM, all ranks", memory.host_bytes, machine.host_bytes)
    verdict = "It fits" if memory.fits else "It does not fit"
    print(f"\n{verdict}, with {memory.resident_expert_fraction:.1%} of the routed experts resident in decode.")


def _print_items(heading: str, items: Mapping[str, int], available: int) -> None:
    table = Table(heading, Column("GiB", justify="right"), box=None, pad_edge=False)
    for item, size in items.items():
        table.add_row(f"  {item}", f"{size / GIB:.3f}")
    for label, size in (("total", sum(items.values())), ("available", available)):
        table.add_row(label, f"{size / GIB:.3f}", style="bold")
    print()
    Console().print(table)
