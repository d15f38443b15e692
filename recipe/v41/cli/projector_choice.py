"""Settles the `mmproj` setting against a checkpoint."""

import logging

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.projector import VisionGeometry, find_projector, open_projector, vision_for
from v41.checkpoint.verify import check_projector_hashes, remedy
from v41.errors import InputError
from v41.settings.choices import Choice, Choices

logger = logging.getLogger(__name__)


def fit_projector(choices: Choices, checkpoint: Checkpoint, check_hash: bool = False) -> Choices:
    """Finds and checks the projector. A wrong one stops the server only if the user named it: text needs none."""
    given = choices["mmproj"].value
    path = find_projector(checkpoint.path) if given == "auto" else given
    if path is None:
        return choices if given is None else choices | {"mmproj": Choice(None, "model", "none is beside the model")}
    try:
        projector = open_projector(path, checkpoint)
        if check_hash:
            check_projector_hashes(projector, checkpoint)
    except InputError as error:
        message = ". ".join(filter(None, [str(error), remedy(checkpoint.path)]))
        if given != "auto":
            raise InputError(message) from None
        logger.warning("the model will see no images, as the projector is refused: %s", message)
        return choices | {"mmproj": Choice(None, "model", f"{path.name} is refused")}
    return choices | {"mmproj": Choice(path, "model", "beside the model")} if given == "auto" else choices


def vision_of(choices: Choices, checkpoint: Checkpoint) -> VisionGeometry | None:
    """Where there are no model files, `mmproj` stays auto and stands for the released tower."""
    path = choices["mmproj"].value
    if path == "auto":
        return vision_for(checkpoint.geometry)
    return None if path is None else open_projector(path, checkpoint).geometry
