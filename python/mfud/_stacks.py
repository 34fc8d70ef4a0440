"""Lets the daemon ask a hung rank for its stack, with no thread, no ptrace and no knowledge of its process id.

The daemon gets two pipes. A byte in the first makes the kernel signal the training thread, and `faulthandler`, which
needs no GIL, writes that thread's stack into the second. None of this can end or block the process:

- The signal is SIGURG, which is ignored wherever the handler is gone, as after `exec` or late in the exit.
- Only the signalled thread is dumped. Reading the frames of other threads while they run can crash.
- This process holds both ends of both pipes, so a daemon that dies causes no signal and no SIGPIPE.
- A write to a full pipe is dropped.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import os
import signal
import socket
import struct
import sys
import threading

from mfud import _job

_F_SETOWN_EX, _F_OWNER_TID = 15, 0  # from <fcntl.h>, the same on every Linux

_answers: tuple[int, int] | None = None
"""Never closed while the handler is in place, or it could write into whatever file gets the number next."""
_questions: tuple[int, int] | None = None
_offered_on: socket.socket | None = None


def offer(connection: socket.socket, lines: bytes) -> int:
    """Sends the pipes with a connection's first `lines`, and returns the bytes sent. An old daemon just closes them."""
    global _answers, _questions, _offered_on
    if _offered_on is not None or sys.platform != "linux" or _job.is_off("MFUD_STACKS"):
        return 0
    import fcntl

    try:
        if _signal_is_taken():
            return 0
        if _answers is None:
            _answers = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            faulthandler.register(signal.SIGURG, _answers[1], all_threads=False)
        _questions, _offered_on = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC), connection
        fcntl.fcntl(_questions[0], fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(_questions[0], _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, threading.get_native_id()))
        fcntl.fcntl(_questions[0], fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        pipes = struct.pack("ii", _questions[1], _answers[0])
        return connection.sendmsg([lines], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, pipes)], socket.MSG_NOSIGNAL)
    except (OSError, RuntimeError, AttributeError):
        withdraw(connection)
        return 0


def yield_to_script() -> None:
    """Stops the questions if the script has come to handle the signal itself."""
    # The wrappers in `signal` turn the answer into an enum, which would be a fifth of a report's cost.
    if _questions and _signal.getsignal(_signal.SIGURG) != _signal.SIG_DFL:
        withdraw(_offered_on)


def withdraw(connection: socket.socket | None) -> None:
    global _questions, _offered_on
    if _questions and connection is _offered_on:
        ends, _questions, _offered_on = _questions, None, None
        _close(ends)


def forget() -> None:
    """In a forked child, whose stack must not be taken for its parent's."""
    global _answers
    withdraw(_offered_on)
    if _answers and signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        faulthandler.unregister(signal.SIGURG)
        ends, _answers = _answers, None
        _close(ends)


def _close(ends: tuple[int, int]) -> None:
    for end in ends:  # the reading end first, since closing the other would signal it
        with contextlib.suppress(OSError):
            os.close(end)


def _signal_is_taken() -> bool:
    if signal.getsignal(signal.SIGURG) != signal.SIG_DFL or signal.SIGURG in signal.pthread_sigmask(
        signal.SIG_BLOCK, ()
    ):
        return True
    # Python does not know of a handler that a library has installed, as Go's runtime does.
    with open("/proc/self/status", "rb") as status:
        caught = [int(line.split()[1], 16) for line in status if line.startswith(b"SigCgt:")]
    return _answers is None and any(mask >> (signal.SIGURG - 1) & 1 for mask in caught)
