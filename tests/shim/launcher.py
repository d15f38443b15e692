"""Runs v41k's kernels on CPU tensors, from the same .cu files that a GPU runs.

The shim is stricter than a GPU, so that a mistake shows every time. These give wrong results: a missing barrier, a
read of shared memory that nothing wrote, a fragment indexed by position. These raise `KernelFault`: a barrier or a
collective that some live thread misses, a misaligned access, an index outside an array, a wmma call that differs
between lanes, a crash.

Blocks run one after another, in a scrambled order, so a kernel in which one block waits for another would hang.
"""

import ctypes
import threading

import torch

from tests.shim.compiler import ENTRY_PREFIX, load_runtime, load_unit
from v41.ops.toolchain.launcher import Launcher
from v41.ops.toolchain.sources import kernels_by_unit

_RUNTIME_LOCK = threading.Lock()  # the runtime has one set of fibres


class KernelFault(Exception):
    """A kernel did something that a GPU forbids."""


class ShimLauncher(Launcher):
    """Compiles each unit when one of its kernels is first launched. With `volta_sums`, wmma truncates as a V100's."""

    def __init__(self, kernels=None, volta_sums=False):
        super().__init__(torch.device("cpu"), kernels)
        self._volta_sums = volta_sums
        self._libraries = {}
        self._launch = load_runtime().simt_launch
        self._launch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_uint] * 4
        self._launch.restype = ctypes.c_char_p

    def _run(self, kernel, grid, arguments):
        if kernel.unit not in self._libraries:
            self._libraries[kernel.unit] = load_unit(kernel.unit, kernels_by_unit(self.kernels)[kernel.unit])
        library = self._libraries[kernel.unit]
        entry = getattr(library, ENTRY_PREFIX + kernel.name)
        with _RUNTIME_LOCK:
            ctypes.c_bool.in_dll(load_runtime(), "simt_volta_sums").value = self._volta_sums
            fault = self._launch(entry, arguments, library.simt_shared_variable, *grid, kernel.threads)
        if fault:
            raise KernelFault(f"kernel {kernel.name}: {fault.decode()}")
