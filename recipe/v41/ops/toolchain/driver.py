"""Launches kernels on a GPU through the CUDA driver API."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from v41.errors import FaultError, InputError
from v41.ops.toolchain.build import ensure_built
from v41.ops.toolchain.green_context import enter_green_context
from v41.ops.toolchain.launcher import Grid, Launcher
from v41.ops.toolchain.libcuda import call
from v41.ops.toolchain.sources import Kernel, kernels_by_unit
from v41.ops.toolchain.targets import target_for

_DYNAMIC_SHARED_BYTES = 0
_NO_EXTRA_OPTIONS = 0


class DriverLauncher(Launcher):
    """Launches on torch's current stream, so kernels are ordered with torch's own and a CUDA graph captures them.

    Everything is loaded here, for the life of the process: a later load could deadlock behind a kernel that waits for
    the host, and would break a capture. Construction and launches make `device` the thread's current device.
    With `multiprocessors`, all the process's work on the card uses only so many, torch's too.
    """

    def __init__(
        self,
        device: torch.device | str,
        kernels: Mapping[str, Kernel] | None = None,
        multiprocessors: int | None = None,
    ) -> None:
        device = torch.device(device)
        if device.type != "cuda":
            raise ValueError(f"the device is {device}; DriverLauncher needs a cuda one")
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index), kernels)
        self.card = torch.cuda.get_device_name(index)
        self.multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
        if multiprocessors is not None and multiprocessors > self.multiprocessors:
            raise InputError(f"{self.card} has only {self.multiprocessors} multiprocessors, not {multiprocessors}")
        target = target_for(torch.cuda.get_device_capability(index), self.card)
        self.build = ensure_built(target, self.kernels)
        self._context = _retain_primary_context(index)
        self.make_current()
        if multiprocessors is not None and multiprocessors < self.multiprocessors:
            self._context, self.multiprocessors = enter_green_context(index, multiprocessors)
            self.limited_to = self.multiprocessors
        self._functions: dict[str, Any] = {}
        for unit, unit_kernels in kernels_by_unit(self.kernels).items():
            module = call(driver.cuModuleLoadData, self.build.images[unit], action=f"loading {unit.name} for {target}")
            self._functions |= {kernel.name: _load_function(module, kernel) for kernel in unit_kernels}

    def _run(self, kernel: Kernel, grid: Grid, arguments: int) -> None:
        self.make_current()
        block = kernel.threads, 1, 1
        options = _DYNAMIC_SHARED_BYTES, _current_stream(self.device.index), arguments, _NO_EXTRA_OPTIONS
        function = self._functions[kernel.name]
        call(driver.cuLaunchKernel, function, *grid, *block, *options, action=f"launching {kernel.name}")

    def make_current(self) -> None:
        # A context is current for a thread, and a thread has none until torch happens to need it there.
        call(driver.cuCtxSetCurrent, self._context, action="selecting the GPU")


def copy_bytes(copies: Iterable[tuple[int, int, int]], device: torch.device) -> None:
    """Issues copies on torch's current stream. Each is a target's address, a source's, and a count of bytes."""
    stream = _current_stream(torch.cuda.current_device() if device.index is None else device.index)
    for target, source, nbytes in copies:
        call(driver.cuMemcpyAsync, target, source, nbytes, stream, action="copying an expert")


def _current_stream(index: int) -> Any:
    """`torch.cuda.current_stream` builds an object, which takes as long as a launch. Triton uses this call too."""
    return _as_stream(torch._C._cuda_getCurrentRawStream(index))


@cache
def _as_stream(handle: int) -> Any:
    return driver.CUstream(handle)


def sleep_in_synchronize(device: torch.device) -> None:
    """From now on, a thread of this process that waits for one of the device's streams sleeps instead of spinning."""
    call(driver.cuInit, 0, action="starting the CUDA driver")
    handle = call(driver.cuDeviceGet, device.index, action=f"finding GPU {device.index}")
    flags = int(driver.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC)
    call(driver.cuDevicePrimaryCtxSetFlags, handle, flags, action=f"making the waits for GPU {device.index} sleep")


def _retain_primary_context(index: int) -> Any:
    """The card's primary context, which torch uses too."""
    call(driver.cuInit, 0, action="starting the CUDA driver")
    handle = call(driver.cuDeviceGet, index, action=f"finding GPU {index}")
    return call(driver.cuDevicePrimaryCtxRetain, handle, action=f"opening GPU {index}")


def _load_function(module: Any, kernel: Kernel) -> Any:
    # Under lazy loading, CUDA's default, it is this look-up that puts the kernel's code on the GPU.
    function = call(driver.cuModuleGetFunction, module, kernel.symbol.encode(), action=f"loading {kernel.name}")
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
    most_threads = call(driver.cuFuncGetAttribute, attribute, function, action=f"inspecting {kernel.name}")
    if most_threads < kernel.threads:
        raise FaultError(f"{kernel.name} needs blocks of {kernel.threads} threads; this GPU allows it {most_threads}")
    return function
