"""Stand-ins for a GPU."""

from collections import Counter

import torch

from v41.checks.selftest.ops.rig import Rig
from v41.ops.cuda.backend import CudaOps


class HostRig(Rig):
    """A rig on the CPU. A graph's replay is just another call, and always takes a millisecond."""

    card = "no card"
    code = "host code"
    cache_bytes = 1 << 20
    REPLAY_SECONDS = 1e-3

    def capture(self, run):
        return run

    def seconds(self, replay, samples):
        replay()
        return [self.REPLAY_SECONDS] * samples

    def free_bytes(self):
        return 1 << 30

    def still_works(self):
        return True


class KernelRig(HostRig):
    """The cuda backend on the shim, or in a dry run."""

    def __init__(self, launcher):
        self.launcher = launcher
        self.device = launcher.device
        self.launched = launcher.launched

    def ops(self, geometry, workspace):
        return CudaOps(geometry, self.launcher, workspace, tiling=self.tiling)


class TorchRig(HostRig):
    """A subclass of the reference backend, with whatever fault a test has planted in it."""

    device = torch.device("cpu")

    def __init__(self, backend):
        self.backend = backend
        self.launched = Counter()

    def ops(self, geometry, workspace):
        ops = self.backend(geometry, self.device)
        ops.workspace = workspace
        return ops
