"""Times steps by a GPU's own clock, with events that are polled and never waited for.

Each event costs the host some microseconds, so of short steps only a sample is timed, and stands for the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from random import Random
from time import monotonic
from typing import Any

from mfud import _cuda

# One event is spent on this much training, which keeps them at about a thousandth of it.
_SECONDS_FOR_AN_EVENT = 0.025
_FIRST_STEPS_TIMED = 3
_WAIT, _BETWEEN = "data_wait", "between_steps"
_WEIGHT_OF_A_SAMPLE, _WEIGHT_OF_A_STEP = 0.2, 0.02


class GpuClock:
    def __init__(self, ordinal: int) -> None:
        self.overhead = 0.0
        """The seconds that the events have cost the host."""
        self._ordinal = ordinal
        self._is_timing = False
        self._steps = self._events_in_step = self._events_in_sample = 0
        self._began = self._mean_step_seconds = 0.0
        self._usual: dict[str, float] = {}
        """The seconds of each part in a step, as a running mean of those that were timed."""
        self._chance = Random()  # the script's own random numbers stay as they are

    def event(self) -> Any:
        """One at this point of the device's work, if the step is timed."""
        if not self._is_timing:
            return None
        began, event = monotonic(), _cuda.mark_time(self._ordinal)
        self._events_in_step += 1
        self.overhead += monotonic() - began
        return event

    def end_step(self, now: float, had_marks: bool) -> Any:
        """Decides whether the next step is timed, and returns the event between the two if either is."""
        was_timed = self._is_timing
        if was_timed:
            self._events_in_sample = self._events_in_step
        self._steps += 1
        weight = 1.0 if self._steps <= _FIRST_STEPS_TIMED + 1 else _WEIGHT_OF_A_STEP
        self._mean_step_seconds += (now - self._began - self._mean_step_seconds) * weight
        # By chance, since a timer would fall in step with a periodic slowdown and never see it.
        is_drawn = self._chance.random() * self._events_in_sample * _SECONDS_FOR_AN_EVENT < self._mean_step_seconds
        times_next = had_marks and (is_drawn or self._steps <= _FIRST_STEPS_TIMED)
        self._is_timing, self._began, self._events_in_step = was_timed or times_next, now, 0
        event = self.event()
        self._is_timing = times_next
        return event

    def read(self, events: Sequence[Any]) -> list[float] | None:
        """The times of a step's events, if it was timed throughout. All but the last go back to the pool."""
        try:
            return [events[0].elapsed_time(each) / 1000 for each in events] if all(events) else None
        except RuntimeError:  # one is on another stream, and has not been reached
            return None
        finally:
            _cuda.reuse(self._ordinal, set(events[:-1]) - {None, events[-1]})

    def settle(self, on_host: dict[str, float], timed: dict[str, float] | None) -> dict[str, float]:
        """The seconds of each part of one step. A wait for data costs only what the device's queue does not hide."""
        usual = self._usual
        if timed:
            weight = _WEIGHT_OF_A_SAMPLE if usual.keys() == timed.keys() else 1.0
            self._usual = {part: own * weight + usual.get(part, 0.0) * (1 - weight) for part, own in timed.items()}
            return timed
        work = {part: seconds for part, seconds in usual.items() if part not in (_WAIT, _BETWEEN)}
        working, whole = sum(work.values()), sum(on_host.values())
        if working <= 0:
            return {_WAIT: on_host[_WAIT]} if _WAIT in on_host else {}
        idle = {_BETWEEN: usual[_BETWEEN]} if _BETWEEN in usual else {}
        # A rare long wait is not left to the sample: it is what the step took beyond the usual.
        if _WAIT in on_host:
            idle[_WAIT] = min(max(whole - working - idle.get(_BETWEEN, 0.0), 0.0), on_host[_WAIT])
        # The host's steps are uneven where it runs ahead, so these are right only in sum.
        rest = whole - sum(idle.values())
        return {**idle, **{part: rest * seconds / working for part, seconds in work.items()}}
