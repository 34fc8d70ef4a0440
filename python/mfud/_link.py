"""The connection to the daemon. No call waits: what cannot be sent now is sent later.

A report holds running totals, so a newer one may replace it. Any other message is sent whole, or counted as dropped.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections import deque
from collections.abc import Mapping
from typing import Any, Callable

from mfud import _stacks
from mfud._guard import guarded, warn_once
from mfud._hello import encode

# Without this flag, a send to a dead daemon kills a process that has restored the default for SIGPIPE.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_MOST_REPORT_BYTES = 64 << 10
_MOST_MESSAGES, _MOST_MESSAGE_BYTES = 64, 4 << 20  # of all that wait; the daemon takes no longer line
_READ_BYTES, _MOST_READS = 64 << 10, 32
_SHARED_FOLDER = "/run/mfud"
_ALWAYS_ACCEPTED = ("hello", "step", "bye")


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
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.backlog = bytearray()
        """What the socket has not taken yet. It may begin in the middle of a line."""
        self.messages: deque[tuple[str, bytes]] = deque()
        """The type and line of each posted message that the socket has not taken in full."""
        self.dropped_messages = 0
        self.handlers: dict[str, list[Callable[[dict[str, Any]], None]]] = {}
        self.on_trace: Callable[[dict[str, Any], str], None] = lambda order, path: None
        """Called when the daemon at `path` asks for a trace. Unlike a handler, it has the socket read no more often."""
        self._message_bytes_left = 0
        """How many bytes at the front of the backlog belong to the first of `messages`."""
        self._accepted: tuple[str, ...] | None = None
        self._path = path
        self.connection: socket.socket | None = None
        self._replaced: socket.socket | None = None
        self._hello = self._last_report = self._last_window = self._partial_reply = b""
        self._ended = False

    def set_hello(self, hello: Mapping[str, Any]) -> None:
        """The next report opens a new connection with this hello."""
        self._hello = encode({**hello, "capabilities": True, "traces": True})
        # An older connection stays open, since closing it first would show the rank as lost for a moment.
        if self.connection:
            _stacks.withdraw(self.connection)
            if self._replaced:
                self._replaced.close()
            self._replaced, self.connection = self.connection, None

    def report(self, line: bytes) -> None:
        if self.dropped_messages:
            line = encode({**_parse(line), "dropped_messages": self.dropped_messages})
        if self.connection:
            if len(self.backlog) > len(self._hello) + self._message_bytes_left + _MOST_REPORT_BYTES:
                del self.backlog[self.backlog.rindex(b"\n", 0, -1) + 1 :]  # the new totals include the last line's
            self._write(line)
        if not self.connection and not self._ended:
            self._connect(line)
        self._last_report = line

    def repeat_report(self, **changes: Any) -> None:
        """Sends the last report again, for when there is news but newer totals are not known."""
        self.report(encode({**_parse(self._last_report), **changes}))

    @guarded
    def post(self, kind: str, payload: Mapping[str, Any]) -> None:
        """Sends a message that is no running total, once the daemon has said that it accepts the type `kind`."""
        line = encode({"type": kind, **payload})
        size = len(line) + sum(len(waiting) for _, waiting in self.messages)
        if self._ended or len(self.messages) >= _MOST_MESSAGES or size > _MOST_MESSAGE_BYTES:
            self.dropped_messages += 1
        else:
            self.messages.append((kind, line))
            self.poll()

    def accepts(self, kind: str) -> bool | None:
        """Whether the daemon accepts messages of this type, or None while that is not known."""
        if self._accepted is None:
            self._receive()
        return kind in self._accepted if self.connection and self._accepted else kind in _ALWAYS_ACCEPTED or None

    def on_reply(self, kind: str, handler: Callable[[dict[str, Any]], None]) -> None:
        """Has `handler` called with each reply of this type. From now on the socket is read more often."""
        self.handlers.setdefault(kind, []).append(guarded(handler))

    def latest_window(self) -> dict[str, Any]:
        return _parse(self._last_window)

    def poll(self) -> None:
        """Reads the replies that have come, and sends as much as the socket takes."""
        self._receive()
        if self.connection and self.backlog:
            self._write(b"")
        # A message enters only an empty backlog, so it is never the line that a newer report replaces.
        while self.connection and self._accepted and self.messages and not self.backlog:
            kind, line = self.messages[0]
            if kind in self._accepted:
                self._message_bytes_left = len(line)
                self._write(line)
            else:
                self._drop_message()

    def say_last_words(self, bye: bool) -> None:
        """Sends what it still can, counts the other messages as dropped, and says goodbye if asked to."""
        if self.connection:
            # A larger buffer makes room for the last lines even if the daemon has stopped reading.
            with contextlib.suppress(OSError):
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self.poll()
        while self.messages:
            self._drop_message()
        if self.connection and self.dropped_messages > _parse(self._last_report).get("dropped_messages", 0):
            self.repeat_report()
        if self.connection and bye:
            self._write(encode({"type": "bye"}))
        self._receive()

    def abandon(self) -> None:
        """Closes this process's descriptors without a word, and for good."""
        self._ended = True
        self._disconnect()
        if self._replaced:
            self._replaced.close()

    def _drop_message(self) -> None:
        self.messages.popleft()
        self._message_bytes_left = 0
        self.dropped_messages += 1

    def _connect(self, report: bytes) -> None:
        path = self._path
        try:
            path = path or default_path()
            self.connection = socket.socket(socket.AF_UNIX)
            self.connection.setblocking(False)
            self.connection.connect(os.fspath(path))
        except OSError as error:
            self._disconnect()
            warn_once(
                f"no daemon at {path or 'the default socket'}: start `mfud serve`, or set MFUD_SOCKET. "
                "Training goes on, and the client keeps trying."
                + ("" if isinstance(error, (FileNotFoundError, ConnectionRefusedError)) else f" ({error})")
            )
            return
        self.backlog, self._message_bytes_left, self._partial_reply, self._accepted = bytearray(), 0, b"", None
        # A new daemon takes its first report as a baseline. With the one before in that role, `report` counts.
        lines = self._hello + self._last_report + report
        if rest := lines[_stacks.offer(self.connection, lines) :]:
            self._write(rest)

    def _write(self, lines: bytes) -> None:
        assert self.connection
        self.backlog += lines
        try:
            sent = self.connection.send(self.backlog, _NO_SIGNAL)
        except BlockingIOError:
            return
        except OSError:
            return self._receive(is_lost=True)  # the daemon may have said why it hung up
        del self.backlog[:sent]
        if self._message_bytes_left:
            self._message_bytes_left = max(self._message_bytes_left - sent, 0)
            if not self._message_bytes_left:
                self.messages.popleft()

    def _receive(self, is_lost: bool = False) -> None:
        if not self.connection:
            return
        text = self._partial_reply
        for _ in range(_MOST_READS):
            try:
                chunk = self.connection.recv(_READ_BYTES)
            except BlockingIOError:
                break
            except OSError:
                chunk = b""
            text, is_lost = text + chunk, is_lost or not chunk
            if len(chunk) < _READ_BYTES:
                break
        *lines, rest = text.split(b"\n")
        self._partial_reply = rest[:_READ_BYTES]
        if is_lost:
            self._disconnect()
        for line in lines:
            self._take_reply(line)

    def _take_reply(self, line: bytes) -> None:
        # Most windows are never looked at, and parsing one costs as much as ten steps.
        is_unwanted = "window" not in self.handlers and line.startswith(b'{"type":"window"')
        reply = {"type": "window"} if is_unwanted else _parse(line)
        kind = str(reply.get("type"))
        if kind == "window":
            self._last_window = line
            # A daemon that knows the question about capabilities answers it before it sends any window.
            self._accepted = self._accepted or _ALWAYS_ACCEPTED
        elif kind == "capabilities" and isinstance(reply.get("accepts"), list):
            self._accepted = (*_ALWAYS_ACCEPTED, *reply["accepts"])
        elif kind == "trace":
            self.on_trace(reply, os.fspath(self._path or default_path()))
        elif reply.get("reason") == "taken_over":
            self.abandon()
            warn_once(
                "another tracker reports as this rank of this run, so this one has stopped. "
                "If they are two jobs, name them apart with run= or MFUD_RUN."
            )
        elif kind == "error":
            warn_once(f"the daemon says: {reply.get('message')}")
        for handler in self.handlers.get(kind, ()):
            handler(reply)

    def _disconnect(self) -> None:
        if self.connection:
            _stacks.withdraw(self.connection)
            self.connection.close()
        # A message of which nothing was sent waits for the next connection.
        if self._message_bytes_left and self._message_bytes_left < len(self.messages[0][1]):
            self._drop_message()
        self.connection, self.backlog, self._message_bytes_left = None, bytearray(), 0


def _parse(line: bytes) -> dict[str, Any]:
    """The object on a line, or an empty one if there is none."""
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
