"""Decides which recorder reports for this process, and ends the open ones when the process exits or forks."""

from __future__ import annotations

import atexit
import enum
import functools
import os
import sys
from typing import Any, Callable

from mfud import _ending, _job, _stacks

Owner = enum.Enum("Owner", "SCRIPT CALLBACK INJECTED_CALLBACK PLAIN_LOOP")
"""Who made a recorder: the script, a callback that the script added, or `mfud run` for a trainer or a plain loop."""
_INJECTED = (Owner.INJECTED_CALLBACK, Owner.PLAIN_LOOP)

recorders: dict[Any, Owner] = {}
"""The open recorders. Only a script's own may be open beside another."""
stop_plain_loop: Callable[[], None] | None = None
"""Set while `mfud run` looks for a plain loop, which it may do before it has a recorder to close."""


def may_claim(owner: Owner) -> bool:
    """What mfud has injected never reports beside a Tracker of the script's own."""
    return owner not in _INJECTED or Owner.SCRIPT not in recorders.values()


def claim(recorder: Any, owner: Owner) -> None:
    """Notes `recorder` as open, after closing those that must make way for it."""
    _register_process_hooks()
    if stop_plain_loop and owner is not Owner.PLAIN_LOOP:
        stop_plain_loop()
    for other, its_owner in tuple(recorders.items()):
        if its_owner in _INJECTED or recorder.follows_in_a_sweep(other):
            other.close(finished=True)
        elif its_owner is Owner.CALLBACK and owner is not Owner.SCRIPT:
            other.close(finished=False)  # its training ended in an exception, or it would have been closed
    recorders[recorder] = owner
    # A process that multiprocessing has forked ends without running `atexit`.
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _close_at_exit, exitpriority=0)


def has_crashed() -> bool:
    """At exit, whether the program has failed."""
    return _ending.failure_at_exit() is not None


def _close_at_exit() -> None:
    failure = _ending.failure_at_exit()
    for recorder in tuple(recorders):
        recorder.close(finished=failure is None, failure=failure)


def _leave_to_parent() -> None:
    for recorder in tuple(recorders):
        recorder.abandon()
    _stacks.forget()
    _ending.forget_exits()


@functools.cache
def _register_process_hooks() -> None:
    # Without a goodbye, the daemon shows the rank as lost.
    atexit.register(_close_at_exit)
    if hasattr(os, "register_at_fork"):
        # A forked loader worker that kept the socket open would hide its parent's death.
        os.register_at_fork(after_in_child=_leave_to_parent)


# Now and not with the first recorder: `sys.exit(main())` looks the function up before `main` runs.
if not _job.disabled():
    _ending.watch_exits()
