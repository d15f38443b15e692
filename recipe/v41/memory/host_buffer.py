"""Host memory that processes share or that a GPU can read and write, and two small channels made of it."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from v41.errors import FaultError
from v41.memory.pinning import pin, unpin

_MFD_CLOEXEC = 1

_registered: dict[int, torch.Tensor] = {}
"""The pinned buffers, by address. This keeps each mapped until it is closed, so the driver never holds freed pages."""


class HostMemoryError(FaultError):
    """The system or the driver has refused host memory."""


@contextmanager
def shared_pool(nbytes: int) -> Iterator[Path]:
    """Zeroed memory, and a path by which this user's processes can open it. It is not limited by /dev/shm's size."""
    # A Python that was built for old systems, as conda's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"v41-kv-pool", _MFD_CLOEXEC)
    if descriptor < 0:
        raise HostMemoryError(f"cannot make shared memory: {os.strerror(ctypes.get_errno())}")
    try:
        try:
            os.ftruncate(descriptor, nbytes)
        except OSError as error:
            raise HostMemoryError(f"cannot make {nbytes:,} bytes of shared memory: {error.strerror}") from error
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)


def open_shared(path: Path, nbytes: int) -> mmap.mmap:
    try:
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), nbytes)
    except OSError as error:
        raise HostMemoryError(f"cannot map the {nbytes:,} bytes of the KV pool at {path}: {error.strerror}") from error


class HostBuffer:
    """Zeroed, pinned host memory of an exact size: torch would round a pinned block up to a power of two.

    On x86-64 Linux a GPU sees registered memory at the host's own address, so kernels take `address` as it is.
    With `shared` it is that file's memory instead, as it stands.
    """

    def __init__(self, nbytes: int, device: torch.device, shared: Path | None = None) -> None:
        self.nbytes = nbytes
        mapping = _private(nbytes) if shared is None else open_shared(shared, nbytes)
        whole = torch.frombuffer(mapping, dtype=torch.uint8)
        self.address = whole.data_ptr()
        self.tensor = whole[:nbytes]
        if device.type == "cuda":
            try:
                pin(torch.cuda.current_device() if device.index is None else device.index, self.address, len(whole))
            except FaultError as error:
                raise HostMemoryError(f"{error}. `v41 doctor` looks for the cause") from None
            _registered[self.address] = whole

    def close(self) -> None:
        """Unpins the buffer. No GPU work may still be using it."""
        if self.address in _registered:
            unpin(self.address)
            del _registered[self.address]


def _private(nbytes: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise HostMemoryError(f"cannot map {nbytes:,} bytes of host memory: {error.strerror}") from error


class PinnedWords:
    """Pinned int32 memory, seen as `array` by the host and as `tensor` by ops. The two must not use it at once."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._buffer = HostBuffer(count * torch.int32.itemsize, device)
        words = self._buffer.tensor.view(torch.int32)
        self.array = words.numpy()
        self.tensor = words.to(device) if device.type == "meta" else words

    def close(self) -> None:
        self._buffer.close()


class Readback:
    """An asynchronous copy of up to `capacity` int32 values from the device to the host."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._buffer = HostBuffer(capacity * torch.int32.itemsize, device)
        self._values = self._buffer.tensor.view(torch.int32)
        self._done = torch.cuda.Event() if device.type == "cuda" else None
        self._device = device
        self._targets: list[Tensor] = []  # kept while the shapes stay the same, as a chunk reads back in each layer
        self._arrays: list[np.ndarray] = []

    def start(self, *sources: Tensor) -> None:
        if [source.shape for source in sources] != [array.shape for array in self._arrays]:
            sizes = [source.numel() for source in sources]
            parts = self._values[: sum(sizes)].split(sizes)
            self._targets = [part.view(source.shape) for part, source in zip(parts, sources, strict=True)]
            self._arrays = [target.numpy() for target in self._targets]
        for target, source in zip(self._targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
        if self._done is not None:
            self._done.record(torch.cuda.current_stream(self._device.index))

    def finish(self) -> list[np.ndarray]:
        """The copied values. It does not wait for work that was issued after `start`."""
        if self._done is not None:
            self._done.synchronize()
        return [array.copy() for array in self._arrays]

    def close(self) -> None:
        self._buffer.close()
