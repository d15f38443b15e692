"""The ranks' exchange of integers in shared memory."""

import random
import time

import pytest

from v41.comm.board import MOST_VALUES, Board
from v41.comm.spawn import run_ranks
from v41.errors import FaultError

RANKS = 3
TURNS = 300


def values_of(rank, turn):
    draw = random.Random(RANKS * turn + rank)
    return [draw.randrange(-(2**63), 2**63) for _ in range(draw.randrange(MOST_VALUES + 1))]


def findings_of_rank(group):
    pauses, wrong = random.Random(group.rank), 0
    for turn in range(TURNS):
        if pauses.random() < 0.1:
            time.sleep(0.001)
        wrong += group.exchange(values_of(group.rank, turn)) != [values_of(rank, turn) for rank in range(RANKS)]
    with pytest.raises(ValueError, match=f"{MOST_VALUES} values"):
        group.exchange([0] * (MOST_VALUES + 1))

    impatient = Board(group.rank, RANKS, spin=True, timeout_seconds=0.05)
    if group.rank != 1:
        with pytest.raises(FaultError, match=rf"rank {group.rank} waited 0\.05 s for rank [^{group.rank}]"):
            impatient.exchange([])
    return wrong


def test_each_turn_shows_every_ranks_own_values_and_a_wait_is_bounded():
    assert run_ranks(RANKS, "cpu", findings_of_rank) == [0] * RANKS
