"""Three processes over gloo, with the kernels on the shim. They are started once, and the tests read their findings."""

import logging
import os
import random
import time
from contextlib import nullcontext
from functools import partial
from logging.handlers import BufferingHandler
from unittest.mock import patch

import psutil
import pytest
import torch

from tests.comm import fakes
from tests.shim.compiler import load_unit
from tests.shim.launcher import ShimLauncher
from v41.checks.selftest.collectives import Message, eager_problems
from v41.comm import peer_link, probe
from v41.comm.peer import PeerCollectives, peer_kernels
from v41.comm.spawn import run_ranks
from v41.errors import FaultError
from v41.ops.toolchain.sources import kernels_by_unit

RANKS = 3
FAULTY_RANK = 1
MESSAGES = (
    Message(False, 6, 512),
    Message(True, 1, 1, torch.float16),
    Message(True, 5, 1237, torch.float16),
    Message(False, 1, 3),
    Message(True, 3, 1024),
    Message(False, 0, 8),
    Message(False, 3, 343),
    Message(True, 6, 12, torch.float16),
    Message(True, 3, 345),
)
MAX_BYTES = max(message.nbytes for message in MESSAGES)
# By name: the faulty rank's means of sharing, and the reason that all ranks give.
REFUSALS = {
    "no IPC": (fakes.NoSharing, "rank 1 could not share its memory: not supported"),
    "no access": (
        partial(fakes.FileSharing, out_of_reach=[2]),
        "the driver allows no peer access between the GPUs 1-2",
    ),
    "refused": (fakes.Refusing, "rank 1 could not write to rank 0: too many peers"),
    "refused later": (
        partial(fakes.OnlyInTheRank, faulty=fakes.Refusing),
        "rank 1 could not open its peers' mailboxes: too many peers",
    ),
}
BROKEN_LINKS = {
    "wrong data": (fakes.LosingWrites, "rank 0 could not read what rank 1 wrote: the data arrived wrong"),
    "wrong data beside no access": (
        partial(fakes.LosingWrites, out_of_reach=[0]),
        "rank 2 could not read what rank 1 wrote: the data arrived wrong",
    ),
    "silence": (fakes.Hanging, "its probe had not answered after 2 s"),
    "silence later": (
        partial(fakes.OnlyInTheRank, faulty=fakes.LosingWrites),
        "rank 0 could not complete a trial collective: rank 0 waited 0.5 s in a peer collective",
    ),
}
FAULTS = REFUSALS | BROKEN_LINKS
OUR_ERRORS = {
    "crash": (fakes.Crashing, "rank 1 could not write to rank 0: its probe died with status 1"),
    "in the probe": (fakes.Buggy, "rank 1 could not write to rank 0: KeyError: 'a slip'"),
    "in the trial": (fakes.FileSharing, "rank 1 could not complete a trial collective: RuntimeError: no pool"),
}
SHORT_TRIAL = peer_link, "TRIAL_WAIT_SECONDS", 0.5
SHORT_WAITS = {"silence": (probe, "TRANSFER_SECONDS", 2), "silence later": SHORT_TRIAL, "in the trial": SHORT_TRIAL}


def nccl_setting_at_connect(group, launcher, folder, fault):
    """The value of NCCL_P2P_DISABLE at each connect, in a group that pretends to be on NCCL."""
    sharing = ((FAULTS | OUR_ERRORS)[fault][0] if group.rank == FAULTY_RANK else fakes.FileSharing)(folder)
    sharing.device_index, group.peer_failure, seen = group.rank, None, []
    with (
        patch.object(*SHORT_WAITS[fault]) if fault in SHORT_WAITS else nullcontext(),
        patch.multiple(group, nccl=True, connect=lambda: seen.append(os.environ.get("NCCL_P2P_DISABLE"))),
        patch.dict(os.environ),
    ):
        os.environ.pop("NCCL_P2P_DISABLE", None)
        group.use_peer_memory(launcher, MAX_BYTES, sharing)
    return seen


