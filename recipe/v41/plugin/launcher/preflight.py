"""What the launcher takes or checks before anything is loaded: the port, /dev/shm and the state folder."""

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from v41.comm.shared_memory import RING_BYTES_PER_RANK, SHM, free_shared_bytes, least_shared_bytes
from v41.errors import FaultError, InputError
from v41.settings.machine import MIB

logger = logging.getLogger(__name__)

_OWNER_ONLY = 0o700


@contextmanager
def reserve_port(host: str, port: int) -> Iterator[socket.socket]:
    """Yields a socket that is bound to the port, but does not listen yet."""
    with ExitStack() as sockets:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = sockets.enter_context(socket.socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
            # Two such sockets may share a port until one listens. This name keeps a second v41 out in the meantime.
            sockets.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0v41-port-{port}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"Port {port} is in use. Stop what holds it, or give another --port.") from None
            raise InputError(
                f"Cannot listen on --host {host} --port {port}: {error.strerror}. The host must be an address of "
                "this machine, such as 127.0.0.1, or 0.0.0.0 for all of them; a port below 1024 needs privileges."
            ) from None
        yield listener


def is_listening(listener: socket.socket) -> bool:
    return bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def check_shared_memory(ranks: int, device: str) -> None:
    needed = least_shared_bytes(ranks, device)
    if needed and (free := free_shared_bytes()) < needed:
        users = "vLLM's queues" + (f" and NCCL's {RING_BYTES_PER_RANK // MIB} MiB a rank" if device == "cuda" else "")
        raise FaultError(
            f"{SHM} has {free // MIB} MiB free, and {ranks} ranks need {needed // MIB} MiB for {users}. "
            "Start the container with --shm-size 2g or --ipc=host"
        )


@contextmanager
def claim_state_folder(path: Path) -> Iterator[bool]:
    """Locks the state folder, and yields whether it is writable. Locking the folder itself works on a full disk."""
    with ExitStack() as stack:
        usable = True
        try:
            path.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.access(path, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, "it is read-only")
        except BlockingIOError:
            raise InputError(
                f"Another v41 server is using the state folder {path}. Stop it, or give another --state-dir."
            ) from None
        except OSError as error:
            logger.warning(
                "No conversation or profile will be saved in --state-dir %s: %s.",
                path,
                error.strerror,
            )
            usable = False
        yield usable
