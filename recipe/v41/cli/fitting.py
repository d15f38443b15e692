"""What `serve` and `plan` both do with a checkpoint: fit the settings to it, and plan its memory."""

import logging
from dataclasses import fields
from functools import partial
from typing import Any

from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import DrafterFiles, open_drafter
from v41.checkpoint.drafter.release import release_drafter
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.slices import check_world_size
from v41.checkpoint.verify import warn_of_missing_drafter
from v41.cli.projector_choice import fit_projector, vision_of
from v41.engine.plan.footprint import Footprints
from v41.engine.plan.planner import Plan
from v41.engine.plan.search import AUTO_SEQUENCES, LOWERED_SETTINGS, Sizes, find_plan
from v41.settings.choices import Choice, Choices, flag_name, to_switches
from v41.settings.fit import fit_to_model
from v41.settings.machine import Machine

logger = logging.getLogger(__name__)

_COSTS = {
    "draft": "replies will come more slowly",
    "mmproj": "the model will see no images",
    "max_model_len": "longer conversations will be refused",
    "chunk": "long prompts will be read more slowly",
    "max_num_seqs": "further requests will wait",
}


def fit_to_checkpoint(choices: Choices, checkpoint: Checkpoint, dummy: bool = False) -> Choices:
    """Finds the drafter, and fits `tp` and the context to the model.

    For a `dummy`, or without a `model` among the choices, `draft` stays auto and stands for the released drafter.
    """
    geometry, model = checkpoint.geometry, choices["model"].value
    if choices["draft"].value == "auto" and model is not None and not dummy:
        found = find_drafter(model)
        if found is None:
            warn_of_missing_drafter(checkpoint.files[0])
        choices = choices | {
            "draft": Choice(found, "model", "beside the model" if found else "none is beside the model")
        }
    if model is not None and not dummy:
        choices = fit_projector(choices, checkpoint)
    return fit_to_model(choices, geometry.context_length, partial(check_world_size, geometry))


def drafter_of(choices: Choices, checkpoint: Checkpoint) -> DrafterFiles | None:
    draft = choices["draft"].value
    if draft == "auto":
        return release_drafter(checkpoint.geometry)
    return None if draft is None else open_drafter(draft, checkpoint.geometry, checkpoint.vocabulary)


def fit_to_memory(choices: Choices, checkpoint: Checkpoint, machine: Machine) -> tuple[Choices, Plan]:
    """Makes the memory plan, and lowers the settings that the user left open until it fits.

    `choices` must have been fitted to the machine and the checkpoint.
    """
    drafter, vision = drafter_of(choices, checkpoint), vision_of(choices, checkpoint)
    values: dict[str, Any] = {
        name: None if choice.value == "auto" else choice.value for name, choice in choices.items()
    }
    values |= {"draft": drafter is not None, "max_num_seqs": values["max_num_seqs"] or AUTO_SEQUENCES}
    values["mmproj"] = vision is not None
    wanted = Sizes(**{field.name: values[field.name] for field in fields(Sizes)})
    unset = [name for name in LOWERED_SETTINGS if _is_unset(choices[name])]
    footprints = Footprints(
        checkpoint, drafter, choices["tp"].value, to_switches(choices), machine.gpu_bytes is not None, vision
    )
    plan, sizes = find_plan(footprints, machine, wanted, unset)

    changed = sizes.flags(wanted)
    for name in unset:
        flag = flag_name(name)
        if getattr(sizes, name) < getattr(wanted, name) and plan.fits:
            logger.warning("chose %s %s to fit this machine's memory: %s", flag, changed[flag], _COSTS[name])
        if flag in changed or name == "max_num_seqs":
            choices = choices | {name: Choice(getattr(sizes, name) or None, "machine", "what the memory plan allows")}
    return choices, plan


def plan_memory(choices: Choices, checkpoint: Checkpoint, machine: Machine) -> Plan:
    """The plan of `fit_to_memory`."""
    return fit_to_memory(choices, checkpoint, machine)[1]


def _is_unset(choice: Choice) -> bool:
    return choice.origin in ("default", "phase", "model") or choice.value == "auto"
