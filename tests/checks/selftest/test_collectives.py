"""The collectives' part of `v41 selftest`."""

import json

import pytest
import torch
from typer.testing import CliRunner

from tests.ops.rigs import TorchRig
from v41.checks.selftest import collectives
from v41.checks.selftest import run as checks
from v41.checks.selftest.collectives import Message, Report, eager_problems
from v41.checks.selftest.ops import gpu, table
from v41.cli.main import app
from v41.comm.group import LoopbackGroup
from v41.comm.sharing import BrokenLink, SharingRefused
from v41.errors import FaultError
from v41.ops.reference.backend import ReferenceOps


@pytest.fixture
def selftest(monkeypatch):
    def run(gpus, *arguments, last_ranks_problems=()):
        def run_ranks(world_size, device_type, work):
            return [Report(world_size) for _ in range(world_size - 1)] + [Report(world_size, [*last_ranks_problems])]

        monkeypatch.setattr(gpu, "visible_rigs", lambda: iter([TorchRig(ReferenceOps)] * gpus))
        monkeypatch.setattr(table, "CASES", table.matching(table.QUICK_CASES, "^rms_norm"))
        monkeypatch.setattr("v41.checks.selftest.tower.tower_problems", lambda device, quick: [])
        monkeypatch.setattr(collectives, "run_ranks", run_ranks)
        return CliRunner().invoke(app, ["selftest", "--json", *arguments])

    return run


@pytest.mark.parametrize(
    ("gpus", "arguments", "ranks"),
    [(1, [], None), (2, [], 2), (1, ["--ranks", "4"], 4), (2, ["--ranks", "1"], None), (2, ["--filter", "rms"], None)],
)
def test_how_many_ranks_are_checked(selftest, gpus, arguments, ranks):
    report = json.loads(selftest(gpus, *arguments).stdout)
    assert (report["ok"], report["collectives"] and report["collectives"]["ranks"]) == (True, ranks)


def test_a_problem_on_any_rank_fails_the_command(selftest):
    result = selftest(2, last_ranks_problems=["rank 1 got a wrong sum"])
    assert isinstance(result.exception, FaultError)
    assert not json.loads(result.stdout)["ok"]
    assert "FAILED collectives of 2 ranks\n    rank 1 got a wrong sum" in result.stderr


@pytest.mark.parametrize(
    ("failure", "verdict"),
    [(SharingRefused("no access"), "passed; peer memory is off"), (BrokenLink("the data arrived wrong"), "FAILED")],
)
def test_cards_without_peer_access_pass_and_a_broken_link_does_not(monkeypatch, failure, verdict):
    monkeypatch.setattr(collectives, "DriverLauncher", lambda *arguments: None)
    group = LoopbackGroup(torch.device("cpu"))
    group.nccl, group.peer_link, group.peer_failure = False, None, failure
    report = collectives.check_rank(group)
    assert verdict in str(report) and str(failure) in str(report)
    assert bool(report.problems) == (verdict == "FAILED")


@pytest.mark.parametrize("decoding", [False, True])
def test_a_group_that_hears_nothing_from_its_peer_is_found_out(decoding):
    messages = [Message(False, 2, 8), Message(True, 2, 8)]
    assert len(eager_problems(LoopbackGroup(torch.device("cpu"), 0, 2), messages, 0, decoding)) == 2


def test_the_cards_are_emptied_before_the_ranks_start(monkeypatch):
    steps = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: steps.append("empty"))
    monkeypatch.setattr(collectives, "run_ranks", lambda *arguments: steps.append("start") or [Report(2)])
    collectives.check_collectives(2)
    assert steps == ["empty", "start"]


class ShortOfMemory(ReferenceOps):
    def rms_norm(self, x, norm):
        raise torch.OutOfMemoryError("CUDA out of memory")


def test_a_case_too_large_for_the_card_is_skipped_but_stops_a_server(monkeypatch):
    cases = table.matching(table.QUICK_CASES, "^rms_norm")
    report = checks.selftest(TorchRig(ShortOfMemory), cases)
    assert (report.failed, set(report.skipped.values())) == ({}, {"the card ran out of memory"})
    monkeypatch.setattr(checks, "QUICK_CASES", cases)
    with pytest.raises(FaultError, match="too little free memory"):
        checks.require_quick_cases(TorchRig(ShortOfMemory))