def fall_back(group, launcher, folder, fault):
    setting = nccl_setting_at_connect(group, launcher, folder, fault)
    before = launcher.launched.total()
    with group.decoding():
        total = group.all_reduce(torch.tensor([group.rank + 1.0])).item()
    group.check()
    left_behind = len(fakes.MAPPINGS), len(psutil.Process().children())
    reason = group.peer_failure and str(group.peer_failure)
    return reason, (total, launcher.launched.total() - before, group.capturable), left_behind, setting


def end_of_the_start(group, launcher, folder, error):
    """How a start fails if the faulty rank never joins the trial's gather, so that its link seems to hang."""
    failing = patch.object(PeerCollectives, "gather_columns", side_effect=RuntimeError("no pool\nadvice"))
    try:
        with failing if group.rank == FAULTY_RANK else nullcontext():
            nccl_setting_at_connect(group, launcher, folder, error)
    except FaultError as failure:
        return str(failure), group.peer_failure, psutil.Process().children()


def skewed_problems(group):
    pauses, problems = random.Random(group.rank), []
    for seed in range(3):
        messages = random.Random(seed).sample(MESSAGES, len(MESSAGES))
        time.sleep(pauses.uniform(0, 0.02))
        problems += eager_problems(group, messages, seed, decoding=True)
    return problems


def between_guards(group):
    """Operands that start off any 16-byte boundary."""
    summed, joined = torch.full((9,), -1.0), torch.full((2 + 2 * RANKS * 8,), -1.0, dtype=torch.float16)
    summed[1:-1] = group.rank
    group.peer_link.collectives.all_reduce(summed[1:-1])
    x = torch.full((17,), group.rank, dtype=torch.float16)[1:].view(2, 8)
    group.peer_link.collectives.gather_columns(x, joined[1:-1].view(2, RANKS, 8))
    return summed.tolist(), joined.tolist()


def check_after_a_peer_stops(group):
    group.check()
    group.peer_link.collectives.wait_seconds = 0.05
    if group.rank != FAULTY_RANK:
        with group.decoding():
            group.all_reduce(torch.ones(4))
    try:
        group.check()
    except FaultError as error:
        return str(error)


def all_to_all_with(group, free_mib):
    """Whether a pretended NCCL's own all-to-all ran, whether that was logged, and two results that overlapped."""
    free = (free_mib if group.rank == FAULTY_RANK else 4096) << 20
    with (
        patch.multiple(group, nccl=True, _unwanted=None),
        patch("v41.comm.group.free_shared_bytes", return_value=free),
        patch("v41.comm.group._TRIAL_VALUES", (1, 5)),
        patch("v41.comm.group.logger") as logger,
        patch.object(torch.distributed, "all_to_all_single", wraps=torch.distributed.all_to_all_single) as own,
    ):
        group.connect_for_sharding()
        sent = [(torch.arange(RANKS) + 10.0 * group.rank).repeat_interleave(rows).view(-1, 2) for rows in (2, 8)]
        received = [torch.empty_like(x) for x in sent]
        for wait in list(map(group.start_all_to_all, sent, received)):
            wait()
    return own.called, logger.warning.called, [x.flatten().tolist() for x in received]


