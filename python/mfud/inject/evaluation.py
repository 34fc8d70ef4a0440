"""Tells evaluation from training in a plain loop, and makes it the pause `eval`."""

from __future__ import annotations

from mfud import _torch
from mfud.integrations.session import Session
from mfud.integrations.timing import Timing


class Evaluation:
    def __init__(self, session: Session, timing: Timing) -> None:
        self._session, self._timing = session, timing
        self._calls_in_a_row = 0
        self._is_paused = False
        self._on_fetch = _torch.hook_safe(self._before_fetch)
        session.before_call, timing.before_pass = self._before_call, _torch.hook_safe(self._before_pass)

    def _before_call(self, is_training: bool) -> None:
        """A single call in evaluation mode may be a teacher's pass, which is training time."""
        if is_training:
            return self._end()
        self._calls_in_a_row += 1
        self._timing.before_fetch = self._on_fetch
        if self._calls_in_a_row > 1:
            self._begin()

    def _before_pass(self) -> None:
        """A new pass over a loader, with the model in evaluation mode, is an evaluation from its first moment."""
        if self._session.is_in_evaluation_mode():
            self._begin()
        else:
            self._end()

    def _before_fetch(self) -> None:
        if not self._session.is_in_evaluation_mode():
            self._end()

    def _begin(self) -> None:
        # In the middle of a step, calls in evaluation mode are part of the step's work.
        if not self._is_paused and not self._session.batches:
            self._is_paused, self._timing.before_fetch = True, self._on_fetch
            self._session.begin_evaluation()

    def _end(self) -> None:
        self._calls_in_a_row, self._timing.before_fetch = 0, None
        if self._is_paused:
            self._is_paused = False
            self._session.end_pause()
