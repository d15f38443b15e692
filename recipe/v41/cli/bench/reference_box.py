"""The machine that the benchmarks of memory plan for, whichever they run on."""

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.release import release_checkpoint
from v41.cli.fitting import fit_to_checkpoint, plan_memory
from v41.engine.plan.planner import Plan
from v41.errors import InputError
from v41.settings.choices import gather, to_switches
from v41.settings.fit import fit_to_cards
from v41.settings.machine import Machine, parse_cards, parse_host_ram
from v41.settings.switches import Switches

GPUS, HOST_RAM = "4x32GiB", "54GiB"
CARDS = parse_cards(GPUS)


def plan_reference_box(checkpoint: Checkpoint, chunk: str | None = None) -> tuple[Plan, Switches]:
    """Plans as `v41 plan` would for GPUS and HOST_RAM, in the default phase and with the environment's switches."""
    model = None if checkpoint is release_checkpoint() else checkpoint.path
    flags = {"chunk": chunk, "model": model, "engram_ram": "0"}  # the box has no RAM to spare for the release's table
    flags["mmproj"] = "none"  # no benchmark loads the tower
    choices = fit_to_checkpoint(fit_to_cards(gather(flags), len(CARDS)), checkpoint)
    plan = plan_memory(choices, checkpoint, Machine(min(CARDS), parse_host_ram(HOST_RAM)))
    if not plan.fits:
        raise InputError(f"with these settings the model does not fit {GPUS} and {HOST_RAM}. {plan.problem}")
    return plan, to_switches(choices)
