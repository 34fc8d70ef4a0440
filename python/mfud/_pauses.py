"""The seconds spent in each named pause, kept within what the protocol accepts."""

from __future__ import annotations

from mfud import _job
from mfud._guard import warn_once

_PHASES = ("train", "warmup", "restart")
_MOST_NAMES = 16
_OVERFLOW = "other"


class Pauses:
    def __init__(self) -> None:
        self.current = ""
        self.fields: dict[str, object] = {}
        """A report's `paused` and `pause`, where it has them. It is replaced, never changed."""
        self._seconds: dict[str, float] = {}
        self._depth = 0
        self._began = 0.0

    def begin(self, name: object, now: float) -> bool:
        """Returns whether this is the outermost pause."""
        self._depth += 1
        if self._depth == 1:
            self.current, self._began = self._accepted(_job.label(name)), now
            self.fields = {**self.fields, "pause": self.current}
        return self._depth == 1

    def end(self, now: float) -> bool:
        """Returns whether that was the outermost pause."""
        if self._depth != 1:
            self._depth = max(self._depth - 1, 0)
            return False
        self._seconds[self.current] = self._seconds.get(self.current, 0.0) + now - self._began
        self._depth, self.current = 0, ""
        self.fields = {"paused": dict(self._seconds)}
        return True

    def _accepted(self, name: str) -> str:
        if not name or name in _PHASES:
            warn_once(f"a pause cannot be called {name!r}, so it is booked as {_OVERFLOW!r}")
        elif name in self._seconds or name == _OVERFLOW or len(self._seconds.keys() - {_OVERFLOW}) < _MOST_NAMES - 1:
            return name
        else:
            warn_once(f"there are too many names of pauses, so further ones are booked as {_OVERFLOW!r}")
        return _OVERFLOW
