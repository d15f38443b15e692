import gc
import os
import threading
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from v41.comm import group as groups
from v41.errors import FaultError


@pytest.fixture(scope="module", autouse=True)
def no_group_is_left_for_a_later_fork():
    """The caught errors keep their groups alive in cycles, and a fork that freed one would hang."""
    yield
    gc.collect()


@pytest.fixture
def group(tmp_path):
    group = groups.ProcessGroup(f"file://{tmp_path}/rendezvous", 0, 1, torch.device("cpu"), nccl=False)
    group.connect()
    yield group
    group.close()


def test_a_first_collective_that_hangs_is_a_fault(group, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(groups, "CONNECT_SECONDS", 0.05)
    monkeypatch.setattr(group, "_first_collectives", released.wait)
    try:
        with pytest.raises(FaultError, match="NCCL_P2P_DISABLE=1"):
            group.connect()
    finally:
        released.set()


@pytest.mark.parametrize(("collective", "name"), [("all_reduce", "sum"), ("all_gather_into_tensor", "gather")])
def test_a_link_that_spoils_only_long_messages_is_found_at_start(group, monkeypatch, collective, name):
    sound = getattr(dist, collective)

    def faulty(result, *arguments, **options):
        sound(result, *arguments, **options)
        result[1 << 20 :] = 0

    monkeypatch.setattr(dist, collective, faulty)
    with pytest.raises(FaultError, match=f"a {name} of 8,388,608 bytes came out wrong.*NCCL_P2P_DISABLE=1"):
        group.connect()


@pytest.mark.parametrize(
    ("collective", "name"), [("all_to_all_single", "an all-to-all"), ("reduce_scatter_tensor", "a reduce-scatter")]
)
def test_so_is_one_that_spoils_a_sharded_chunks(group, monkeypatch, collective, name):
    sound = getattr(dist, collective)

    def faulty(result, *arguments, **options):
        sound(result, *arguments, **options).wait()
        return SimpleNamespace(wait=result[1 << 20 :].zero_)

    monkeypatch.setattr(dist, collective, faulty)
    with pytest.raises(FaultError, match=f"{name} of 8,388,608 bytes came out wrong.*VLLM_V41_SHARD_TOKENS=0"):
        group.connect_for_sharding()


def test_nccls_own_words_reach_the_user(group):
    error = dist.DistBackendError("NCCL error in: NCCLUtils.cpp:94\nLast error:\nNo space left on device")
    with patch.object(dist, "all_reduce", side_effect=error), pytest.raises(FaultError, match=r"left on device\. If"):
        group.connect()


def test_nccl_allocates_for_rings_alone_and_keeps_the_users_settings(group):
    with patch.dict(os.environ, {"NCCL_RAS_ENABLE": "1"}, clear=True), patch.object(dist, "new_group") as new_group:
        group.use_nccl()
        assert dict(os.environ) == {
            "NCCL_ALGO": "Ring",
            "NCCL_GRAPH_REGISTER": "0",
            "NCCL_RAS_ENABLE": "1",
            "NCCL_MAX_NCHANNELS": "6",
            "NCCL_MAX_P2P_NCHANNELS": "2",
            "TORCH_NCCL_HIGH_PRIORITY": "1",
        }
    assert (new_group.call_args.kwargs["backend"], group.capturable) == ("nccl", True)
