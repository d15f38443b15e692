"""Copies from locked host memory to a card, as a missing expert travels. It runs in a child, without torch."""

import ctypes
import mmap
import time
from typing import Any

from cuda.bindings import driver

from v41.comm.probe_child import Transfers
from v41.errors import FaultError

LOCKED_BYTES = 128 << 20
LARGE_BYTES = (2 << 30) + LOCKED_BYTES
"""A rank locks several GiB in one piece, and some kernels refuse more than 2."""

_PORTABLE_AND_MAPPED = 3


class HostCopies:
    """To the one card that the child sees. It is pickled unused, and what it takes is freed with its process."""

    def start_cuda(self) -> None:
        _call(driver.cuInit, 0)
        self._device = _call(driver.cuDeviceGet, 0)
        _call(driver.cuCtxSetCurrent, _call(driver.cuDevicePrimaryCtxRetain, self._device))
        self._on_card = _call(driver.cuMemAlloc, LOCKED_BYTES)

    def lock_memory(self) -> None:
        self._mapping, self._on_host = _locked(LOCKED_BYTES)
        attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        if not _call(driver.cuDeviceGetAttribute, attribute, self._device):
            raise FaultError("it does not reach that memory at the host's own addresses, as under WSL")

    def try_large_block(self) -> None:
        mapping, address = _locked(LARGE_BYTES)
        _call(driver.cuMemHostUnregister, address)
        mapping.close()

    def copy(self) -> None:
        _call(driver.cuMemcpyHtoD, self._on_card, self._on_host, LOCKED_BYTES)  # from locked memory, it waits


_copies: HostCopies


def start_cuda(_: Transfers, copies: HostCopies) -> None:
    global _copies
    _copies = copies
    copies.start_cuda()


def lock_memory(_: Transfers) -> None:
    _copies.lock_memory()
    _copies.copy()  # the first is slow


def try_large_block(_: Transfers) -> None:
    _copies.try_large_block()


def copy_for(_: Transfers, seconds: float) -> tuple[int, float, float]:
    """The bytes copied, and the start and the end on the clock that all processes share."""
    started, copied = time.monotonic(), 0
    while True:
        _copies.copy()
        copied += LOCKED_BYTES
        if (ended := time.monotonic()) - started >= seconds:
            return copied, started, ended


def _locked(nbytes: int) -> tuple[mmap.mmap, int]:
    """With its address, and in the way in which the expert store does it."""
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    _call(driver.cuMemHostRegister, address, nbytes, _PORTABLE_AND_MAPPED)
    return mapping, address


def _call(function: Any, *arguments: object) -> Any:
    status, *values = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise FaultError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None
