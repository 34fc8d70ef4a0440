"""Trouble in the client becomes one line in the trainer's log, never an exception in its loop."""

from __future__ import annotations

import functools
import logging
import re
import sys
from typing import Any, Callable, TypeVar, cast

_MOST_WARNINGS = 32
_log = logging.getLogger("mfud")
_warned: set[str] = set()

Procedure = TypeVar("Procedure", bound=Callable[..., None])


def warn_once(message: str) -> None:
    """Logs `message`, unless one that differs only in its numbers was logged before."""
    kind = re.sub(r"\d+", "", message)
    if kind not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(kind)
        _log.warning("mfud: %s", "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message))


def warn_of(action: str, error: Exception) -> None:
    warn_once(f"{action} failed, and training goes on: {error!r}")


def warn_if_newer(package: str, newest_known: tuple[int, ...]) -> None:
    """Only as many parts of the imported package's version are compared as `newest_known` has."""
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    if tuple(map(int, re.findall(r"\d+", version)[: len(newest_known)])) > newest_known:
        known = ".".join(map(str, newest_known))
        warn_once(f"{package} {version} is newer than {known}, the last that mfud knows. Check the steps and tokens.")


def guarded(procedure: Procedure) -> Procedure:
    """Turns whatever `procedure` raises into a warning."""

    @functools.wraps(procedure)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        try:
            procedure(*args, **kwargs)
        except Exception as error:
            warn_of(wrapper.__name__.strip("_"), error)

    return cast(Procedure, wrapper)
