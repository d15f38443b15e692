"""Ranks as threads of the test's own process, which start in no time."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch

from v41.comm.group import LoopbackGroup

TIMEOUT_SECONDS = 300


class ThreadGroup(LoopbackGroup):
    def __init__(self, rank, messages, barrier):
        super().__init__(torch.device("cpu"), rank, len(messages))
        self._messages, self._barrier = messages, barrier

    def all_reduce(self, x):
        return x.copy_(self._exchange(x).sum(0))

    def _all_gather(self, x, out):
        out.copy_(self._exchange(x))

    def _exchange(self, x):
        self._messages[self.rank] = x
        self._barrier.wait()
        joined = torch.stack(self._messages)
        self._barrier.wait()
        return joined


def on_ranks(world_size, work):
    """Each rank's `work(group)`."""
    messages, barrier = [None] * world_size, Barrier(world_size, timeout=TIMEOUT_SECONDS)

    def run(rank):
        try:
            return work(ThreadGroup(rank, messages, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run, range(world_size)))
