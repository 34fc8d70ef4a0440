"""Records the operators that PyTorch runs, with its execution trace observer.

Unlike the profiler, the observer leaves nothing slower behind, and unlike a dispatch mode it changes no result. It
writes to a file in memory, which needs no folder and is gone with the process.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import functools
import gc
import os
import sys
import threading
import zlib
from time import monotonic
from typing import Any

from mfud import _torch
from mfud._guard import guarded
from mfud.integrations.patches import Patches

# A micro-batch of an eager model takes 0.5 to 1 MB a layer, and shrinks some fifty times.
_MOST_BYTES, _MOST_SECONDS = 120 << 20, 120.0
_MOST_PACKED_BYTES = 2600 << 10  # in base64, this leaves room in a line of 4 MiB
_CHUNK_BYTES = 1 << 20
_WATCH_SECONDS = 0.25
_latest: list[Observer] = []


def obstacle() -> str | None:
    """Why nothing can be recorded in this process, if that is so."""
    if os.environ.get("MFUD_RECORD", "1").strip().lower() in ("0", "false", "no", "off"):
        return "MFUD_RECORD=0 turns recording off"
    if missing := _torch.missing_for_recording():
        return f"this PyTorch has no {missing}"
    return None if hasattr(os, "memfd_create") else "this Python cannot make a file in memory"


class Observer:
    """One recording. After any `failure` it is over, and its methods do nothing."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.has_seen_backward = False
        self._patches = Patches()
        self._is_open = self._is_on = False
        self._marker: Any = None
        self._file = -1
        self._began = monotonic()
        try:
            self._open()
        except (OSError, RuntimeError) as error:
            self.fail(f"the recording could not start: {error}")

    def _open(self) -> None:
        torch = sys.modules["torch"]
        if _torch.get("is_profiling")() or _script_has_observer():
            return self.fail("the script's own profiler is running")
        _watch_forks()
        _latest[:] = [self]
        self._file = os.memfd_create("mfud-operators", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self._is_open = _quietly("add_observer", f"/proc/self/fd/{self._file}")
        if not self._is_open:
            return self.fail("PyTorch's observer did not start")
        is_over = threading.Event()
        self._patches.callback(is_over.set)
        threading.Thread(target=_bound, args=(os.dup(self._file), is_over), name="mfud-recording", daemon=True).start()
        # Compiling runs operators of its own, on fake tensors and to time kernels.
        callbacks = _torch.get("compiler_callbacks")
        on_compile = callbacks.register_start_callback(lambda *_: guarded(self.fail)("the model was being compiled"))
        self._patches.callback(_remove_callback, callbacks, on_compile)
        self._patches.notify(torch.Tensor, "backward", after=lambda _: setattr(self, "has_seen_backward", True))
        yield_to_script = lambda _: self.fail("the script's own profiler started")  # noqa: E731
        self._patches.notify(torch.profiler.ExecutionTraceObserver, "register_callback", before=yield_to_script)
        self.switch(on=True)

    @property
    def size(self) -> int:
        return os.fstat(self._file).st_size if self._is_open else 0

    def check_caps(self) -> None:
        if self.size > _MOST_BYTES or monotonic() - self._began > _MOST_SECONDS:
            self.fail(f"a recording may take at most {_MOST_BYTES >> 20} MiB and {_MOST_SECONDS:.0f} s")

    def switch(self, on: bool) -> None:
        if self._is_open and on != self._is_on:
            self._is_on = on
            _quietly("enable_observer" if on else "disable_observer")

    def begin_call(self, number: int) -> None:
        if self._is_on:
            self._marker = _torch.get("enter_marker")(f"mfud::call#{number}")

    def end_call(self) -> None:
        marker, self._marker = self._marker, None
        if marker is not None:
            _torch.get("exit_marker")(marker)

    def fail(self, why: str) -> None:
        self.failure = self.failure or why
        self._stop()
        self._close_file()

    def finish(self) -> str | None:
        """The operators as the protocol takes them, or None after a failure."""
        self.check_caps()
        self._stop()
        if self.failure:
            return None
        packer, packed = zlib.compressobj(3, wbits=31), bytearray()
        for offset in range(0, os.fstat(self._file).st_size, _CHUNK_BYTES):
            packed += packer.compress(os.pread(self._file, _CHUNK_BYTES, offset))
        packed += packer.flush()
        self._close_file()
        if len(packed) > _MOST_PACKED_BYTES:
            self.failure = f"a recording may take at most {_MOST_PACKED_BYTES >> 10} KiB when packed"
        return None if self.failure else base64.b64encode(packed).decode()

    def _stop(self) -> None:
        self.end_call()
        self.switch(on=False)
        self._patches.close()
        if self._is_open:
            self._is_open = False
            _quietly("remove_observer")

    def _close_file(self) -> None:
        file, self._file = self._file, -1
        if file >= 0:
            os.close(file)

    def leave_to_parent(self) -> None:
        """In a forked loader worker, whose operators would else be written into the parent's recording."""
        if self._is_open:
            self.switch(on=False)
            self._is_open = False
            for name in os.listdir("/proc/self/fd"):
                with contextlib.suppress(OSError):
                    if "mfud-operators" in os.readlink(f"/proc/self/fd/{name}"):
                        null = os.open(os.devnull, os.O_WRONLY)
                        os.dup2(null, int(name))  # what its copy of the buffer holds is flushed when it exits
                        os.close(null)


def _bound(file: int, is_over: threading.Event) -> None:
    """Stops the file from growing past its cap, which the trainer's thread checks only between calls of models."""
    with contextlib.suppress(OSError), open(file, "rb", buffering=0):
        while not is_over.wait(_WATCH_SECONDS):
            if os.fstat(file).st_size > _MOST_BYTES:
                fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
                return


def _quietly(name: str, *args: Any) -> Any:
    """Calls the observer, which would log a line each time. What others write to standard error meanwhile is kept."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # there may be no standard error
            undo.callback(os.close, original := os.dup(2))
            undo.callback(os.close, caught := os.memfd_create("mfud-stderr"))
            undo.callback(_pass_on, caught)
            undo.callback(os.dup2, original, 2)
            os.dup2(caught, 2)
        return _torch.get(name)(*args)


def _pass_on(caught: int) -> None:
    lines = os.pread(caught, _CHUNK_BYTES, 0).splitlines(keepends=True)
    if others := b"".join(line for line in lines if b"execution_trace_observer" not in line):
        with contextlib.suppress(OSError):
            os.write(2, others)


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=lambda: _latest[0].leave_to_parent())


def _script_has_observer() -> bool:
    """A process has only one observer, and PyTorch does not tell whether it is taken."""
    cls = sys.modules["torch"].profiler.ExecutionTraceObserver
    return any(type(each) is cls and each.is_registered for each in gc.get_referrers(cls))


def _remove_callback(callbacks: Any, callback: Any) -> None:
    # A new list, since the old one may be being run through just now.
    callbacks.start_callbacks = [each for each in callbacks.start_callbacks if each is not callback]
