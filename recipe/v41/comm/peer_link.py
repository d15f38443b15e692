"""Connects the ranks' mailboxes, on all ranks or on none."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from v41.comm.agreement import on_all_ranks
from v41.comm.cuda_ipc import CopyKernel, CudaIpc
from v41.comm.peer import WAIT_SECONDS, PeerCollectives, peer_memory_bytes
from v41.comm.probe import prove_pairs
from v41.comm.sharing import LINK_FAILURES, BrokenLink, Sharing
from v41.ops.toolchain.driver import DriverLauncher
from v41.ops.toolchain.launcher import Launcher

TRIAL_WAIT_SECONDS = 5.0
_TRIAL_PERIOD = 8191  # keeps the trial's sums exact in FP32


def trial_values(count: int) -> Tensor:
    """Nonzero FP32 test values. In a trial, rank r sends r + 1 times these."""
    return (torch.arange(count) % _TRIAL_PERIOD + 1).float()


def cuda_ipc_for(launcher: Launcher) -> CudaIpc:
    if not isinstance(launcher, DriverLauncher):
        raise TypeError(f"the launcher is a {type(launcher).__name__}; CUDA IPC needs a DriverLauncher")
    kernel = launcher.kernels["peer_copy"]
    image = launcher.build.images[kernel.unit]
    copy_kernel = CopyKernel(image, kernel.symbol, kernel.threads, kernel.constants["CHUNK_BYTES"])
    return CudaIpc(launcher.device.index, copy_kernel)


class PeerLink:
    """Sets up and tests `collectives`. All ranks construct it together.

    On one of LINK_FAILURES it frees what it holds. Any other error becomes an AgreedFailure and frees nothing, as calls
    into a faulted context would only hide the cause.
    """

    collectives: PeerCollectives

    def __init__(self, sharing: Sharing, launcher: Launcher, rank: int, world_size: int, max_bytes: int) -> None:
        self._sharing = sharing
        self._own: int | None = None
        self._opened = ExitStack()
        self.speeds = prove_pairs(sharing, rank, world_size)
        try:
            handles = on_all_ranks("share its mailbox", partial(self._allocate, world_size, max_bytes), LINK_FAILURES)
            open_mailboxes = partial(self._open, launcher, rank, handles, max_bytes)
            on_all_ranks("open its peers' mailboxes", open_mailboxes, LINK_FAILURES)
            self._trial()
        except LINK_FAILURES:
            on_all_ranks("close its peers' mailboxes", self.close)
            if self._own is not None:
                sharing.free(self._own)
            raise

    def close(self) -> None:
        """Closes the peers' mailboxes. Freeing this rank's own would mean waiting for peers that may be dead."""
        self._sharing.synchronize()
        self._opened.close()

    def _allocate(self, world_size: int, max_bytes: int) -> bytes:
        self._own, handle = self._sharing.allocate(peer_memory_bytes(world_size, max_bytes))
        return handle

    def _open(self, launcher: Launcher, rank: int, handles: list[bytes], max_bytes: int) -> None:
        assert self._own is not None
        mailboxes = [self._own] * len(handles)
        for peer, handle in enumerate(handles):
            if peer != rank:
                mailboxes[peer] = self._sharing.open(handle)
                self._opened.callback(self._sharing.close, mailboxes[peer])
        self.collectives = PeerCollectives(launcher, rank, mailboxes, max_bytes)
        self._opened.callback(self.collectives.close)

    def _trial(self) -> None:
        """Tests a gather and a sum of the largest size, which between them use both halves of every slot."""
        peers = self.collectives
        messages = own = joined = torch.empty(0)

        def prepare() -> None:
            nonlocal messages, own, joined
            counting = trial_values(peers.max_bytes // torch.float32.itemsize)
            messages = counting * torch.arange(1, peers.world_size + 1)[:, None]
            own = messages[peers.rank, None].to(peers.device, copy=True)
            joined = torch.empty((1, *messages.shape), device=peers.device)

        def exchange() -> None:
            peers.wait_seconds = TRIAL_WAIT_SECONDS
            peers.gather_columns(own, joined)
            peers.all_reduce(own)
            self._sharing.synchronize()
            peers.check()
            peers.wait_seconds = WAIT_SECONDS
            if not torch.equal(joined[0].cpu(), messages) or not torch.equal(own[0].cpu(), messages.sum(0)):
                raise BrokenLink("the result is wrong")

        # A step of its own, or a rank that prepares slowly would seem to hang in the trial.
        on_all_ranks("prepare a trial collective", prepare)
        on_all_ranks("complete a trial collective", exchange, LINK_FAILURES)
