"""A timed and checked transfer from each card to each other one, by the route that decode's collectives take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import permutations
from statistics import median

from v41.checks.doctor.cards import Card
from v41.checks.doctor.findings import GIGABYTE, Finding, failed, ok, skipped, warning
from v41.comm.cuda_ipc import CopyKernel, CudaIpc
from v41.comm.peer import peer_kernels
from v41.comm.probe import Probe, describe_no_access
from v41.comm.probe_child import Transfers
from v41.comm.sharing import OTHER_ERROR_REMEDY, BrokenLink, Sharing, SharingRefused
from v41.errors import FaultError
from v41.ops.toolchain.build import ensure_built
from v41.ops.toolchain.targets import VOLTA, target_for

START_SECONDS = 60.0
TRANSFER_SECONDS = 10.0
TRANSFER_BYTES = 64 << 20
_MOST_FAILURES = 3  # each may cost TRANSFER_SECONDS, and they share a cause
_SLOW_SHARE = 0.6  # of the median: a pair that has lost one of its two links gets half
_BROKEN_REMEDY = (
    "Check `nvidia-smi topo -m` and `nvidia-smi nvlink -s`; over PCIe, turn ACS off in the BIOS or boot with iommu=pt. "
    "Until then, serve with VLLM_V41_PEER_COMM=0 NCCL_P2P_DISABLE=1, which is slower"
)
_WITHOUT_MAILBOXES = "The server will decode over NCCL, which is slower, and NCCL keeps its own peer access"
_NO_ACCESS_REMEDY = (
    f"{_WITHOUT_MAILBOXES}. To use peer memory, name cards that all reach each other in CUDA_VISIBLE_DEVICES; "
    "`nvidia-smi topo -p2p w` shows them"
)
_REFUSED_REMEDY = (
    f"{_WITHOUT_MAILBOXES}. Peer memory needs CUDA IPC, and a second process on each card: `nvidia-smi -c DEFAULT`"
)


def cuda_ipc(card: Card) -> Sharing:
    kernels = peer_kernels()
    kernel = kernels["peer_copy"]
    image = ensure_built(target_for(card.capability or VOLTA), kernels).images[kernel.unit]
    return CudaIpc(card.number, CopyKernel(image, kernel.symbol, kernel.threads, kernel.constants["CHUNK_BYTES"]))


def check_peers(cards: Sequence[Card], sharing: Callable[[Card], Sharing] = cuda_ipc) -> Iterator[Finding]:
    if len(cards) == 1:
        yield skipped("peer access", "one card")
        return
    pairs = list(permutations(cards, 2))
    speeds: dict[str, float] = {}
    apart: list[tuple[int, int]] = []
    failures = 0
    with closing(_Probes(cards, sharing)) as probes:
        for seed, (sender, receiver) in enumerate(pairs):
            if failures == _MOST_FAILURES:
                yield skipped("peer access", f"the other {len(pairs) - seed} pairs, after {failures} failures")
                break
            try:
                speed = probes.transfer(sender, receiver, seed)
            except FaultError as error:
                failures += 1
                probes.close()  # a context that has hung or faulted would fail the next pair too
                yield _failed_transfer(sender, receiver, error)
                continue
            if speed is None:
                apart.append((sender.number, receiver.number))
            else:
                speeds[f"{sender.number}>{receiver.number}"] = speed / GIGABYTE
    if apart:
        yield warning("peer access", describe_no_access(apart), _NO_ACCESS_REMEDY)
    if not speeds:
        return
    detail = f"GB/s from card to card: {', '.join(f'{pair} {speed:.1f}' for pair, speed in speeds.items())}"
    if slow := [pair for pair, speed in speeds.items() if speed < _SLOW_SHARE * median(speeds.values())]:
        remedy = "Look for a link that is down in `nvidia-smi nvlink -s`, and for its errors in `nvidia-smi nvlink -e`"
        yield warning("peer access", f"{detail}. Far below the rest: {', '.join(slow)}", remedy)
    else:
        yield ok("peer access", detail)


def _failed_transfer(sender: Card, receiver: Card, error: FaultError) -> Finding:
    """The finding for a failed transfer. It tells the same three cases apart as the server does at its start."""
    if isinstance(error, BrokenLink):
        return failed("peer access", f"{sender} cannot write to {receiver}: {error}", _BROKEN_REMEDY)
    if isinstance(error, SharingRefused):
        return warning("peer access", f"the driver does not let {sender} write to {receiver}: {error}", _REFUSED_REMEDY)
    return failed("peer access", f"the trial from {sender} to {receiver} broke off: {error}", OTHER_ERROR_REMEDY)


class _Probes:
    """A probe process for each card, started when it is first needed."""

    def __init__(self, cards: Sequence[Card], sharing: Callable[[Card], Sharing]) -> None:
        self._uuids = list(dict.fromkeys(card.uuid for card in cards))
        self._sharing = sharing
        self._probes: dict[Card, Probe] = {}
        self._handles: dict[Card, bytes] = {}

    def transfer(self, sender: Card, receiver: Card, seed: int) -> float | None:
        """Returns the bytes a second, or None if the driver says that the pair has no peer access."""
        for card in (sender, receiver):
            if card not in self._probes:
                self._probes[card] = Probe()
                self._probes[card].start(self._uuids)
                start = Transfers.start, self._sharing(card), TRANSFER_BYTES
                self._handles[card] = self._probes[card].ask(START_SECONDS, *start)
        sending, receiving = self._probes[sender], self._probes[receiver]
        if not sending.ask(START_SECONDS, Transfers.can_access, receiver.number):
            return None
        handle = self._handles[receiver]
        speed: float = sending.ask(TRANSFER_SECONDS, Transfers.send, handle, seed, on_timeout=BrokenLink)
        receiving.ask(TRANSFER_SECONDS, Transfers.verify, seed, on_timeout=BrokenLink)
        return speed

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1].close()
