import threading

import pytest
import torch

from v41.comm import group as groups
from v41.errors import FaultError


def test_a_first_collective_that_hangs_is_a_fault(tmp_path, monkeypatch):
    group = groups.ProcessGroup(f"file://{tmp_path}/rendezvous", 0, 1, torch.device("cpu"), nccl=False)
    released = threading.Event()
    try:
        group.connect()
        monkeypatch.setattr(groups, "CONNECT_SECONDS", 0.05)
        monkeypatch.setattr(group, "_first_collectives", released.wait)
        with pytest.raises(FaultError, match="NCCL_P2P_DISABLE=1"):
            group.connect()
    finally:
        released.set()
        group.close()
