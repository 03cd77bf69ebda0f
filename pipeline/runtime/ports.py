"""Loopback ports for the servers that tuneship starts."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

LOOPBACK = "127.0.0.1"


def _unused_tcp_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free TCP port that no tuneship process on this machine is given meanwhile.

    A server takes a while to listen, and until then the kernel may offer its port again. One server
    would then answer in the other's name. The UDP port of the same number marks it as taken, which
    is in no server's way and ends with this process.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as mark:
        while True:
            try:
                mark.bind((LOOPBACK, port := _unused_tcp_port()))
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        yield port


def free_port() -> int:
    """A port that is neither in use nor reserved just now."""
    with reserved_port() as port:
        return port
