"""An all-gather of a few integers through shared memory. It takes microseconds, where gloo takes hundreds."""

import mmap
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from v41.comm.agreement import AgreedFailure, on_all_ranks
from v41.errors import FaultError
from v41.memory.host_buffer import shared_pool

MOST_VALUES = 126  # enough for the tokens and the drafts of eight sequences

_TURN, _COUNT, _VALUES = range(3)  # the layout of one rank's message, in int64 words
_NOTICE_WORDS = _VALUES + MOST_VALUES  # whole cache lines
_SIDES = 2  # double buffering: a rank can be at most one turn ahead of another
_SPIN_SECONDS = 0.02  # ranks on GPUs arrive together. Where cores are scarce we do not spin, as the late one needs ours
_NAP_SECONDS = 1e-4
_LONGEST_NAP_SECONDS = 0.01
_NAP_SHARE_OF_WAIT = 0.02


class Board:
    """The shared memory in which each rank posts its message. All ranks must construct it together.

    A message's turn number is written last, and x86-64 keeps stores in order, so no lock is needed.
    """

    def __init__(self, rank: int, world_size: int, spin: bool, timeout_seconds: float) -> None:
        self._rank = rank
        self._spin_seconds = _SPIN_SECONDS if spin else 0
        self._timeout_seconds = timeout_seconds
        self._turn = 0
        shape = (_SIDES, world_size, _NOTICE_WORDS)
        self._sides = list(np.frombuffer(_shared(rank, np.zeros(shape, np.int64).nbytes), np.int64).reshape(shape))

    def exchange(self, values: Sequence[int]) -> list[list[int]]:
        if len(values) > MOST_VALUES:
            raise ValueError(f"a rank can show {MOST_VALUES} values, not {len(values)}")
        self._turn += 1
        side = self._sides[self._turn % _SIDES]
        side[self._rank, _COUNT : _VALUES + len(values)] = (len(values), *values)
        side[self._rank, _TURN] = self._turn
        self._wait_for_all(side[:, _TURN])
        counts = side[:, _COUNT].tolist()
        longest = side[:, _VALUES : _VALUES + max(counts)].tolist()
        return [shown[:count] for shown, count in zip(longest, counts, strict=True)]

    def _wait_for_all(self, turns: np.ndarray) -> None:
        began = time.monotonic()
        while min(seen := turns.tolist()) < self._turn:
            waited = time.monotonic() - began
            if waited < self._spin_seconds:
                os.sched_yield()
            elif waited < self._timeout_seconds:
                time.sleep(min(max(_NAP_SHARE_OF_WAIT * waited, _NAP_SECONDS), _LONGEST_NAP_SECONDS))
            else:
                late = seen.index(min(seen))
                raise FaultError(f"rank {self._rank} waited {self._timeout_seconds:g} s for rank {late}")


def _shared(rank: int, nbytes: int) -> mmap.mmap:
    mappings = []

    def open_mapping(path: Path) -> None:
        with path.open("r+b") as file:
            mappings.append(mmap.mmap(file.fileno(), nbytes))

    try:
        with ExitStack() as owner:
            path, *_ = on_all_ranks(
                "make shared memory", lambda: owner.enter_context(shared_pool(nbytes)) if rank == 0 else Path()
            )
            on_all_ranks("map rank 0's shared memory", lambda: open_mapping(path))
    except AgreedFailure as failure:
        raise FaultError(str(failure)) from None
    return mappings[0]
