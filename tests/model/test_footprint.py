"""The release's passes, walked on tensors without memory: every launch is checked, at full size."""

import pytest

from tests.checkpoint.release import write_release
from v41.checkpoint.files import open_checkpoint
from v41.engine.backend import GIB, check_fit
from v41.engine.footprint import gpu_footprint
from v41.errors import InputError

V100_BYTES = int(31.7 * GIB)
ROUTED_EXPERT_BYTES = 59_454_259_200 + 49_049_763_840 + 23_569_367_040


@pytest.fixture(scope="module")
def release(test_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    write_release(test_data, folder, "B")
    return open_checkpoint(folder)


def test_four_v100s_cannot_hold_every_expert(release):
    footprint = gpu_footprint(release, 3, 4, max_model_len=1_048_576, chunk=16_384)
    assert footprint["routed experts"] == ROUTED_EXPERT_BYTES // 4
    with pytest.raises(InputError, match=r"does not fit.*routed experts 30\.75 GiB.*has 31\.7 GiB free"):
        check_fit(footprint, V100_BYTES, 4)


def test_eight_can(release):
    footprint = gpu_footprint(release, 0, 8, max_model_len=524_288, chunk=8192)
    assert footprint["KV"] > 3200 * 524_288
    check_fit(footprint, V100_BYTES, 8)
