"""How NCCL is set up. docs/kernels.md has the reasons at length."""

import os
from datetime import timedelta

import torch.distributed as dist

TIMEOUT = timedelta(minutes=10)
"""Torch ends a rank whose collective takes longer. None spans the loading, and a step's own timeout is shorter."""

_RING_CHANNELS = 6  # one for each NVLink of a V100
_ALL_TO_ALL_CHANNELS = 2  # for each peer
_CHANNEL_BYTES = 12 << 20

_DEFAULTS = {
    # NCCL allocates for an algorithm at its first use, so with only one the first collective takes all it ever will.
    # NCCL_RUNTIME_CONNECT=0 would also do that, but pays for trees and for a network's buffers.
    "NCCL_ALGO": "Ring",
    "NCCL_GRAPH_REGISTER": "0",  # registering a captured buffer goes wrong in torch's expandable segments
    "NCCL_RAS_ENABLE": "0",  # or each rank tries to listen on a fixed port, for queries that need no key
    # Each channel has buffers, and takes a multiprocessor from the kernels that run beside its collective.
    "NCCL_MAX_NCHANNELS": str(_RING_CHANNELS),
    "NCCL_MAX_P2P_NCHANNELS": str(_ALL_TO_ALL_CHANNELS),
    "TORCH_NCCL_HIGH_PRIORITY": "1",  # or a collective beside a long kernel would wait for all of that one's blocks
}


def channel_bytes(world_size: int) -> int:
    """What NCCL's buffers take of a card: an estimate from its source."""
    return (_RING_CHANNELS + (world_size - 1) * _ALL_TO_ALL_CHANNELS) * _CHANNEL_BYTES


def all_to_all_shared_bytes(world_size: int) -> int:
    """The most that an all-to-all's channels take of /dev/shm. NCCL may put them there even if peer access works."""
    return world_size * (world_size - 1) * _ALL_TO_ALL_CHANNELS * _CHANNEL_BYTES


def new_nccl_group() -> dist.ProcessGroup:
    """A group of all ranks. NCCL reads its environment and connects only at the first collective."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    group: dist.ProcessGroup = dist.new_group(backend="nccl", timeout=TIMEOUT)
    return group


def avoid_peer_access() -> str:
    """Turns off NCCL's peer access before the first collective, unless the user has set it. Returns the setting."""
    return f"NCCL_P2P_DISABLE={os.environ.setdefault('NCCL_P2P_DISABLE', '1')}"
