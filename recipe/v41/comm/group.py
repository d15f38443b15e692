"""The ranks that share one model, and their collectives over gloo or NCCL."""

import logging
from abc import ABC, abstractmethod
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from v41.errors import FaultError
from v41.memory.workspace import Workspace

logger = logging.getLogger(__name__)

# Ranks finish loading at different times, and the first to finish waits in a collective.
_TIMEOUT = timedelta(hours=1)


class Group(ABC):
    rank: int
    world_size: int
    device: torch.device
    capturable: bool  # whether the collectives can be part of a CUDA graph

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place. Every rank gets the same bits."""

    @abstractmethod
    def _all_gather(self, x: Tensor, out: Tensor) -> None:
        """Fills `out` [ranks, *x.shape]."""

    @abstractmethod
    def broadcast_int(self, value: int) -> int:
        """Rank 0's `value`."""

    @abstractmethod
    def close(self) -> None: ...

    def gather_columns(self, x: Tensor, workspace: Workspace) -> Tensor:
        """Joins each rank's `x` [T, n] into [T, ranks·n]."""
        if self.world_size == 1:
            return x
        rows, columns = x.shape
        joined = workspace.take((rows, self.world_size, columns), x.dtype)
        if rows == 1:
            self._all_gather(x, joined.view(self.world_size, rows, columns))
        else:
            with workspace.scope():
                by_rank = workspace.take((self.world_size, rows, columns), x.dtype)
                self._all_gather(x, by_rank)
                joined.copy_(by_rank.transpose(0, 1))
        return joined.flatten(1)


class LoopbackGroup(Group):
    """One rank by itself: the whole of a group of one, or a stand-in for one rank of several when measuring."""

    def __init__(self, device: torch.device, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        self.capturable = True

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def _all_gather(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def broadcast_int(self, value: int) -> int:
        return value

    def close(self) -> None:
        pass


class ProcessGroup(Group):
    """A process for each rank. Host values always travel over gloo, so they never wait behind GPU work."""

    def __init__(self, init_method: str, rank: int, world_size: int, device: torch.device, nccl: bool) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        self.capturable = nccl
        dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size, timeout=_TIMEOUT)
        self._tensors = dist.new_group(backend="nccl", timeout=_TIMEOUT) if nccl else dist.group.WORLD
        # NCCL connects and allocates at its first call: better now than after the weights have filled the card.
        self.all_reduce(torch.zeros(1, device=device))

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self._tensors)
        return x

    def _all_gather(self, x: Tensor, out: Tensor) -> None:
        dist.all_gather_into_tensor(out.view(-1), x.view(-1), group=self._tensors)

    def broadcast_int(self, value: int) -> int:
        message = torch.tensor([value], dtype=torch.int64)
        dist.broadcast(message, src=0)
        return int(message)

    def close(self) -> None:
        dist.destroy_process_group()


def join(init_method: str, rank: int, world_size: int, device_type: str) -> Group:
    """Takes this rank's device and meets the other ranks."""
    device, nccl, transport = torch.device("cpu"), False, "gloo"
    if device_type == "cuda":
        cards = torch.cuda.device_count()
        if cards == 0:
            raise FaultError("torch finds no usable CUDA device; check the driver, or serve with --device cpu")
        device = torch.device("cuda", rank % cards)
        torch.cuda.set_device(device)
        nccl = world_size <= cards
        transport = "NCCL" if nccl else f"gloo, which is slow: NCCL needs a card for each rank, and there are {cards}"
    if world_size == 1:
        return LoopbackGroup(device)
    if rank == 0:
        logger.info("%d ranks communicate over %s", world_size, transport)
    return ProcessGroup(init_method, rank, world_size, device, nccl)
