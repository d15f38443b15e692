"""A fact far behind the hot ring reaches the answer, and only by way of the host pool."""

import pytest

from tests.plugin.server.harness import serving
from tests.pocket.checks import SMALL_RING, needles
from tests.pocket.pool_damage import PARTS, damage_environment

FLAGS = ("--device", "cpu", "--offload", 0.4, "--max-model-len", "32K", "--chunk", 2048)  # 4K is two chunks
SHORT_DEPTHS = dict(zip(PARTS, (0.2, 0.7), strict=True))
TRIES = [("4K", depth) for depth in SHORT_DEPTHS.values()]


@pytest.fixture(scope="module")
def try_all(request):
    tries = [*TRIES, ("16K", 0.4)] if request.config.getoption("--soak") else TRIES
    return lambda server: [row for length, depth in tries for row in needles(server, length, depth)]


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def first_run(try_all, state_dir):
    with serving("--demo", *FLAGS, "--state-dir", state_dir, env=SMALL_RING) as server:
        return try_all(server), server.metrics(), server.http.get("/v41/status").json()


@pytest.fixture(scope="module")
def restarted(first_run, try_all, state_dir, tmp_path_factory):
    """A second server, which has only the first one's files, and its answers before any damage."""
    environment, cue = damage_environment(tmp_path_factory.mktemp("damage"))
    with serving("--demo", *FLAGS, "--state-dir", state_dir, env=SMALL_RING | environment) as server:
        yield server, cue, try_all(server)


def test_needles_are_found_with_a_small_ring_offload_and_the_drafter(first_run):
    rows, metrics, status = first_run
    assert [row["reply"] for row in rows] == [row["expected"] for row in rows]
    assert all(row["prompt_tokens"] > 0.99 * row["length"] and row["cached_tokens"] < 256 for row in rows)
    assert metrics["v41_kv_misses_total"] > 0
    assert metrics["v41_expert_misses_total"] > 0
    assert sum(request["drafted_tokens"] for request in status["recent_requests"]) > 0


def test_they_are_found_again_from_snapshots_on_disk(restarted, state_dir):
    _, _, rows = restarted
    assert [path.name for path in state_dir.iterdir()] == ["demo"]  # where it cannot evict the real model's
    assert [row["reply"] for row in rows] == [row["expected"] for row in rows]
    assert all(row["cached_tokens"] == row["prompt_tokens"] - 1 for row in rows)


@pytest.mark.parametrize("part", PARTS)
def test_a_needle_is_lost_with_its_rows_in_the_host_pool(restarted, part):
    server, cue, _ = restarted
    cue.write_text(part)
    (row,) = needles(server, "4K", SHORT_DEPTHS[part])
    assert not row["found"]


def test_a_random_checkpoint_finds_none(synth_dir):
    with serving("--model", synth_dir, *FLAGS, env=SMALL_RING) as server:
        (row,) = needles(server, "1K", 0.5)
    assert not row["found"]


def test_four_ranks_find_a_needle():
    with serving("--demo", *FLAGS, "--tp", 4, env=SMALL_RING) as server:
        (row,) = needles(server, 640, 0.1)
    assert row["reply"] == row["expected"]
