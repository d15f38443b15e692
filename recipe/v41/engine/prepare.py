"""What is done once for all ranks, before they start. It never initialises CUDA, since the ranks are forked."""

import logging

from v41.ops.toolchain.build import ensure_built, visible_targets
from v41.ops.toolchain.host import build_host_libraries

logger = logging.getLogger(__name__)


def prepare_backend(device_type: str) -> None:
    build_host_libraries()
    if device_type != "cuda":
        return
    for target in visible_targets():
        ensure_built(
            target, progress=lambda unit, done, total: logger.info("Compiled %s (%d of %d)", unit, done, total)
        )
