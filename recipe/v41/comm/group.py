"""The ranks that share one model, and their collectives over gloo, NCCL or peer memory."""

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from v41.comm.agreement import AgreedFailure
from v41.comm.board import Board
from v41.comm.nccl import all_to_all_shared_bytes, avoid_peer_access, new_nccl_group
from v41.comm.peer import PeerCollectives
from v41.comm.peer_link import PeerLink, cuda_ipc_for, trial_values
from v41.comm.shared_memory import QUEUE_BYTES, SHM, free_shared_bytes
from v41.comm.sharing import LINK_FAILURES, OTHER_ERROR_REMEDY, BrokenLink, Sharing
from v41.errors import FaultError
from v41.ops.toolchain.launcher import Launcher
from v41.ops.toolchain.recording import host_call
from v41.ops.workspace import Workspace
from v41.settings.machine import MIB

logger = logging.getLogger(__name__)

# Ranks finish loading at different times, and the first to finish waits in a collective.
_TIMEOUT = timedelta(hours=1)
_GIGABYTE = 1e9
_WIDE_UNITS = (torch.complex128, torch.int64, torch.int32)
CONNECT_SECONDS = 60
_TRIAL_VALUES = (1, 1 << 16, 1 << 21)  # NCCL's protocol, and how many of its links it uses, depend on the size
_CONNECT_REMEDY = (
    "If peer access between GPUs is broken, set NCCL_P2P_DISABLE=1; in a container, also give /dev/shm 1 GiB or more. "
    "NCCL_DEBUG=WARN shows more"
)
_SHARDING_REMEDY = (
    "VLLM_V41_SHARD_TOKENS=0 does without it, and reads long prompts more slowly. NCCL_DEBUG=WARN shows more"
)

Wait = Callable[[], object]
"""Ends a collective that runs beside the model's kernels. With NCCL it holds back the model's stream, not the host.

Call it exactly once, and before the pass pauses. Until then the collective's tensors must not be touched.
"""


class Group(ABC):
    rank: int
    world_size: int
    device: torch.device
    capturable: bool  # whether the collectives within `decoding` can be part of a CUDA graph
    _decoding = False

    @abstractmethod
    def connect(self) -> None:
        """Makes NCCL connect and allocate now, before the weights have filled the card."""

    def connect_for_sharding(self) -> None:  # noqa: B027 (a rank by itself has nothing to connect)
        """The same for the collectives that only a sharded chunk uses. An all-to-all has buffers of its own."""

    @abstractmethod
    def use_peer_memory(self, launcher: Launcher, max_bytes: int) -> None:
        """Like `connect`, but also sets up peer memory for decode messages of up to `max_bytes`.

        If the GPUs cannot reach each other, all ranks stay on NCCL or gloo, and rank 0 logs why. Any other error
        is a FaultError on all ranks.
        """

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """A context for decode: a row's sum is independent of other rows, and peer memory is used if there is any."""
        before, self._decoding = self._decoding, True
        try:
            yield
        finally:
            self._decoding = before

    @abstractmethod
    def check(self) -> None:
        """Raises FaultError if a peer collective that has finished on the GPU gave up waiting."""

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place. Every rank gets the same bits."""

    @abstractmethod
    def _all_gather(self, x: Tensor, out: Tensor) -> None:
        """Fills `out` [ranks, *x.shape]."""

    @abstractmethod
    def start_gather(self, x: Tensor, out: Tensor) -> Wait:
        """Starts to fill `out` with each rank's `x`, one after the other."""

    @abstractmethod
    def start_reduce_scatter(self, x: Tensor) -> Wait:
        """Starts to sum `x` over the ranks, in place. A rank gets only `own_part(x)`, and the rest is spoilt."""

    @abstractmethod
    def start_all_to_all(self, x: Tensor, out: Tensor) -> Wait:
        """Starts to fill `out` with this rank's `own_part` of each rank's `x`, one after the other."""

    def own_part(self, x: Tensor) -> Tensor:
        """This rank's run of the rows of `x`, which the ranks must divide."""
        return x.view(self.world_size, -1, *x.shape[1:])[self.rank]

    @abstractmethod
    def exchange(self, values: Sequence[int]) -> list[list[int]]:
        """All-gathers a few int64 `values` on the host. It is also a barrier, so no token leaves a failed step."""

    def barrier(self) -> None:
        self.exchange([])

    def broadcast_int(self, value: int) -> int:
        """Rank 0's `value`, once every rank has got this far."""
        return self.exchange([value])[0][0]

    @abstractmethod
    def close(self) -> None: ...

    def gather_columns(self, x: Tensor, workspace: Workspace) -> Tensor:
        """Joins each rank's `x` [T, n] into [T, ranks·n]."""
        if self.world_size == 1:
            return x
        rows, columns = x.shape
        joined = workspace.take((rows, self.world_size, columns), x.dtype)
        self._join_columns(x, joined, workspace)
        return joined.flatten(1)

    def start_gather_columns(self, x: Tensor, workspace: Workspace) -> Callable[[], Tensor]:
        """Starts `gather_columns` in a prefill. Calling the result ends it, as a `Wait` does, and gives the columns."""
        rows, columns = x.shape
        by_rank = workspace.take((self.world_size, rows, columns), x.dtype)
        wait = self.start_gather(x, by_rank)

        def finish() -> Tensor:
            joined = workspace.take((rows, self.world_size, columns), x.dtype)
            wait()
            transpose_into(joined, by_rank)
            return joined.flatten(1)

        return finish

    def _join_columns(self, x: Tensor, joined: Tensor, workspace: Workspace) -> None:
        rows, columns = x.shape
        if rows == 1:
            host_call(self._all_gather, x, joined.view(self.world_size, rows, columns))
        else:
            with workspace.scope():
                by_rank = workspace.take((self.world_size, rows, columns), x.dtype)
                host_call(self._all_gather, x, by_rank)
                transpose_into(joined, by_rank)


