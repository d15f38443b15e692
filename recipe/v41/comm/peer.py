"""Decode's collectives as single kernels over memory that the ranks share. peer.cu describes the protocol."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from v41.comm.sharing import BrokenLink
from v41.memory.host_buffer import HostBuffer
from v41.ops.toolchain.arguments import Argument
from v41.ops.toolchain.launcher import Launcher
from v41.ops.toolchain.sources import Kernel, kernel_table

WAIT_SECONDS = 75.0
"""A collective's timeout. It exceeds those of the expert lane and the disk, so a stall there is reported as such."""

_NANOSECONDS = 10**9
_ALLOCATION_STEP = 2 << 20  # the driver packs smaller blocks together, and IPC would then share their neighbours too
_UNIT_BYTES = 2  # the gather kernel counts columns in this unit


def peer_kernels() -> dict[str, Kernel]:
    return {name: kernel for name, kernel in kernel_table().items() if kernel.unit.file_name == "peer.cu"}


@cache
def peer_memory_bytes(world_size: int, max_bytes: int) -> int:
    """The size of one rank's mailbox, if no rank's message is longer than `max_bytes`."""
    if world_size == 1:
        return 0
    layout = peer_kernels()["peer_gather"].constants
    channels = -(-max_bytes // layout["CHUNK_BYTES"])
    used = layout["HEADER_BYTES"] + channels * world_size * layout["SLOT_BYTES"]
    return -(-used // _ALLOCATION_STEP) * _ALLOCATION_STEP


class PeerCollectives:
    """All-reduce and all-gather as kernels that write to the other ranks' memory.

    `mailboxes` holds the local address of each rank's zeroed buffer of `peer_memory_bytes`. Every rank makes the same
    calls in the same order, and no two of a rank's launches may run at once.
    """

    def __init__(self, launcher: Launcher, rank: int, mailboxes: Sequence[int], max_bytes: int) -> None:
        self.wait_seconds = WAIT_SECONDS
        self.max_bytes = max_bytes
        self.rank, self.world_size = rank, len(mailboxes)
        self.device = launcher.device
        self._launcher = launcher
        self._chunk_bytes = launcher.constant("peer_gather", "CHUNK_BYTES")
        self._mailboxes = torch.tensor(mailboxes, dtype=torch.int64, device=self.device)
        self._fault_buffer = HostBuffer(torch.int32.itemsize, self.device)
        self._fault = self._fault_buffer.tensor.view(torch.int32).numpy()

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums FP32 `x` in rank order, in place."""
        self._exchange("peer_all_reduce", x, count=x.numel())
        return x

    def gather_columns(self, x: Tensor, joined: Tensor) -> None:
        """Fills the contiguous `joined` [T, ranks, n] from each rank's `x` [T, n]."""
        if x.dtype not in (torch.float16, torch.float32):
            raise ValueError(f"the message is {x.dtype}; a peer gather takes float16 or float32")
        rows, columns = x.shape
        self._exchange("peer_gather", x, joined=joined, rows=rows, width=columns * x.itemsize // _UNIT_BYTES)

    def check(self) -> None:
        """Raises if a finished launch gave up waiting. Its result and all later ones are then undefined."""
        if fault := int(self._fault[0]):
            raise BrokenLink(
                f"rank {self.rank} waited {self.wait_seconds:g} s in a peer collective, "
                f"and rank {fault - 1} did not answer"
            )

    def close(self) -> None:
        """Frees the fault flag. No launch may still be running."""
        self._fault_buffer.close()

    def _exchange(self, kernel: str, x: Tensor, **arguments: Argument) -> None:
        if not x.is_contiguous():
            raise ValueError(f"the message has strides {x.stride()}; a peer collective takes a contiguous one")
        if x.nbytes > self.max_bytes:
            raise ValueError(f"the message has {x.nbytes:,} bytes; peer memory was set up for {self.max_bytes:,}")
        self._launcher.launch(
            kernel,
            (-(-x.nbytes // self._chunk_bytes),),
            x=x,
            mailboxes=self._mailboxes,
            rank=self.rank,
            ranks=self.world_size,
            timeout=int(self.wait_seconds * _NANOSECONDS),
            fault_address=self._fault_buffer.address,
            **arguments,
        )
