"""NCCL between real ranks, even on one card."""

import pytest

from tests.comm.as_hosts import pose_as_a_host, posing_environment
from tests.plugin.server.harness import LOG_TAIL, serving
from tests.pocket.checks import SMALL_RING, needles
from v41.checks.selftest.collectives import check_rank
from v41.comm.spawn import run_ranks

pytestmark = pytest.mark.gpu


def report_of_rank(group):
    pose_as_a_host(group)
    return check_rank(group)


def test_the_selftest_passes_over_nccl_and_the_ranks_part():
    reports = run_ranks(2, "cuda", report_of_rank, seconds=75)
    print(reports[0])
    assert [report.problems for report in reports] == [[], []]
    assert reports[0].prefill_sum_ms > 0


@pytest.mark.parametrize(("tp", "peer_comm"), [(4, "1"), (2, "0")], ids=["as on four cards", "without peer memory"])
def test_a_server_on_nccl_finds_a_needle_and_stops_cleanly(tp, peer_comm, tmp_path):
    environment = posing_environment(tmp_path) | SMALL_RING | {"VLLM_V41_PEER_COMM": peer_comm}
    with serving("--demo", "--device", "cuda", "--offload", 0.4, "--tp", tp, env=environment) as server:
        assert f"NCCL on rank {tp - 1}: True" in server.log
        assert "A decode step is one CUDA graph" in server.log
        assert ("collectives use peer memory" in server.log) == (peer_comm == "1")
        assert all(row["found"] for row in needles(server, "4K", 0.3))
        server.process.terminate()
        assert (server.wait_for_exit(), server.leftovers()) == (0, []), server.log[-LOG_TAIL:]
        assert "Traceback" not in server.log, server.log[-LOG_TAIL:]
