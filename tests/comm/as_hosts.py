"""NCCL between ranks that share a card. It refuses that within a host, so each rank poses as a host of its own.

They then talk through sockets on loopback: all of v41's and torch's code for NCCL runs, though not NCCL's for NVLink.
"""

import os
from datetime import timedelta
from pathlib import Path

import torch

from v41.comm import nccl
from v41.comm.group import ProcessGroup

_NAME = "v41_test_as_hosts"
_SOCKETS_ONLY = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_DEBUG": "WARN",
}


def pose_as_a_host(group):
    """Makes NCCL take this rank for a host of its own, if ranks share a card."""
    if group.world_size > torch.cuda.device_count():
        os.environ.update(_SOCKETS_ONLY, NCCL_HOSTID=f"rank-{group.rank}")
        nccl.TIMEOUT = timedelta(seconds=60)
        group.use_nccl()


def posing_environment(folder):
    """Installs this module in `folder` as a vLLM plugin, and returns the environment for a server to load it."""
    (info := folder / f"{_NAME}-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {_NAME}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{_NAME} = {_NAME}:plant\n")
    (folder / f"{_NAME}.py").write_text(Path(__file__).read_text())
    return {
        "PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])]),
        "VLLM_PLUGINS": _NAME,
    }


def plant():
    join = ProcessGroup.__init__

    def join_as_a_host(group, *arguments, **options):
        join(group, *arguments, **options)
        pose_as_a_host(group)
        print(f"NCCL on rank {group.rank}: {group.nccl}", flush=True)

    ProcessGroup.__init__ = join_as_a_host
