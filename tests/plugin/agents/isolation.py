"""Runs a program in a network namespace that has only loopback, where one port leads to the test's server.

The namespace's first process opens that port and hands its socket out. The test copies bytes between it and the server.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_TIMEOUT_SECONDS = 900


def run_isolated(command, port, folder, environment):
    # A PID namespace too, so that nothing that the program starts outlives it.
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    outside, inside = socket.socketpair()
    with outside, inside:
        threading.Thread(target=_serve, args=(outside, port), daemon=True).start()
        return subprocess.run(
            [*unshare, sys.executable, "-I", __file__, str(inside.fileno()), str(port), *map(str, command)],
            cwd=folder,
            env=environment,
            pass_fds=[inside.fileno()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )


def _serve(channel, port):
    _, (descriptor,), _, _ = socket.recv_fds(channel, 1, 1)
    with socket.socket(fileno=descriptor) as listener:
        while True:
            client, _ = listener.accept()
            server = socket.create_connection(("127.0.0.1", port))
            for ends in ((client, server), (server, client)):
                threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(source, destination):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)


def _enter(channel, port, command):
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        sys.exit(f"the namespace has more than loopback: {interfaces}")
    with channel, socket.socket() as listener:
        fcntl.ioctl(listener, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        listener.bind(("127.0.0.1", port))
        listener.listen()
        socket.send_fds(channel, [b"."], [listener.fileno()])
    os.execvp(command[0], command)


if __name__ == "__main__":
    _enter(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
