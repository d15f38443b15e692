"""Copies from locked host memory to a card, as a missing expert travels. It runs in a child, without torch."""

import ctypes
import mmap
import os
import time
from pathlib import Path

from cuda.bindings import driver

from v41.comm.probe_child import Transfers
from v41.comm.sharing import Sharing
from v41.errors import FaultError
from v41.memory.pinning import pin
from v41.ops.toolchain.libcuda import call, use_card

LOCKED_BYTES = 128 << 20
LARGE_BYTES = (2 << 30) + LOCKED_BYTES
"""The size of the trial of one large block. A rank locks several GiB at once, and some kernels refuse over 2."""

_CHECKED_BYTES = 4 << 20
_PORTABLE_AND_MAPPED = 3


class HostCopies:
    """Copies to the one card that the child sees. It is pickled before use, and its memory ends with its process."""

    _kernels: Sharing | None = None

    def start_cuda(self) -> None:
        use_card(0)
        self._on_card = call(driver.cuMemAlloc, LOCKED_BYTES)

    def lock_memory(self) -> None:
        self._mapping, self._on_host = _locked(LOCKED_BYTES)

    def try_large_block(self) -> None:
        mapping, address = _locked(LARGE_BYTES)
        call(driver.cuMemHostUnregister, address)
        mapping.close()

    def pin_pool(self, path: Path, nbytes: int) -> None:
        """Pins the pool at `path` as a rank does, for as long as the child lives."""
        with path.open("r+b") as file:
            self._pool = mmap.mmap(file.fileno(), nbytes)
        pin(0, ctypes.addressof(ctypes.c_char.from_buffer(self._pool)), nbytes)

    def use_kernel(self, kernels: Sharing) -> None:
        """Makes a kernel do the copies from now on, as in a round, and checks that it can reach host memory."""
        self._kernels = kernels
        self._mapping[:_CHECKED_BYTES] = content = os.urandom(_CHECKED_BYTES)
        kernels.copy(int(self._on_card), self._on_host, _CHECKED_BYTES)
        kernels.copy(self._on_host + _CHECKED_BYTES, int(self._on_card), _CHECKED_BYTES)
        if self._mapping[_CHECKED_BYTES : 2 * _CHECKED_BYTES] != content:
            raise FaultError("the data came back wrong")

    def copy(self) -> None:
        if self._kernels is None:
            call(driver.cuMemcpyHtoD, self._on_card, self._on_host, LOCKED_BYTES)  # from locked memory, it waits
        else:
            self._kernels.copy(int(self._on_card), self._on_host, LOCKED_BYTES)


_copies: HostCopies


def start_cuda(_: Transfers, copies: HostCopies) -> None:
    global _copies
    _copies = copies
    copies.start_cuda()


def lock_memory(_: Transfers) -> None:
    _copies.lock_memory()
    _copies.copy()  # the first copy is slow


def use_kernel(_: Transfers, kernels: Sharing) -> None:
    _copies.use_kernel(kernels)


def try_large_block(_: Transfers) -> None:
    _copies.try_large_block()


def pin_pool(_: Transfers, path: Path, nbytes: int) -> None:
    _copies.pin_pool(path, nbytes)


def copy_for(_: Transfers, seconds: float) -> tuple[int, float, float]:
    """Copies for `seconds`. Returns the bytes, and the start and the end on the clock that all processes share."""
    started, copied = time.monotonic(), 0
    while True:
        _copies.copy()
        copied += LOCKED_BYTES
        if (ended := time.monotonic()) - started >= seconds:
            return copied, started, ended


def _locked(nbytes: int) -> tuple[mmap.mmap, int]:
    """Maps and locks host memory as the expert store does. Returns the mapping and its address."""
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    call(driver.cuMemHostRegister, address, nbytes, _PORTABLE_AND_MAPPED)
    return mapping, address
