"""A file of equal rows, read at random by the native code of csrc/v41k/host/engram."""

import ctypes
import errno
import mmap
import os
import weakref
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from v41.errors import FaultError
from v41.memory.engram.held import HeldRows
from v41.ops.toolchain.host import host_library

SECTOR_SIZES = (512, 1024, 2048, 4096)

_BUFFERED = 0  # in place of a sector size
_MOST_HEAP_BYTES = 64 << 10  # up to this size, as in a round, an mmap would cost more than the read
_INDEX_BYTES_PER_ROW = 16  # the native tables that find a gather's repeats and misses
_KERNEL_BYTES_PER_READ = 2048  # generous, for a request and its completion


class _Counts(ctypes.Structure):
    _fields_ = (("disk_reads", ctypes.c_uint64), ("cache_hits", ctypes.c_uint64))


class _RefusedError(Exception):
    """The system refuses direct I/O for this file."""


def row_file_bytes(row_bytes: int, depth: int, cache_bytes: int, max_rows: int) -> int:
    """The most RAM that a RowFile takes. A read in flight holds whole pages: ours, or the page cache's."""
    pages_per_read = -(-row_bytes // mmap.PAGESIZE) + 1
    per_read = pages_per_read * mmap.PAGESIZE + _KERNEL_BYTES_PER_READ
    return cache_bytes + depth * per_read + max_rows * _INDEX_BYTES_PER_ROW


class RowFile:
    """Reads directly where the system allows it. If it does not, `refusal` says why, and reads are buffered."""

    def __init__(self, path: Path, row_bytes: int, *, depth: int, cache_bytes: int, max_rows: int) -> None:
        self._path = path
        self._row_bytes = row_bytes
        self._limits = depth, cache_bytes, max_rows
        self._handle = ctypes.c_void_p()
        self._held: HeldRows | None = None
        self.counts = _Counts()
        self.refusal: str | None = None
        try:
            self._open(direct=True)
        except _RefusedError as refusal:
            self.refusal = str(refusal)
            self._open(direct=False)

    @property
    def block_bytes(self) -> int:
        """The least that a read takes from the disk."""
        return self._sector_bytes or mmap.PAGESIZE

    def gather(self, offsets: NDArray[np.int64]) -> NDArray[np.uint8]:
        """The rows that start at these places in the file, [*offsets.shape, row bytes]. One call at a time."""
        offsets = np.ascontiguousarray(offsets, dtype=np.int64)
        nbytes = offsets.size * self._row_bytes
        # Mapped, as malloc would keep a freed chunk's rows in each thread's heap, beyond what the plan allows.
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) if nbytes > _MOST_HEAP_BYTES else None
        rows: NDArray[np.uint8] = np.ndarray((*offsets.shape, self._row_bytes), dtype=np.uint8, buffer=memory)
        if failure := _library().engram_gather(
            self._open_handle(), offsets.ctypes.data, offsets.size, rows.ctypes.data, self.counts
        ):
            raise self._fault(failure.decode())
        return rows

    def hold(self, held: HeldRows) -> None:
        """Later gathers take these rows from RAM."""
        self._held = held  # the native reader points into it
        if failure := _library().engram_hold(self._open_handle(), held.runs.ctypes.data, len(held.runs)):
            raise self._fault(failure.decode())

    def set_cancelled(self, cancelled: bool) -> None:
        """While `cancelled` is true, a gather on another thread gives up with a FaultError."""
        _library().engram_set_cancelled(self._open_handle(), cancelled)

    def close(self) -> None:
        self._release()
        self._held = None

    def _open(self, direct: bool) -> None:
        library = _library()
        try:
            descriptor = os.open(self._path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
        except OSError as error:
            if direct and error.errno == errno.EINVAL:
                raise _RefusedError("its file system refuses O_DIRECT") from error
            raise self._fault(error.strerror) from error
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            self._sector_bytes = _smallest_sector(descriptor) if direct else _BUFFERED
            if failure := library.engram_open(
                descriptor, self._row_bytes, self._sector_bytes, *self._limits, ctypes.byref(self._handle)
            ):
                raise _RefusedError(failure.decode()) if direct else self._fault(failure.decode())
        except OSError as error:
            raise self._fault(error.strerror) from error
        finally:
            if not self._handle:
                os.close(descriptor)
        # The kernel's queues are limited for the whole machine, so a forgotten file must give its own back.
        self._release = weakref.finalize(self, _close, self._handle, descriptor)

    def _open_handle(self) -> ctypes.c_void_p:
        if not self._release.alive:
            raise ValueError(f"the Engram table {self._path} is closed")
        return self._handle

    def _fault(self, cause: str | None) -> FaultError:
        return FaultError(f"cannot read the Engram table {self._path}: {cause}")


def _smallest_sector(descriptor: int) -> int:
    """The smallest size of a direct read. It is found by trying, as only recent kernels report it."""
    # btrfs, which shows no block device, does not refuse a read smaller than its block: it quietly buffers it.
    on_block_device = os.major(os.fstat(descriptor).st_dev) != 0
    with mmap.mmap(-1, max(SECTOR_SIZES)) as aligned:
        for size in SECTOR_SIZES if on_block_device else SECTOR_SIZES[-1:]:
            try:
                with memoryview(aligned)[:size] as sector:
                    os.preadv(descriptor, [sector], 0)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            else:
                return size
    raise _RefusedError(f"its file system refuses direct reads of up to {max(SECTOR_SIZES)} bytes")


def _close(handle: ctypes.c_void_p, descriptor: int) -> None:
    _library().engram_close(handle)
    os.close(descriptor)


@cache
def _library() -> ctypes.CDLL:
    library = host_library("engram")
    pointer, size = ctypes.c_void_p, ctypes.c_uint64
    library.engram_open.argtypes = (ctypes.c_int, size, size, size, size, size, pointer)
    library.engram_gather.argtypes = (pointer, pointer, size, pointer, ctypes.POINTER(_Counts))
    library.engram_hold.argtypes = (pointer, pointer, size)
    library.engram_set_cancelled.argtypes = (pointer, ctypes.c_bool)
    library.engram_close.argtypes = (pointer,)
    library.engram_open.restype = library.engram_gather.restype = library.engram_hold.restype = ctypes.c_char_p
    library.engram_set_cancelled.restype = library.engram_close.restype = None
    return library
