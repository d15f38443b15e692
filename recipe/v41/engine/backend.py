"""Builds the native code for all ranks, and then chooses each rank's op backend, once."""

import logging
import zlib

import torch

from v41.checkpoint.geometry import Geometry
from v41.comm.group import Group
from v41.engine.plan.allowances import decode_message_bytes
from v41.ops.cuda.backend import CudaOps
from v41.ops.cuda.tiling import tuned_tiling
from v41.ops.interface import Ops
from v41.ops.reference.backend import ReferenceOps
from v41.ops.toolchain.build import ensure_built, visible_targets
from v41.ops.toolchain.driver import DriverLauncher
from v41.ops.toolchain.host import build_host_libraries
from v41.ops.toolchain.launcher import Launcher
from v41.ops.workspace import StackWorkspace
from v41.settings.switches import Switches

logger = logging.getLogger(__name__)


def choose_ops(
    geometry: Geometry, group: Group, switches: Switches, launcher: DriverLauncher | None = None, sequences: int = 1
) -> Ops:
    launcher = start_backend(geometry, group, switches, launcher, sequences)
    if launcher is None:
        return ReferenceOps(geometry, group.device)
    return CudaOps(geometry, launcher, StackWorkspace(), for_cards(switches, group, launcher), tuned_tiling(launcher))


def for_cards(switches: Switches, group: Group, launcher: Launcher) -> Switches:
    """Turns cuBLAS off if the ranks' cards differ. Its order of sums suits the card, and all must route alike."""
    own = [zlib.crc32(launcher.card.encode()), launcher.multiprocessors]
    if not switches.cublas or all(theirs == own for theirs in group.exchange(own)):
        return switches
    if group.rank == 0:
        logger.info("The cards are of different models, so long prompts use v41's own kernels instead of cuBLAS")
    return switches.model_copy(update={"cublas": False})


def start_backend(
    geometry: Geometry, group: Group, switches: Switches, launcher: DriverLauncher | None = None, sequences: int = 1
) -> DriverLauncher | None:
    """On a GPU, loads the kernels and connects the group, so that both hold their memory before the plan is fitted."""
    if group.device.type != "cuda":
        if group.rank == 0:
            logger.info("Backend: reference (plain torch on the CPU)")
        return None

    launcher = launcher or DriverLauncher(group.device)
    if group.rank == 0:
        tiling = tuned_tiling(launcher)
        tiles = "default tiles, which `v41 bench tune` may better" if tiling is None else f"tuned tiles: {tiling}"
        logger.info("Backend: cuda (v41k for %s on %s; %s)", launcher.build.target, launcher.card, tiles)
    if switches.peer_comm:
        group.use_peer_memory(launcher, decode_message_bytes(geometry, group.world_size, sequences))
    group.connect()
    if switches.shard_tokens:
        group.connect_for_sharding()
    return launcher


def lane_launcher(ops: Ops, device: torch.device) -> Launcher | None:
    """The launcher for the expert lane's kernels, or None on a CPU. A GPU needs one even with the reference ops."""
    if isinstance(ops, CudaOps):
        return ops.launcher
    return DriverLauncher(device) if device.type == "cuda" else None


def prepare_backend(device_type: str) -> None:
    """Builds the native code before the ranks start. It never initialises CUDA, since the ranks are forked."""
    build_host_libraries()
    if device_type != "cuda":
        return
    for target in visible_targets():
        ensure_built(
            target, progress=lambda unit, done, total: logger.info("Compiled %s (%d of %d)", unit, done, total)
        )
