"""The pocket model on the cuda backend, at full length and with new values each time."""

import secrets
import subprocess
import sys

import pytest

from tests.plugin.server.harness import serving
from tests.pocket.checks import SMALL_RING, needles, validate
from v41.checkpoint.files import open_checkpoint

pytestmark = pytest.mark.gpu

FLAGS = ("--demo", "--device", "cuda", "--offload", 0.4)


def missed(rows):
    return [row for row in rows if not row["found"]]


def test_needles_are_found_up_to_500k_and_tools_are_called():
    with serving(*FLAGS, "--tp", 1) as server:
        rows = needles(server, "32K,128K,500K", "0,0.25,0.5,0.75,1", seed=secrets.randbelow(10**9))
        assert validate(server, "tools")["failures"] == []
    assert (len(rows), missed(rows)) == (15, [])


@pytest.mark.parametrize("tp", [2, 4])
def test_several_ranks_find_needles_behind_a_small_ring_and_call_tools(tp):
    with serving(*FLAGS, "--tp", tp, env=SMALL_RING) as server:
        assert missed(needles(server, "4K,16K", 0.3, seed=secrets.randbelow(10**9))) == []
        assert validate(server, "tools", "--calls", 2)["failures"] == []


def test_a_short_training_run_writes_a_checkpoint(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "training", tmp_path, "--steps", "10", "--rows", "2", "--workers", "2"]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    assert open_checkpoint(tmp_path).geometry.context_length == 524_288
