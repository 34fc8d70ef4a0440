"""Traces a few steps for `mfud profile`. This module is imported only when the daemon asks for that.

A trace has a connection of its own. Its end, whether the daemon or the command has gone, calls the trace off at the
next step. The finished trace is packed and sent by a thread, while training goes on.
"""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import zlib
from typing import Any, BinaryIO, Callable

from mfud import _cuda
from mfud._guard import guarded, warn_once
from mfud._hello import encode
from mfud._profiler import Profiler, RefusalError, check_process

_CHUNK_BYTES = 1 << 20
_MOST_ORDER_BYTES = 4096
_SEND_SECONDS, _CLOSING_SECONDS = 60.0, 30.0
_SETTLING_STEPS = 2


def take_order(recorder: Any, order: dict[str, Any], path: str) -> None:
    """It only takes note, since replies may be read on any thread."""
    trace = Trace(recorder, order, path)
    if recorder.trace:
        recorder.trace.successor = trace
    else:
        recorder.trace = trace


class Trace:
    """Lives in `recorder.trace`, from the daemon's `order` until nothing of it is left."""

    def __init__(self, recorder: Any, order: dict[str, Any], path: str) -> None:
        self.successor: Trace | None = None
        """Of an order that came while this trace was still being wound up."""
        self._recorder, self._id, self._force = recorder, order["id"], order.get("force") is True
        self._next: Callable[[int], None] = self._answer
        """What to do at the end of a step."""
        self._received = b""
        self._plan: dict[str, int] = {}
        self._first_step = self._settled_steps = 0
        self._profiler: Profiler | None = None
        self._file: BinaryIO | None = None
        self._sender: threading.Thread | None = None
        self._path = path
        self._socket: socket.socket | None = None

    def step(self, step: int) -> None:
        """Called when `step` steps are complete. It raises nothing."""
        try:
            if not _cuda.capturing():
                self._next(step)
        except RefusalError as refusal:
            self._give_up(str(refusal))
        except OSError:
            self._give_up("the connection was lost")
        except Exception as error:
            self._give_up(f"PyTorch's profiler failed: {error!r}")

    def _answer(self, step: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._socket.connect(self._path)
        hello = self._recorder.hello
        offer = {"type": "tracer", "run": hello["run"], "id": self._id, "rank": hello["rank"]}
        try:
            check_process(self._force)
        except RefusalError as refusal:
            self._say({**offer, "refusal": str(refusal)[:256]})
            return self._finish()
        self._say(offer)
        self._next = self._wait

    def _wait(self, step: int) -> None:
        self._listen()
        if self._plan and step >= self._plan["after_step"] and self._recorder.is_counting:
            self._report()  # so that the steps before are no part of the pause
            warn_once("tracing a few steps for `mfud profile`, which slows them")
            self._profiler = Profiler(self._recorder.hello["rank"], self._force, self._yield_to_script)
            self._first_step, self._next = step + 2, self._go_on

    def _go_on(self, step: int) -> None:
        assert self._profiler
        self._listen()
        self._report()
        if step + 1 < self._first_step + self._plan["steps"]:
            return self._profiler.begin_step(step + 1)
        self._profiler.stop(detach=True)
        self._recorder.poll()  # the device has caught up, so the daemon hears of every step before it ends the pause
        self._file = self._profiler.export()
        self._say({"type": "traced", "first_step": self._first_step, "attached": self._profiler.stays_attached})
        self._sender = threading.Thread(target=self._send, args=(self._file,), name="mfud-trace", daemon=True)
        self._sender.start()
        self._next = self._settle

    def _settle(self, step: int) -> None:
        self._settled_steps += 1
        if self._settled_steps <= _SETTLING_STEPS:
            self._report()  # so that the pause ends with the steps that were slowed
        elif not (self._sender and self._sender.is_alive()):
            self._finish()

    def _report(self) -> None:
        if self._recorder.is_counting:  # a pause of the script's is reported when it ends
            self._recorder.report()
            self._recorder.poll()  # on a GPU, earlier reports wait to be sent

    def _listen(self) -> None:
        """Takes the plan once it has come, and raises if the trace is called off."""
        assert self._socket
        with contextlib.suppress(BlockingIOError):
            while len(self._received) < _MOST_ORDER_BYTES and (chunk := self._socket.recv(_MOST_ORDER_BYTES)):
                self._received += chunk
            raise ConnectionError
        if not self._plan and self._received.endswith(b"\n"):
            self._plan = json.loads(self._received)
            if "after_step" not in self._plan:
                raise ConnectionError

    def _say(self, message: dict[str, Any]) -> None:
        assert self._socket
        self._socket.sendall(encode(message), socket.MSG_NOSIGNAL)  # the few short lines always fit

    def _send(self, file: BinaryIO) -> None:
        assert self._socket
        packer = zlib.compressobj(1, wbits=31)
        with contextlib.suppress(OSError, ValueError):
            self._socket.settimeout(_SEND_SECONDS)
            while chunk := file.read(_CHUNK_BYTES):
                self._socket.sendall(packer.compress(chunk), socket.MSG_NOSIGNAL)
            self._socket.sendall(packer.flush(), socket.MSG_NOSIGNAL)
        self._close_files()

    @guarded
    def pause(self, name: str) -> None:
        """An evaluation would fill the trace, and count as a part of its steps."""
        if self._next == self._go_on and not self._force:
            self._give_up(f"the pause `{name}` began during the trace; ask again, or trace it too with --force")

    def _yield_to_script(self) -> None:
        # To detach CUPTI now would pull it from under the profiler that is starting.
        self._give_up("the script's own profiler started", detach=False)

    def _give_up(self, why: str, detach: bool = True) -> None:
        if self._profiler:
            guarded(self._profiler.stop)(detach)
        if self._socket:
            with contextlib.suppress(OSError):
                self._say({"type": "untraced", "why": why[:256]})
        self._close_files()
        self._next = self._settle

    @guarded
    def close(self) -> None:
        """Training is over, so a wait for the trace to be sent costs it nothing."""
        if self._sender:
            self._sender.join(_CLOSING_SECONDS)
        else:
            # No CUDA call may follow, and PyTorch's thread would wait for one to detach CUPTI in.
            self._give_up("training ended before the trace did", detach=False)
        self._finish()

    def _finish(self) -> None:
        if self._profiler:
            guarded(self._profiler.finish_detaching)()
        self.abandon()

    def abandon(self) -> None:
        """Also for a forked child, which must neither keep the connection open nor the file on disk."""
        self._close_files()
        self._recorder.trace = self.successor

    def _close_files(self) -> None:
        for each in (self._socket, self._file):
            if each:
                with contextlib.suppress(OSError):
                    each.close()
