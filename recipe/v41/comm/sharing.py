"""Device memory that other processes can map."""

from abc import ABC, abstractmethod


class Sharing(ABC):
    """One rank's means of sharing memory. It is pickled, still unused, for the rank's probe."""

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[int, bytes]:
        """Zeroed memory: its address here, and the handle by which other processes open it."""

    @abstractmethod
    def free(self, address: int) -> None:
        """No other process may still have the memory open."""

    @abstractmethod
    def open(self, handle: bytes) -> int:
        """The address here of another process's memory."""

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
