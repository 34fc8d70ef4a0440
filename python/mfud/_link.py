"""The connection to the daemon. No call waits: what cannot be sent now is sent later, or replaced by newer totals."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from typing import Any

from mfud._guard import warn_once

# Without this flag, a send to a dead daemon kills a process that has restored the default for SIGPIPE.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_BACKLOG_BYTES = 64 << 10
_READ_BYTES = 64 << 10
_MOST_READS = 32
_SHARED_FOLDER = "/run/mfud"


def default_path() -> str:
    if path := os.environ.get("MFUD_SOCKET"):
        return path
    if os.path.isdir(_SHARED_FOLDER):
        return f"{_SHARED_FOLDER}/mfud.sock"
    folder = f"/tmp/mfud-{os.geteuid()}"
    if os.path.lexists(folder) and os.lstat(folder).st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    return f"{folder}/mfud.sock"


class Link:
    def __init__(self, path: str | None, hello: bytes) -> None:
        self.backlog = bytearray()
        """What the socket has not taken yet. It may begin in the middle of a line."""
        self.windows: list[bytes] = []
        """Window replies for the owner to take, still as text: most are never looked at."""
        self._path = path
        self._hello = hello
        self._socket: socket.socket | None = None
        self._replaced: socket.socket | None = None
        self._last_report = b""
        self._partial_reply = b""
        self._ended = False

    @property
    def connected(self) -> bool:
        return self._socket is not None

    def send(self, report: bytes) -> None:
        if self._socket:
            self._write(report)
        if not self._socket and not self._ended:
            self._connect(report)
        self._last_report = report

    def announce_pause(self, name: str) -> None:
        """Tells the daemon of a pause by repeating the last report, for when newer totals are not known yet."""
        self.send(json.dumps({**json.loads(self._last_report), "pause": name}).encode() + b"\n")

    def introduce(self, hello: bytes) -> None:
        """Corrects the hello, which takes a new connection."""
        self._hello = hello
        # The old one stays open, since closing it first would show the rank as lost for a moment.
        self._replaced, self._socket = self._socket, None

    def flush(self) -> None:
        if self._socket and self.backlog:
            self._write(b"")

    def receive(self) -> None:
        if self._socket and not self._read(self._socket):
            self._disconnect()

    def close(self, say_bye: bool) -> None:
        if self._socket:
            # A larger buffer makes room for the last lines even if the daemon has stopped reading.
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            self.backlog += b'{"type":"bye"}\n' if say_bye else b""
            self.flush()
            self.receive()
        self.abandon()

    def abandon(self) -> None:
        """Closes this process's descriptors without a word, and for good."""
        self._ended = True
        self._disconnect()
        if self._replaced:
            self._replaced.close()

    def _connect(self, report: bytes) -> None:
        path = self._path
        try:
            path = path or default_path()
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.setblocking(False)
            self._socket.connect(path)
        except OSError as error:
            self._disconnect()
            warn_once(
                f"no daemon at {path or 'the default socket'}: start `mfud serve`, or set MFUD_SOCKET. "
                "Training goes on, and the client keeps trying."
                + ("" if isinstance(error, (FileNotFoundError, ConnectionRefusedError)) else f" ({error})")
            )
            return
        self.backlog.clear()
        self._partial_reply = b""
        # A new daemon takes its first report as a baseline. With the one before in that role, `report` counts.
        self._write(self._hello + self._last_report + report)

    def _write(self, lines: bytes) -> None:
        assert self._socket
        backlog = self.backlog
        if lines and len(backlog) > len(self._hello) + _BACKLOG_BYTES:
            del backlog[backlog.rindex(b"\n", 0, -1) + 1 :]  # the new totals include those of the last line
        backlog += lines
        try:
            del backlog[: self._socket.send(backlog, _NO_SIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._read(self._socket)  # the daemon may have said why it hung up
            self._disconnect()

    def _read(self, connection: socket.socket) -> bool:
        """Takes in the replies that have arrived, and returns whether the connection is still of use."""
        for _ in range(_MOST_READS):
            try:
                chunk = connection.recv(_READ_BYTES)
            except BlockingIOError:
                break
            except OSError:
                return False
            if not chunk:
                return False
            *lines, rest = (self._partial_reply + chunk).split(b"\n")
            self._partial_reply = rest[:_READ_BYTES]
            for line in lines:
                if line.startswith(b'{"type":"window"'):
                    self.windows.append(line)
                else:
                    self._take_reply(line)
            if len(chunk) < _READ_BYTES:
                break
        return not self._ended

    def _take_reply(self, line: bytes) -> None:
        reply = parse(line)
        if reply.get("type") == "window":
            self.windows.append(line)
        elif reply.get("reason") == "taken_over":
            self._ended = True
            warn_once(
                "another tracker reports as this rank of this run, so this one has stopped. "
                "If they are two jobs, name them apart with run= or MFUD_RUN."
            )
        elif reply.get("type") == "error":
            warn_once(f"the daemon says: {reply.get('message')}")

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
        self.backlog.clear()


def parse(line: bytes) -> dict[str, Any]:
    """The object on a line of the daemon's, or an empty one if there is none."""
    try:
        reply = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return reply if isinstance(reply, dict) else {}
