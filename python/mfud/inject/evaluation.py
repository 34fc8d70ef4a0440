"""Tells evaluation from training in a plain loop, and makes it the pause `eval`."""

from __future__ import annotations

from mfud.integrations.session import Session


class Evaluation:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._calls_in_a_row = 0
        self._is_paused = False

    def before_call(self, is_training: bool) -> None:
        """A single call in evaluation mode may be a teacher's pass, which is training time."""
        if is_training:
            return self.end()
        self._calls_in_a_row += 1
        if self._calls_in_a_row > 1:
            self._begin()

    def before_fetch(self, new_pass: bool) -> None:
        """A new pass over a loader, with the model in evaluation mode, is an evaluation from its first moment."""
        if not self._session.is_in_evaluation_mode():
            self.end()
        elif new_pass:
            self._begin()

    def _begin(self) -> None:
        # In the middle of a step, calls in evaluation mode are part of the step's work.
        if not self._is_paused and not self._session.batches:
            self._is_paused = True
            self._session.begin_evaluation()

    def end(self) -> None:
        self._calls_in_a_row = 0
        if self._is_paused:
            self._is_paused = False
            self._session.end_pause()
