"""The process that touches other GPUs on a rank's behalf. Its argument is the descriptor of a pipe to that rank."""

import pickle
import random
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from v41.comm.sharing import BrokenLink, Sharing
from v41.errors import FaultError

_PATTERN_PERIOD = 65_521  # a prime, so that a page in the wrong place shows


class Transfers:
    """The requests that a probe answers. `start` comes first."""

    def start(self, sharing: Sharing, nbytes: int) -> bytes:
        """Returns the handle of the buffer that peers send to."""
        self._sharing, self._nbytes = sharing, nbytes
        self._outgoing, _ = sharing.allocate(nbytes)
        self._incoming, handle = sharing.allocate(nbytes)
        return handle

    def can_access(self, device_index: int) -> bool:
        return self._sharing.can_access(device_index)

    def send(self, handle: bytes, seed: int) -> float:
        """Writes a test pattern to the peer's buffer, and returns the speed in bytes a second."""
        sharing = self._sharing
        sharing.write(self._outgoing, self._pattern(seed))
        theirs = sharing.open(handle)
        sharing.copy(theirs, self._outgoing, self._nbytes)  # the first use of a mapping is slow
        started = time.perf_counter()
        sharing.copy(theirs, self._outgoing, self._nbytes)
        seconds = time.perf_counter() - started
        sharing.close(theirs)
        return self._nbytes / seconds

    def verify(self, seed: int) -> None:
        if self._sharing.read(self._incoming, self._nbytes) != self._pattern(seed):
            raise BrokenLink("the data arrived wrong")

    def _pattern(self, seed: int) -> bytes:
        return (random.Random(seed).randbytes(_PATTERN_PERIOD) * (self._nbytes // _PATTERN_PERIOD + 1))[: self._nbytes]


def answer_requests(pipe: Connection) -> None:
    """A request is a method of `Transfers` and its arguments; the reply is its result and a FaultError, if any."""
    transfers = Transfers()
    with suppress(EOFError, ConnectionError):  # the rank has gone
        while True:
            request, result, failure = pipe.recv_bytes(), None, None
            try:
                method, arguments = pickle.loads(request)  # this imports the request's modules, which may fail
                result = method(transfers, *arguments)
            except FaultError as error:
                failure = error
            except Exception as error:
                traceback.print_exc()
                failure = FaultError(f"{type(error).__name__}: {error}")
            pipe.send((result, failure))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then kills this
    answer_requests(Connection(int(sys.argv[1])))
