"""Pins a KV pool of the planned size for every rank, as a start does: one process after another."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import psutil

from v41.checks.doctor import host_copies
from v41.checks.doctor.findings import Finding, failed, ok, skipped
from v41.checks.doctor.host_copies import HostCopies
from v41.checks.doctor.uplink import START_SECONDS
from v41.comm.probe import Probe
from v41.engine.plan.allowances import SYSTEM_BYTES
from v41.errors import FaultError
from v41.memory.host_buffer import shared_pool
from v41.settings.machine import GIB, find_host_bytes

_CHECK = "KV pool"
_PIN_SECONDS = 120.0
_REMEDY = (
    "Serve with a smaller --cache-ram, and lift `ulimit -l`. If it fails only at times, Linux cannot move the pages "
    "out of movable memory: stop what else uses the RAM, or boot without movablecore and with cma=0"
)


def check_kv_pool(uuids: Sequence[str], nbytes: int, copies: Callable[[], HostCopies] = HostCopies) -> Finding:
    """Checks that every rank can pin a pool of `nbytes`. `uuids` has each rank's card."""
    if not nbytes:
        return skipped(_CHECK, "these settings need none")
    if min(psutil.virtual_memory().available, find_host_bytes()) < nbytes + SYSTEM_BYTES:
        return skipped(_CHECK, f"too little RAM is free to try {nbytes / GIB:.1f} GiB")
    with shared_pool(nbytes) as pool, ExitStack() as stack:
        probes = [stack.enter_context(closing(Probe())) for _ in uuids]
        for probe, uuid in zip(probes, uuids, strict=True):
            probe.start([uuid])
            probe.tell(host_copies.start_cuda, copies())
        for rank, probe in enumerate(probes):
            try:
                probe.answer(START_SECONDS)
            except FaultError as error:
                return skipped(_CHECK, f"CUDA does not start for rank {rank}: {error}")
            probe.tell(host_copies.pin_pool, pool, nbytes)
            try:
                probe.answer(_PIN_SECONDS)
            except FaultError as error:
                return failed(_CHECK, f"rank {rank} cannot pin its {nbytes / GIB:.1f} GiB: {error}", _REMEDY)
    return ok(_CHECK, f"each rank in turn pinned the same {nbytes / GIB:.1f} GiB")
