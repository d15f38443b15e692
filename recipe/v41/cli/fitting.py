"""What `serve` and `plan` both do with a checkpoint: fit the settings to it, and plan its memory."""

from functools import partial

from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import DrafterFiles, open_drafter
from v41.checkpoint.drafter.release import release_drafter
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.slices import check_world_size
from v41.checkpoint.verify import warn_of_missing_drafter
from v41.engine.plan.planner import Plan, make_plan
from v41.settings.choices import Choice, Choices, to_switches
from v41.settings.fit import fit_to_model
from v41.settings.machine import Machine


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
    return fit_to_model(choices, geometry.context_length, partial(check_world_size, geometry))


def drafter_of(choices: Choices, checkpoint: Checkpoint) -> DrafterFiles | None:
    draft = choices["draft"].value
    if draft == "auto":
        return release_drafter(checkpoint.geometry)
    return None if draft is None else open_drafter(draft, checkpoint.geometry, checkpoint.vocabulary)


def plan_memory(choices: Choices, checkpoint: Checkpoint, machine: Machine) -> Plan:
    """Makes the memory plan. `choices` must have been fitted to the machine and the checkpoint."""
    offload, cache_ram = choices["offload"].value, choices["cache_ram"].value
    return make_plan(
        checkpoint,
        machine,
        world_size=choices["tp"].value,
        max_model_len=choices["max_model_len"].value,
        chunk=choices["chunk"].value,
        offload=None if offload == "auto" else offload,
        switches=to_switches(choices),
        cache_bytes=None if cache_ram == "auto" else cache_ram,
        drafter=drafter_of(choices, checkpoint),
        sequences=choices["max_num_seqs"].value,
    )
