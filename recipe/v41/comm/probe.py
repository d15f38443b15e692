"""Proves that each GPU can write to each other one.

Broken peer access can hang a kernel or a driver call, and a hung context cannot be recovered. So the transfers run in a
child of each rank, which can be killed, and the ranks themselves only talk over gloo.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import permutations
from multiprocessing import Pipe
from typing import Any

from v41.comm import probe_child
from v41.comm.agreement import AgreedFailure, on_all_ranks
from v41.comm.probe_child import Transfers
from v41.comm.sharing import Sharing
from v41.errors import FaultError

PROBE_SECONDS = 40.0
"""For the whole proof, including the children's start."""
TRANSFER_BYTES = 16 << 20
_REAP_SECONDS = 5

Speeds = dict[tuple[int, int], float]
"""Bytes a second, by sender and receiver."""


class NothingShared(AgreedFailure):
    """The proof ended before it had tried a link, as when a card admits no second process."""


def prove_pairs(sharing: Sharing, rank: int, world_size: int) -> Speeds:
    """One pair at a time, so that a failure has one suspect. Raises AgreedFailure at the first."""
    on_all_ranks("begin", lambda: None)  # so that all deadlines fall together
    probe, began = Probe(), time.monotonic()

    def ask(method: Callable[..., Any], *arguments: object) -> Any:
        probe.tell(method, *arguments)
        return probe.answer(PROBE_SECONDS, began)

    def share_memory() -> Any:
        probe.start()
        return ask(Transfers.start, sharing, TRANSFER_BYTES)

    def on_one_rank(asked: int, action: str, method: Callable[..., Any], *arguments: object) -> Any:
        return on_all_ranks(action, lambda: ask(method, *arguments) if rank == asked else None)[asked]

    try:
        try:
            handles = on_all_ranks("share its memory", share_memory)
        except AgreedFailure as failure:
            raise NothingShared(*failure.args) from None
        speeds = {}
        for seed, (sender, receiver) in enumerate(permutations(range(world_size), 2)):
            action = f"write to rank {receiver}"
            speeds[sender, receiver] = on_one_rank(sender, action, Transfers.send, handles[receiver], seed)
            on_one_rank(receiver, f"read what rank {sender} wrote", Transfers.verify, seed)
        return speeds
    finally:
        probe.close()


class Probe:
    """A child that answers requests in turn. A request is a function of the child's `Transfers`, and its arguments.

    It uses subprocess because a rank is a daemonic process, to which multiprocessing denies children.
    """

    def __init__(self) -> None:
        self._pipe, self._childs_end = Pipe()
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, cards: Sequence[str] | None = None) -> None:
        """The child sees these cards, in this order, or else the same as this process."""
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
        with suppress(ConnectionError):  # which `answer` reports
            self._pipe.send((request, arguments))

    def has_answered(self, seconds: float) -> bool:
        return self._pipe.poll(seconds)

    def answer(self, seconds: float, since: float | None = None) -> Any:
        """Waits until `seconds` after the monotonic time `since`, or after now."""
        try:
            if not self.has_answered(seconds if since is None else max(since + seconds - time.monotonic(), 0)):
                raise FaultError(f"its probe had not answered after {seconds:g} s")
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise FaultError("its probe died") from None
        if failure is not None:
            raise FaultError(failure)
        return result

    def close(self) -> None:
        self._pipe.close()
        if self._child is not None:
            self._child.kill()
            with suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may outlast any wait
                self._child.wait(_REAP_SECONDS)