def transpose_into(joined: Tensor, by_rank: Tensor) -> None:
    """Copies `by_rank` [ranks, T, n] to `joined` [T, ranks, n]."""
    host_call(Tensor.copy_, _in_wide_units(joined), _in_wide_units(by_rank).transpose(0, 1))


def _in_wide_units(x: Tensor) -> Tensor:
    """The same bytes in the widest elements that a row divides into: torch's strided copy moves one at a time."""
    row_bytes = x.shape[-1] * x.itemsize
    return x.view(next((unit for unit in _WIDE_UNITS if row_bytes and row_bytes % unit.itemsize == 0), x.dtype))


class LoopbackGroup(Group):
    """One rank by itself: the whole of a group of one, or a stand-in for one rank of several when measuring."""

    def __init__(self, device: torch.device, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        self.capturable = True

    def connect(self) -> None:
        pass

    def use_peer_memory(self, launcher: Launcher, max_bytes: int) -> None:
        pass

    def check(self) -> None:
        pass

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def _all_gather(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def start_gather(self, x: Tensor, out: Tensor) -> Wait:
        self._all_gather(x, out.view(self.world_size, *x.shape))
        return _ended

    def start_reduce_scatter(self, x: Tensor) -> Wait:
        return _ended

    def start_all_to_all(self, x: Tensor, out: Tensor) -> Wait:
        out.copy_(x)
        return _ended

    def exchange(self, values: Sequence[int]) -> list[list[int]]:
        return [list(values)] * self.world_size

    def close(self) -> None:
        pass


def _ended() -> None:
    pass


class ProcessGroup(Group):
    """A process for each rank. Host values travel in shared memory, so they never wait behind GPU work."""

    def __init__(
        self, init_method: str, rank: int, world_size: int, device: torch.device, nccl: bool, spin_waits: bool = True
    ) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        self.capturable = self.nccl = False
        self.peer_link: PeerLink | None = None
        self.peer_failure: FaultError | None = None  # why `use_peer_memory` left the group without a link
        self._unwanted: Tensor | None = None  # if gathers stand in for an all-to-all: takes the other ranks' parts
        with _without_stdout():  # gloo's C++ announces each rank there, and has no setting against it
            dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size, timeout=_TIMEOUT)
        self._board = Board(rank, world_size, spin_waits and device.type == "cuda", _TIMEOUT.total_seconds())
        self._tensors = dist.group.WORLD
        if nccl:
            self.use_nccl()

    def use_nccl(self) -> None:
        """Sends tensors over NCCL instead of gloo. Call it before any collective."""
        self._tensors = new_nccl_group()
        self.capturable = self.nccl = True

    def connect(self) -> None:
        self._try_out("collective", self._first_collectives, _CONNECT_REMEDY)

    def connect_for_sharding(self) -> None:
        if self.nccl:
            self._choose_all_to_all()
        self._try_out("sharded collective", self._first_sharded_collectives, _SHARDING_REMEDY)

    def _choose_all_to_all(self) -> None:
        """Has gathers stand in for it, if /dev/shm might not hold its buffers. They use the rings that exist."""
        free = min(free for (free,) in self.exchange([free_shared_bytes()]))
        if free >= (wanted := QUEUE_BYTES + all_to_all_shared_bytes(self.world_size)):
            return
        self._unwanted = torch.empty(0, dtype=torch.uint8, device=self.device)
        if self.rank == 0:
            logger.warning(
                "%s has %d MiB free, and NCCL's all-to-all may need %d. Long prompts do without it, which is slower; "
                "start the container with --shm-size 2g or --ipc=host",
                SHM,
                free // MIB,
                wanted // MIB,
            )

    def _try_out(self, name: str, trial: Callable[[], None], remedy: str) -> None:
        def on_own_card() -> None:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # a new thread starts on the first card
            trial()

        dist.barrier()
        try:
            _within(CONNECT_SECONDS, on_own_card)
        except TimeoutError:
            raise FaultError(f"the ranks' first {name} did not finish in {CONNECT_SECONDS} s. {remedy}") from None
        except (dist.DistBackendError, FaultError) as error:
            cause = " ".join(str(error).split()).rstrip(".")  # NCCL's own words are on the last line
            raise FaultError(f"rank {self.rank}'s first {name} failed: {cause}. {remedy}") from None

    def use_peer_memory(self, launcher: Launcher, max_bytes: int, sharing: Sharing | None = None) -> None:
        sharing = sharing or cuda_ipc_for(launcher)
        try:
            self.peer_link = PeerLink(sharing, launcher, self.rank, self.world_size, max_bytes)
        except LINK_FAILURES as failure:
            self._do_without_peers(failure)
        except AgreedFailure as failure:
            raise FaultError(f"{str(failure).rstrip('.')}. {OTHER_ERROR_REMEDY}") from None
        else:
            self.capturable = True
            if self.rank == 0:
                speeds = self.peer_link.speeds.items()
                pairs = ", ".join(f"{sender}>{to} {speed / _GIGABYTE:.1f}" for (sender, to), speed in speeds)
                logger.info("Decode's collectives use peer memory. GB/s from rank to rank: %s", pairs)
        self.connect()

    def check(self) -> None:
        if self.peer_link is not None:
            self.peer_link.collectives.check()

    def all_reduce(self, x: Tensor) -> Tensor:
        if (peers := self._active_peers()) is not None:
            return peers.all_reduce(x)
        if self._decoding:
            return self._sum_in_rank_order(x)
        dist.all_reduce(x, group=self._tensors)
        return x

    def _sum_in_rank_order(self, x: Tensor) -> Tensor:
        """All-reduces in rank order. NCCL's and gloo's order depends on the message's size, and so on the drafts."""
        parts = x.new_empty((self.world_size, *x.shape))
        self._all_gather(x, parts)
        x.copy_(parts[0])
        for part in parts[1:]:
            x += part
        return x

    def _join_columns(self, x: Tensor, joined: Tensor, workspace: Workspace) -> None:
        if (peers := self._active_peers()) is not None:
            peers.gather_columns(x, joined)
        else:
            super()._join_columns(x, joined, workspace)

    def _all_gather(self, x: Tensor, out: Tensor) -> None:
        dist.all_gather_into_tensor(out.view(-1), x.view(-1), group=self._tensors)

    # With `async_op`, torch runs NCCL on a stream of its own, from where the model's stream has got to.

    def start_gather(self, x: Tensor, out: Tensor) -> Wait:
        return _wait_for(dist.all_gather_into_tensor(out.view(-1), x.view(-1), group=self._tensors, async_op=True))

    def start_reduce_scatter(self, x: Tensor) -> Wait:
        if x.is_cuda and not self.nccl:  # gloo would copy `x` on the card, for which the plan has no room
            return _wait_for(dist.all_reduce(x, group=self._tensors, async_op=True))
        return _wait_for(dist.reduce_scatter_tensor(self.own_part(x), x, group=self._tensors, async_op=True))

    def start_all_to_all(self, x: Tensor, out: Tensor) -> Wait:
        if self._unwanted is None:
            return _wait_for(dist.all_to_all_single(out, x, group=self._tensors, async_op=True))
        if len(self._unwanted) < out.nbytes:
            self._unwanted = self._unwanted.new_empty(out.nbytes)
        unwanted = self._unwanted[: out.nbytes].view(out.dtype)
        parts = enumerate(x.view(self.world_size, -1))
        waits = [self.start_gather(part, out if rank == self.rank else unwanted) for rank, part in parts]
        return lambda: [wait() for wait in waits]

    def exchange(self, values: Sequence[int]) -> list[list[int]]:
        return self._board.exchange(values)

    def close(self) -> None:
        if self.peer_link is not None:
            self.peer_link.close()
        dist.destroy_process_group()

    def _first_collectives(self) -> None:
        factors = torch.arange(1, self.world_size + 1)
        for count in _TRIAL_VALUES:
            counting = trial_values(count)
            own = (counting * factors[self.rank]).to(self.device)
            share = own[: -(-count // self.world_size)]
            joined = share.new_empty((self.world_size, len(share)))
            self._all_gather(share, joined)
            if not torch.equal(joined.cpu(), counting[: len(share)] * factors[:, None]):
                raise FaultError(f"a gather of {joined.nbytes:,} bytes came out wrong")
            if not torch.equal(self.all_reduce(own).cpu(), counting * factors.sum()):
                raise FaultError(f"a sum of {own.nbytes:,} bytes came out wrong")

    def _first_sharded_collectives(self) -> None:
        factors = torch.arange(1, self.world_size + 1)
        for count in _TRIAL_VALUES:
            counting = trial_values(self.world_size * -(-count // self.world_size))
            own, part = (counting * factors[self.rank]).to(self.device), self.own_part(counting)
            received = torch.empty_like(own)
            self.start_all_to_all(own, received)()
            if not torch.equal(received.cpu(), (part * factors[:, None]).flatten()):
                raise FaultError(f"an all-to-all of {own.nbytes:,} bytes came out wrong")
            self.start_reduce_scatter(own)()
            if not torch.equal(self.own_part(own).cpu(), part * factors.sum()):
                raise FaultError(f"a reduce-scatter of {own.nbytes:,} bytes came out wrong")

    def _active_peers(self) -> PeerCollectives | None:
        return self.peer_link.collectives if self._decoding and self.peer_link is not None else None

    def _do_without_peers(self, failure: FaultError) -> None:
        self.peer_failure = failure
        transport = "NCCL" if self.nccl else "gloo"
        if self.nccl and isinstance(failure, BrokenLink):
            transport += f", with {avoid_peer_access()}"  # or NCCL would take the failed path, and hang
        if self.rank == 0:
            logger.warning(
                "Peer memory is off, because %s. All collectives use %s, which is slower", failure, transport
            )


def _wait_for(work: dist.Work | None) -> Wait:
    assert work is not None  # it was started with `async_op`
    return work.wait


def _within(seconds: float, work: Callable[[], None]) -> None:
    """Runs `work` on a thread, and abandons it with TimeoutError after `seconds`: NCCL cannot be interrupted."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    outcome.result(seconds)


def join(init_method: str, rank: int, world_size: int, device_type: str, spin_waits: bool = True) -> Group:
    """Takes this rank's device and meets the other ranks."""
    device, nccl, transport = torch.device("cpu"), False, "gloo"
    if device_type == "cuda":
        cards = torch.cuda.device_count()
        if cards == 0:
            raise FaultError("torch finds no usable CUDA device; check the driver, or serve with --device cpu")
        device = torch.device("cuda", rank % cards)
        torch.cuda.set_device(device)
        nccl = world_size <= cards
        transport = "NCCL" if nccl else f"gloo, which is slow: NCCL needs a card for each rank, and they share {cards}"
    if world_size == 1:
        return LoopbackGroup(device)
    if rank == 0:
        logger.info("%d ranks communicate over %s", world_size, transport)
    return ProcessGroup(init_method, rank, world_size, device, nccl, spin_waits)


@contextmanager
def _without_stdout() -> Iterator[None]:
    with open(os.devnull, "w") as nowhere, open(os.dup(1), "w") as saved:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)
