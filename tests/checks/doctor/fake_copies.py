"""Cards' copies from the host, for probes to import: so no torch. They move the clock instead of taking time."""

import os
import signal
import time
from pathlib import Path

from v41.checks.doctor.host_copies import LOCKED_BYTES, HostCopies
from v41.errors import FaultError


class FakeCopies(HostCopies):
    def __init__(self, gb_per_s=6.0, fault=None, busy_file=None):
        self.gb_per_s, self.fault, self.busy_file = gb_per_s, fault, busy_file

    def start_cuda(self):
        if self.fault == "hang":
            signal.pause()
        if self.fault == "crash":
            os._exit(1)
        if self.fault == "start":
            raise FaultError("cuInit failed with CUDA_ERROR_UNKNOWN")

    def lock_memory(self):
        if self.fault == "lock":
            raise FaultError("cuMemHostRegister failed with CUDA_ERROR_OUT_OF_MEMORY")
        self.now, self.copies = 0.0, 0
        time.monotonic = lambda: self.now

    def pin_pool(self, path, nbytes):
        """Counts the call in the pool's first byte. Two probes that pinned at once would write the same count."""
        with path.open("r+b", buffering=0) as pool:
            (earlier,) = os.pread(pool.fileno(), 1, 0)
            if self.fault == f"pool after {earlier}":
                raise FaultError("cuMemHostRegister failed with CUDA_ERROR_INVALID_VALUE")
            time.sleep(0.05)
            os.pwrite(pool.fileno(), bytes([earlier + 1]), 0)

    def use_kernel(self, kernels):
        if self.fault == "kernel":
            raise FaultError("cuCtxSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS")
        if self.fault == "slow kernel":
            self.gb_per_s /= 2

    def try_large_block(self):
        if self.fault == "large":
            raise FaultError("cuMemHostRegister failed with CUDA_ERROR_INVALID_VALUE")

    def copy(self):
        self.now += LOCKED_BYTES / (self.gb_per_s * 1e9)
        self.copies += 1
        if self.copies == 2 and self.fault == "copy":
            raise FaultError("cuMemcpyHtoD failed with CUDA_ERROR_ECC_UNCORRECTABLE")
        if self.copies == 2 and self.busy_file:  # the first timed copy lasts until the link has been looked at
            Path(self.busy_file).touch()
            while Path(self.busy_file).exists():
                time.sleep(0.01)
