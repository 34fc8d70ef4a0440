"""Limits on a daemon's own process, and peers that do not play their part."""

import contextlib
import resource
import socket
from pathlib import Path

MIB = 1 << 20


@contextlib.contextmanager
def limited(daemon, what, most):
    before = resource.prlimit(daemon.process.pid, what)
    resource.prlimit(daemon.process.pid, what, (most, before[1]))
    try:
        yield
    finally:
        resource.prlimit(daemon.process.pid, what, before)


def peak_mib(daemon):
    """The most that the daemon has had resident."""
    lines = Path(f"/proc/{daemon.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def allow_many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))


@contextlib.contextmanager
def scrapers(daemon, requests):
    """A connection for each request, which reads nothing."""
    host, port = daemon.address.split(":")
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(socket.socket()) for _ in requests]
        for connection, request in zip(connections, requests):
            connection.settimeout(120)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect((host, int(port)))
            connection.sendall(request)
        yield connections


def request_for(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
