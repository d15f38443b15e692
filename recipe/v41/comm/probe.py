"""Proves that each GPU can write to each other one that the driver lets it reach.

Broken peer access can hang a kernel or a driver call, and a hung context cannot be recovered. So the transfers run in a
child of each rank, which can be killed, and the ranks themselves only talk over gloo.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from itertools import permutations
from multiprocessing import Pipe
from typing import Any

from v41.comm import probe_child
from v41.comm.agreement import on_all_ranks
from v41.comm.probe_child import Transfers
from v41.comm.sharing import LINK_FAILURES, BrokenLink, Sharing, SharingRefused
from v41.errors import FaultError

START_SECONDS = 120.0
TRANSFER_SECONDS = 40.0
"""The timeout of each single transfer, so that neither a slow start nor many pairs look like a hang."""
TRANSFER_BYTES = 16 << 20
_REAP_SECONDS = 5

Speeds = dict[tuple[int, int], float]
"""Bytes a second, by sender and receiver."""


def prove_pairs(sharing: Sharing, rank: int, world_size: int) -> Speeds:
    """Tests and times each pair of ranks. All raise one of LINK_FAILURES, or AgreedFailure after any other error."""
    cards = on_all_ranks("name its card", lambda: sharing.device_index)
    access = on_all_ranks("ask for peer access", lambda: [sharing.can_access(card) for card in cards], LINK_FAILURES)
    pairs = list(permutations(range(world_size), 2))
    joined = [(sender, receiver) for sender, receiver in pairs if access[sender][receiver]]
    # Even where the mailboxes cannot be had, NCCL will use the pairs that have access.
    speeds = _time_transfers(sharing, rank, joined) if joined else {}
    if apart := [(cards[sender], cards[receiver]) for sender, receiver in pairs if not access[sender][receiver]]:
        raise SharingRefused(describe_no_access(apart))
    return speeds


def describe_no_access(cards: Iterable[tuple[int, int]]) -> str:
    """Names each pair of cards once, whichever way round and however often it is given."""
    pairs = sorted({(min(pair), max(pair)) for pair in cards})
    return f"the driver allows no peer access between the GPUs {', '.join(f'{low}-{high}' for low, high in pairs)}"


def _time_transfers(sharing: Sharing, rank: int, pairs: Sequence[tuple[int, int]]) -> Speeds:
    """Times one pair at a time, so that a failure points to one link. Stops at the first failure."""

    def share_memory() -> Any:
        probe.start()
        return probe.ask(START_SECONDS, Transfers.start, sharing, TRANSFER_BYTES)

    def on_one_rank(asked: int, action: str, *request: Any) -> Any:
        def step() -> Any:
            return probe.ask(TRANSFER_SECONDS, *request, on_timeout=BrokenLink) if rank == asked else None

        return on_all_ranks(action, step, LINK_FAILURES)[asked]

    with closing(Probe()) as probe:
        handles = on_all_ranks("share its memory", share_memory, LINK_FAILURES)
        speeds = {}
        for seed, (sender, receiver) in enumerate(pairs):
            action = f"write to rank {receiver}"
            speeds[sender, receiver] = on_one_rank(sender, action, Transfers.send, handles[receiver], seed)
            on_one_rank(receiver, f"read what rank {sender} wrote", Transfers.verify, seed)
        return speeds


class Probe:
    """A child that answers requests in turn. A request is a function of the child's `Transfers`, and its arguments.

    It uses subprocess because a rank is a daemonic process, to which multiprocessing denies children.
    """

    def __init__(self) -> None:
        self._pipe, self._childs_end = Pipe()
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, cards: Sequence[str] | None = None) -> None:
        """Starts the child. It sees `cards`, in that order, or else the same cards as this process."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if cards is not None:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        with self._childs_end as end:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", probe_child.__name__, str(end.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[end.fileno()],
            )

    def tell(self, request: Callable[..., Any], *arguments: object) -> None:
        with suppress(ConnectionError):  # `answer` reports a dead child
            self._pipe.send((request, arguments))

    def has_answered(self, seconds: float) -> bool:
        return self._pipe.poll(seconds)

    def answer(self, seconds: float, since: float | None = None, on_timeout: type[FaultError] = FaultError) -> Any:
        """The child's reply. The timeout of `seconds` runs from the monotonic time `since`, or from now."""
        try:
            if not self.has_answered(seconds if since is None else max(since + seconds - time.monotonic(), 0)):
                raise on_timeout(f"its probe had not answered after {seconds:g} s")
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise FaultError(f"its probe died{self._how_it_died()}") from None
        if failure is not None:
            raise failure
        return result

    def ask(
        self, seconds: float, request: Callable[..., Any], *arguments: object, on_timeout: type[FaultError] = FaultError
    ) -> Any:
        self.tell(request, *arguments)
        return self.answer(seconds, on_timeout=on_timeout)

    def close(self) -> None:
        self._pipe.close()
        if self._child is not None:
            self._child.kill()
            with suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may outlast any wait
                self._child.wait(_REAP_SECONDS)

    def _how_it_died(self) -> str:
        assert self._child is not None
        try:
            status = self._child.wait(_REAP_SECONDS)
        except subprocess.TimeoutExpired:
            return ""
        return f" with status {status}" if status >= 0 else f" of signal {-status} ({signal.strsignal(-status)})"
