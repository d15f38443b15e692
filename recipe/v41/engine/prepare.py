"""What is done once for all ranks, before they start. It never initialises CUDA, since the ranks are forked."""

import logging

from v41.checkpoint.files import Checkpoint
from v41.ops.cuda.backend import check_geometry
from v41.ops.toolchain.build import ensure_built, visible_targets

logger = logging.getLogger(__name__)


def prepare_backend(checkpoint: Checkpoint, device_type: str) -> None:
    if device_type != "cuda":
        return
    check_geometry(checkpoint.geometry)
    for target in visible_targets():
        ensure_built(
            target, progress=lambda unit, done, total: logger.info("Compiled %s (%d of %d)", unit, done, total)
        )
