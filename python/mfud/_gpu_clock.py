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
# At the start, and when steps no longer take what the sample says, so many in a row are timed.
_STEPS_TO_CATCH_UP, _LARGE_CHANGE, _SECONDS_BETWEEN_CATCHING_UP = 10, 0.15, 3.0
_IDLE = ("data_wait", "between_steps")
_WEIGHT_OF_A_SAMPLE, _WEIGHT_OF_A_STEP = 0.2, 0.02

Seconds = dict[str, float]
"""By part."""


class GpuClock:
    def __init__(self, ordinal: int) -> None:
        self.overhead = 0.0
        """The seconds that the events have cost the host."""
        self._ordinal = ordinal
        self._is_timing = False
        self._steps_to_time = _STEPS_TO_CATCH_UP
        self._events_in_step = self._events_in_sample = 0
        self._began = self._mean_step_seconds = self._next_catching_up = 0.0
        self._usual: Seconds = {}
        """In a step, as a running mean of those that were timed."""
        self._usual_on_host: Seconds = {}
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
        weight = 1.0 if self._steps_to_time else _WEIGHT_OF_A_STEP
        self._mean_step_seconds += (now - self._began - self._mean_step_seconds) * weight
        # By chance, since a timer would fall in step with a periodic slowdown and never see it.
        is_drawn = self._chance.random() * self._events_in_sample * _SECONDS_FOR_AN_EVENT < self._mean_step_seconds
        times_next = had_marks and (is_drawn or self._steps_to_time > 0)
        self._steps_to_time = max(self._steps_to_time - times_next, 0)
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

    def learn(self, on_host: Seconds, on_device: Seconds) -> None:
        """Takes in the parts of a step that was timed, by both clocks."""
        weight = _WEIGHT_OF_A_SAMPLE if self._usual.keys() == on_device.keys() else 1.0
        self._usual, self._usual_on_host = (
            {part: own * weight + usual.get(part, 0.0) * (1 - weight) for part, own in step.items()}
            for step, usual in ((on_device, self._usual), (on_host, self._usual_on_host))
        )

    def estimate(self, on_host: Seconds, steps: int) -> Seconds:
        """The parts of so many steps that were not timed. A wait costs only what the device's queue does not hide."""
        usual = {part: seconds * steps for part, seconds in self._usual.items()}
        work, whole = sum(seconds for part, seconds in usual.items() if part not in _IDLE), sum(on_host.values())
        if work <= 0:
            return {part: on_host[part] for part in _IDLE[:1] if part in on_host}
        excess, idle = whole - sum(usual.values()), {}
        if abs(excess) > _LARGE_CHANGE * whole and self._began >= self._next_catching_up:
            self._steps_to_time, self._next_catching_up = _STEPS_TO_CATCH_UP, self._began + _SECONDS_BETWEEN_CATCHING_UP
        # A rare long wait is not left to the sample. It shows on the host, in steps that are longer by as much.
        for part in (part for part in _IDLE if part in on_host):
            grown = on_host[part] - self._usual_on_host.get(part, 0.0) * steps
            explained = min(max(grown, min(excess, 0.0)), max(excess, 0.0))
            idle[part], excess = max(usual.get(part, 0.0) + explained, 0.0), excess - explained
        rest = max(whole - sum(idle.values()), 0.0)
        return {**idle, **{part: rest * seconds / work for part, seconds in usual.items() if part not in _IDLE}}
