"""Ranks on real GPUs, which they share if there are too few. Each size of group is started once."""

import time

import pytest
import torch

from v41.checks.selftest.collectives import MESSAGES, check_rank, eager_problems
from v41.comm.agreement import on_all_ranks
from v41.comm.spawn import run_ranks
from v41.errors import FaultError

pytestmark = pytest.mark.gpu

LAUNCHES_AFTER_THE_FAULT = 1000  # if each waited, they would outlast the ranks' deadline


def skewed_problems(group):
    problems = []
    for late in range(group.world_size):
        time.sleep(0.05 * (group.rank == late))
        problems += eager_problems(group, MESSAGES[late:], seed=late, decoding=True)
    return problems


def check_after_the_last_rank_stops(group):
    on_all_ranks("finish its earlier work", torch.cuda.synchronize)
    group.check()
    group.peer_link.collectives.wait_seconds = 0.5
    if group.rank < group.world_size - 1:
        x = torch.ones((6, 5120), device=group.device)
        with group.decoding():
            for _ in range(1 + LAUNCHES_AFTER_THE_FAULT):
                group.all_reduce(x)
        torch.cuda.synchronize()
    try:
        group.check()
    except FaultError as error:
        return str(error)


def findings_of_rank(group):
    report = check_rank(group)
    if report.problems:
        raise FaultError(str(report))
    return {
        "report": report,
        "capturable": group.capturable,
        "skewed": skewed_problems(group),
        "stopped": check_after_the_last_rank_stops(group),
    }


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request):
    return run_ranks(request.param, "cuda", findings_of_rank, seconds=75)


def test_the_selftest_passes_eagerly_and_in_a_graph(ranks):
    report = ranks[0]["report"]
    print(report)
    assert len(report.gb_per_s) == len(ranks) * (len(ranks) - 1)
    assert all(rank["capturable"] for rank in ranks)


def test_a_late_rank_changes_no_bit(ranks):
    assert [problem for rank in ranks for problem in rank["skewed"]] == []


def test_a_peer_that_stops_fails_the_others_once(ranks):
    *waiting, stopped = ranks
    assert stopped["stopped"] is None
    assert all(f"rank {len(waiting)} did not answer" in rank["stopped"] for rank in waiting)