def findings_of_rank(folder, group):
    log, launcher = BufferingHandler(100), ShimLauncher(peer_kernels())
    logging.getLogger("v41").addHandler(log)
    logging.getLogger("v41").setLevel(logging.INFO)
    probe.TRANSFER_BYTES, peer_link.TRIAL_WAIT_SECONDS = 8192, 20
    load_unit(*kernels_by_unit(launcher.kernels).popitem())  # compiles, before the short waits

    findings = {"plain": eager_problems(group, MESSAGES[:5], 0, decoding=False)}
    findings |= {f"{free} MiB": all_to_all_with(group, free) for free in (399, 400)}
    findings |= {fault: fall_back(group, launcher, folder, fault) for fault in FAULTS}
    findings |= {error: end_of_the_start(group, launcher, folder, error) for error in OUR_ERRORS}

    group.use_peer_memory(launcher, MAX_BYTES, fakes.FileSharing(folder))
    findings["linked"] = group.capturable, psutil.Process().children(), sorted(group.peer_link.speeds)
    launcher.launched.clear()
    findings["prefill"] = eager_problems(group, MESSAGES[:5], 0, decoding=False), launcher.launched.total()
    findings["decode"] = skewed_problems(group), launcher.launched.total()
    findings["guards"] = between_guards(group)
    findings["stopped"] = check_after_a_peer_stops(group)
    return findings | {"log": [(record.levelname, record.getMessage()) for record in log.buffer]}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(RANKS, "cpu", partial(findings_of_rank, tmp_path_factory.mktemp("shared")))


def of_all(ranks, finding):
    """A finding on which the ranks must agree."""
    assert all(rank[finding] == ranks[0][finding] for rank in ranks)
    return ranks[0][finding]


def test_collectives_work_straight_after_joining(ranks):
    assert of_all(ranks, "plain") == []


@pytest.mark.parametrize(("free", "has_room"), [("399 MiB", False), ("400 MiB", True)])
def test_gathers_stand_in_for_an_all_to_all_that_shared_memory_might_not_hold(ranks, free, has_room):
    for rank, findings in enumerate(ranks):
        parts = [[10 * sender + rank for sender in range(RANKS) for _ in range(values)] for values in (2, 8)]
        assert findings[free] == (has_room, rank == 0 and not has_room, parts)


def test_each_ordered_pair_is_proved_and_logged(ranks):
    assert of_all(ranks, "linked") == (True, [], [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)])
    level, message = ranks[0]["log"][-1]
    assert (level, message.count(">")) == ("INFO", 6)


def test_decode_gives_the_bits_of_rank_order_in_one_launch_each(ranks):
    assert of_all(ranks, "decode") == ([], 3 * sum(message.nbytes > 0 for message in MESSAGES))


def test_prefill_stays_off_peer_memory(ranks):
    assert of_all(ranks, "prefill") == ([], 0)


def test_unaligned_operands_keep_their_neighbours(ranks):
    row = [0] * 8 + [1] * 8 + [2] * 8
    assert of_all(ranks, "guards") == ([-1, *[3] * 7, -1], [-1, *row, *row, -1])


def test_a_peer_that_stops_fails_the_others(ranks):
    for rank in (0, 2):
        assert ranks[rank]["stopped"].startswith(f"rank {rank} waited 0.05 s in a peer collective")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_keeps_all_off_peer_memory(ranks, fault):
    reason, decode, left_behind, _ = of_all(ranks, fault)
    assert FAULTS[fault][1] in reason
    assert (decode, left_behind) == ((6.0, 0, False), (0, 0))
    assert any(level == "WARNING" and reason in message for level, message in ranks[0]["log"])
    assert ranks[2]["log"] == []


@pytest.mark.parametrize("fault", FAULTS)
def test_nccl_gives_up_its_own_peer_access_only_after_a_hang_or_wrong_data(ranks, fault):
    assert of_all(ranks, fault)[-1] == ["1" if fault in BROKEN_LINKS else None]


@pytest.mark.parametrize("error", OUR_ERRORS)
def test_an_error_of_ours_ends_the_start_on_all_ranks_with_its_cause(ranks, error):
    message, peer_failure, children = of_all(ranks, error)
    assert message.startswith(f"{OUR_ERRORS[error][1]}. This does not show that a link is bad")
    assert (peer_failure, children) == (None, [])


def test_the_rank_that_has_an_error_of_ours_logs_it(ranks):
    assert ranks[FAULTY_RANK]["log"] == [("ERROR", "Rank 1 failed.")]
