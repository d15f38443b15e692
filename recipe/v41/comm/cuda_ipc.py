"""Sharing through CUDA IPC. A probe imports this, so it must not import torch, which would take seconds."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver

from v41.comm.sharing import BrokenLink, Sharing, SharingRefused
from v41.errors import FaultError
from v41.ops.toolchain.libcuda import DriverError, call

_HANDLE_BYTES = 64
_DYNAMIC_SHARED_BYTES = 0
_DEFAULT_STREAM = 0
_NO_EXTRA_OPTIONS = 0
# A healthy driver may refuse these calls, as in a container or in exclusive mode. Any other failure is a fault.
_REFUSABLE_CALLS = ("cuInit", "cuDevicePrimaryCtxRetain", "cuMemAlloc", "cuIpcGetMemHandle", "cuIpcOpenMemHandle")


@dataclass(frozen=True)
class CopyKernel:
    """The compiled `peer_copy` kernel."""

    image: bytes
    symbol: str
    threads: int
    chunk_bytes: int


@dataclass(frozen=True)
class CudaIpc(Sharing):
    """Shares device memory through CUDA IPC.

    It allocates from the driver, as IPC cannot export torch's expandable segments, and exports its other blocks whole.
    """

    device_index: int
    copy_kernel: CopyKernel

    def can_access(self, device_index: int) -> bool:
        if device_index == self.device_index:  # the driver denies a card access to itself, but IPC works there
            return True
        cards = [self._call(driver.cuDeviceGet, index) for index in (self.device_index, device_index)]
        return bool(self._call(driver.cuDeviceCanAccessPeer, *cards))

    def allocate(self, nbytes: int) -> tuple[int, bytes]:
        address = int(self._call(driver.cuMemAlloc, nbytes))
        try:
            self._call(driver.cuMemsetD8, address, 0, nbytes)
            self.synchronize()  # or the zeros could land on a peer's first message
            handle = self._call(driver.cuIpcGetMemHandle, address)
        except FaultError:
            self.free(address)
            raise
        # The handle is read through its pointer, because later cuda-bindings hide its field.
        return address, ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)

    def free(self, address: int) -> None:
        self._call(driver.cuMemFree, address)

    def open(self, handle: bytes) -> int:
        theirs = driver.CUipcMemHandle()
        ctypes.memmove(theirs.getPtr(), handle, _HANDLE_BYTES)
        flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        return int(self._call(driver.cuIpcOpenMemHandle, theirs, flags))

    def close(self, address: int) -> None:
        self._call(driver.cuIpcCloseMemHandle, address)

    def write(self, address: int, content: bytes) -> None:
        buffer = ctypes.create_string_buffer(content, len(content))
        self._call(driver.cuMemcpyHtoD, address, ctypes.addressof(buffer), len(content))
        self.synchronize()

    def read(self, address: int, nbytes: int) -> bytes:
        buffer = ctypes.create_string_buffer(nbytes)
        self._call(driver.cuMemcpyDtoH, ctypes.addressof(buffer), address, nbytes)
        return buffer.raw

    def copy(self, to_address: int, from_address: int, nbytes: int) -> None:
        values = ctypes.c_int64(to_address), ctypes.c_int64(from_address)
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        grid, block = (nbytes // self.copy_kernel.chunk_bytes, 1, 1), (self.copy_kernel.threads, 1, 1)
        options = _DYNAMIC_SHARED_BYTES, driver.CUstream(_DEFAULT_STREAM), ctypes.addressof(pointers), _NO_EXTRA_OPTIONS
        self._call(driver.cuLaunchKernel, self._copy_function, *grid, *block, *options)
        self.synchronize()

    def synchronize(self) -> None:
        self._call(driver.cuCtxSynchronize)

    @functools.cached_property
    def _copy_function(self) -> Any:
        module = self._call(driver.cuModuleLoadData, self.copy_kernel.image)
        return self._call(driver.cuModuleGetFunction, module, self.copy_kernel.symbol.encode())

    def _call(self, function: Any, *arguments: object) -> Any:
        _result_of(driver.cuCtxSetCurrent, _primary_context(self.device_index))
        return _result_of(function, *arguments)


@functools.cache
def _primary_context(index: int) -> Any:
    """The card's primary context, which torch uses too."""
    _result_of(driver.cuInit, 0)
    return _result_of(driver.cuDevicePrimaryCtxRetain, _result_of(driver.cuDeviceGet, index))


def _result_of(function: Any, *arguments: object) -> Any:
    """Tells a bad link and a refusal from the driver's other errors."""
    try:
        return call(function, *arguments)
    except DriverError as error:
        if error.status == driver.CUresult.CUDA_ERROR_NVLINK_UNCORRECTABLE:
            raise BrokenLink(str(error)) from None
        if function.__name__ in _REFUSABLE_CALLS:
            raise SharingRefused(str(error)) from None
        raise
