"""Device memory that other processes can map, and the two failures after which the ranks fall back to NCCL."""

from abc import ABC, abstractmethod

from v41.errors import FaultError


class SharingRefused(FaultError):
    """The driver will not share memory. That casts no doubt on a link, and NCCL finds routes of its own."""


class BrokenLink(FaultError):
    """A transfer between two cards hung, or delivered wrong data. NCCL's would do the same."""


LINK_FAILURES = (SharingRefused, BrokenLink)
OTHER_ERROR_REMEDY = (
    "This does not show that a link is bad. Look for a traceback above and for Xid lines in `sudo dmesg`; "
    "VLLM_V41_PEER_COMM=0 serves without peer memory, which is slower"
)


class Sharing(ABC):
    """How one rank shares device memory. It is pickled before its first use, and sent to the rank's probe."""

    device_index: int

    @abstractmethod
    def can_access(self, device_index: int) -> bool:
        """Whether the driver lets this card map that one's memory. It transfers nothing, so it cannot hang."""

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[int, bytes]:
        """Zeroed memory: its address here, and the handle by which other processes open it."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Frees memory from `allocate`. No other process may still have it open."""

    @abstractmethod
    def open(self, handle: bytes) -> int:
        """Maps another process's memory, and returns its local address."""

    @abstractmethod
    def close(self, address: int) -> None: ...

    @abstractmethod
    def write(self, address: int, content: bytes) -> None: ...

    @abstractmethod
    def read(self, address: int, nbytes: int) -> bytes: ...

    @abstractmethod
    def copy(self, to_address: int, from_address: int, nbytes: int) -> None:
        """Copies whole chunks with a kernel, and waits for it."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all of the device's work."""
