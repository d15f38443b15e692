"""Chooses a rank's op backend, once."""

import logging

import torch

from v41.checkpoint.files import Checkpoint
from v41.comm.group import Group
from v41.engine.footprint import gpu_footprint
from v41.errors import InputError
from v41.memory.workspace import StackWorkspace
from v41.ops.cuda.backend import CudaOps, check_geometry
from v41.ops.interface import Ops
from v41.ops.reference.backend import ReferenceOps
from v41.ops.toolchain.driver import DriverLauncher

logger = logging.getLogger(__name__)

GIB = 1 << 30
RESERVE_BYTES = 400 << 20
"""Left free for what is not in the footprint: graphs, sampling, and a batch of weights on its way in."""


def choose_ops(checkpoint: Checkpoint, group: Group, max_model_len: int, chunk: int) -> Ops:
    geometry, device = checkpoint.geometry, group.device
    if device.type != "cuda":
        if group.rank == 0:
            logger.info("Backend: reference (plain torch on the CPU)")
        return ReferenceOps(geometry, device)

    check_geometry(geometry)
    launcher = DriverLauncher(device)
    footprint = gpu_footprint(checkpoint, group.rank, group.world_size, max_model_len, chunk)
    check_fit(footprint, torch.cuda.mem_get_info(device)[0], group.world_size)
    if group.rank == 0:
        card = torch.cuda.get_device_name(device)
        logger.info(
            "Backend: cuda (v41k for %s on %s); each rank holds %s", launcher.build.target, card, _itemised(footprint)
        )
    buffer = torch.empty(footprint["workspace"], dtype=torch.uint8, device=device)
    return CudaOps(geometry, launcher, StackWorkspace(buffer))


def check_fit(footprint: dict[str, int], free_bytes: int, world_size: int) -> None:
    needed = sum(footprint.values()) + RESERVE_BYTES
    if needed > free_bytes:
        raise InputError(
            f"the model does not fit: with --tp {world_size} a card needs {needed / GIB:.1f} GiB "
            f"({_itemised(footprint)}) and has {free_bytes / GIB:.1f} GiB free. More cards shrink the weights, "
            "a lower --max-model-len the KV, and a lower --chunk the workspace"
        )


def _itemised(footprint: dict[str, int]) -> str:
    return ", ".join(f"{item} {size / GIB:.2f} GiB" for item, size in footprint.items())
