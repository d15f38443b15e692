"""Pins host memory and maps it for the GPUs. Doctor's probes import this, so it must not import torch."""

import logging
import time

from cuda.bindings import driver

from v41.errors import FaultError
from v41.ops.toolchain.libcuda import DriverError, call, use_card

logger = logging.getLogger(__name__)

RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0)
"""The pauses between tries to pin. Linux may have to move pages first, which fails while they are busy."""

_PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP


def pin(card: int, address: int, nbytes: int) -> None:
    """Pins host memory, with retries.

    It uses the driver API: the runtime API would keep a failed try's error, and torch's next launch would raise it.
    """
    use_card(card)
    for pause in (*RETRY_SECONDS, None):
        try:
            call(driver.cuMemHostRegister, address, nbytes, _PORTABLE_AND_MAPPED)
            return
        except DriverError as error:
            refusal = f"the CUDA driver cannot lock {nbytes:,} bytes of host memory: {error}"
        if pause is None:
            raise FaultError(f"{refusal}, {len(RETRY_SECONDS) + 1} times")
        logger.warning("Trying again in %g s, as %s", pause, refusal)
        time.sleep(pause)


def unpin(address: int) -> None:
    """Unpins host memory, and ignores errors: after a fault on the card every call fails, which would hide it."""
    driver.cuMemHostUnregister(address)
