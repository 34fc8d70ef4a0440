"""Finds out whether the program is failing, and of what.

Python tells its exit handlers of an uncaught exception, but not of `sys.exit(1)`, which is how Hydra and
`multiprocessing.spawn` end a process that raised. So `sys.exit` and `exit` are wrapped, to take a note and no more.
"""

from __future__ import annotations

import builtins
import contextlib
import opcode
import os
import re
import sys
import threading
import traceback
from types import FrameType
from typing import Any, Callable

from mfud import _job

_PACKAGE_FOLDER = re.compile(r".*/(site|dist)-packages/")
_SECRET = re.compile(
    r"(?<=://)[^/\s]*(?=@)|(?<=\?)\S*=\S*|\bhf_\w{30,}|(?<=Bearer )\S+"
    r"|\b\w*(token|key|secret|password)=\S+",
    re.IGNORECASE,
)

_last_exit: tuple[dict[str, Any], FrameType] | None = None
"""The failure that the main thread's latest call of `sys.exit` stood for, and the program's outermost frame."""


def describe(error: BaseException | None) -> dict[str, Any] | None:
    """The protocol's `failure`, or None if `error` is a way of finishing."""
    if error is None or isinstance(error, (StopIteration, GeneratorExit)):
        return None
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        return {**(describe(error.__context__) or {}), "exit_code": code % 256} if code % 256 else None
    failure = {"exception": _job.label(type(error).__name__)}
    with contextlib.suppress(Exception):  # an exception's `__str__` may raise
        places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        own = [(code, line) for code, line in places if _is_the_users(code.co_filename)]
        for code_object, line in (own or places)[-1:]:
            file = os.path.basename(code_object.co_filename)
            failure["location"] = _job.label(f"{file}:{line} in {code_object.co_name}")
        if message := str(error).strip().partition("\n")[0][:1024]:
            failure["message"] = _job.label(_SECRET.sub("[redacted]", message))
    return failure


def _is_the_users(file: str) -> bool:
    return not (
        _PACKAGE_FOLDER.match(file) or file.startswith((os.path.dirname(os.__file__), os.path.dirname(__file__)))
    )


def failure_now() -> dict[str, Any] | None:
    """What is being raised or handled at this moment."""
    return describe(sys.exc_info()[1])


def failure_at_exit() -> dict[str, Any] | None:
    """What has ended the program. Python keeps an uncaught exception, as a prompt keeps any."""
    if hasattr(sys, "ps1"):
        return None
    if _last_exit and not _has_returned(_last_exit[1]):
        return _last_exit[0]
    return failure_now() or describe(getattr(sys, "last_value", None))


def _has_returned(frame: FrameType) -> bool:
    """If the outermost frame has, someone caught the `SystemExit`."""
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


class _NotedExit:
    def __init__(self, leave: Callable[..., Any]) -> None:
        self.__wrapped__ = leave
        self.__name__ = "exit"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except SystemExit as error:
            with contextlib.suppress(Exception):
                _note(error)
            raise

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _current_exit, ()


def _current_exit() -> Any:
    return sys.exit


def _note(error: SystemExit) -> None:
    global _last_exit
    if threading.current_thread() is not threading.main_thread():
        return
    failure = describe(error)
    *_, (outermost, _) = traceback.walk_stack(sys._getframe())
    # multiprocessing catches a worker's exit, and exits again with the same code.
    if not (failure and _last_exit and "exception" not in failure and failure.items() <= _last_exit[0].items()):
        _last_exit = (failure, outermost) if failure else None


def watch_exits() -> None:
    for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(owner, name) and not isinstance(getattr(owner, name), _NotedExit):
            setattr(owner, name, _NotedExit(getattr(owner, name)))


def forget_exits() -> None:
    global _last_exit
    _last_exit = None
