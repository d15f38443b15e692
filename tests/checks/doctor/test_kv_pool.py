"""Doctor pins a shared pool as a start does."""

from functools import partial

from tests.checks.doctor.fake_copies import FakeCopies
from v41.checks.doctor.findings import Status
from v41.checks.doctor.kv_pool import check_kv_pool

CARDS = ["GPU-0", "GPU-1", "GPU-2"]


def test_the_ranks_pin_one_pool_in_turn_and_a_refusal_names_its_rank():
    assert check_kv_pool(CARDS, 4096, FakeCopies).status == Status.OK
    refused = check_kv_pool(CARDS, 4096, partial(FakeCopies, fault="pool after 2"))
    assert refused.status == Status.FAILED
    assert "rank 2 cannot pin" in refused.detail
    assert "--cache-ram" in refused.remedy


def test_a_pool_larger_than_the_free_ram_is_not_tried():
    assert check_kv_pool(CARDS, 1 << 50, FakeCopies).status == Status.SKIPPED
