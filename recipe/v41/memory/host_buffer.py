"""Host memory that a GPU can read and write."""

import mmap
from pathlib import Path

import torch

from v41.errors import FaultError
from v41.memory.pages import open_shared
from v41.memory.pinning import pin, unpin

_registered: dict[int, torch.Tensor] = {}
"""By address. It keeps a buffer mapped until it is closed, as the driver must never hold pages that were given back."""


class HostBuffer:
    """Zeroed, and mapped at its exact size, then registered: torch would round a pinned block up to a power of two.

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
                raise FaultError(f"{error}. `v41 doctor` looks for the cause") from None
            _registered[self.address] = whole

    def close(self) -> None:
        """No GPU work may still be using the buffer."""
        if self.address in _registered:
            unpin(self.address)
            del _registered[self.address]


def _private(nbytes: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise FaultError(f"cannot map {nbytes:,} bytes of host memory: {error.strerror}") from error
