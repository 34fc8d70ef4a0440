"""Splits training time into the parts of a step: data, forward, backward, optimizer, generation and between steps.

A step only leaves marks, each saying what begins at that moment. They are turned into seconds once for each report,
which costs the trainer far less than a little arithmetic between its operators.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from threading import get_ident
from time import monotonic
from typing import Any

from mfud._gpu_clock import GpuClock

# These are timed from their beginning to their end. Each is named after its total in a report.
DATA, FORWARD, BACKWARD, GENERATION = TIMED = ("data_wait", "forward", "backward", "generation")
# The gaps between those belong to one part or another, by what comes before and after.
UPDATED, STEP_END, AWAITING, PAUSE = "after an update", "after a step", "awaiting a batch", "pause"
_AFTER = {part: f"after {part}" for part in TIMED}
_UNSEEN = "unseen"
_MOST_MARKS = 1 << 17

Mark = tuple[str, float, Any]
"""What begins, the host's time, and the GPU's event if the step is timed by the GPU's clock."""


class Parts:
    def __init__(self, now: float) -> None:
        self.marks: list[Mark] = [(STEP_END, now, None)]
        self.thread = get_ident()
        """The one that trains. Another, which may prefetch batches, keeps nobody waiting."""
        self.part: str | None = None
        """The outermost of those that have begun."""
        self.is_on = True
        self.gpu: GpuClock | None = None
        self.has_host_clock = False
        """Whether the host's clock times the device's work, as on a CPU."""
        self._before_pause = STEP_END

    def begin(self, part: str) -> bool:
        """Returns whether `end` must follow. A part inside another belongs to the outer one."""
        if self.part or get_ident() != self.thread:
            return False
        self.part = part
        if self.is_on:
            if len(self.marks) > _MOST_MARKS:
                self.marks[1:] = [(PAUSE, self.marks[0][1], None)]
            self.marks.append((part, monotonic(), self.gpu and self.gpu.event()))
        return True

    def end(self) -> None:
        part, self.part = self.part, None
        if self.is_on and part:
            self.marks.append((_AFTER[part], monotonic(), self.gpu and self.gpu.event()))

    def mark(self, gap: str) -> None:
        if self.is_on and not self.part and get_ident() == self.thread and len(self.marks) <= _MOST_MARKS:
            self.marks.append((gap, monotonic(), self.gpu and self.gpu.event()))

    def was_waiting_for_data(self) -> None:
        """Takes the time since the mark `AWAITING` for a wait."""
        gap, since, event = self.marks[-1]
        if gap == AWAITING:
            self.marks[-1] = (DATA, since, event)
            self.mark(_AFTER[DATA])

    def end_step(self, now: float) -> None:
        marks = self.marks
        if not self.is_on:
            return
        if self.gpu:
            marks.append((STEP_END, now, self.gpu.end_step(now, had_marks=marks[-1][0] != STEP_END)))
        elif len(marks) > 1:
            marks.append((STEP_END, now, None))
        else:
            marks[0] = (STEP_END, now, None)  # nothing was timed, so the report has nothing to split

    def pause(self) -> None:
        self._before_pause = self.marks[-1][0]
        self.marks.append((PAUSE, monotonic(), self.gpu and self.gpu.event()))
        self.is_on = False

    def resume(self) -> None:
        gap = UPDATED if self._before_pause == STEP_END else _AFTER.get(self._before_pause, self._before_pause)
        self.marks.append((self.part or gap, monotonic(), self.gpu and self.gpu.event()))
        self.is_on = True

    def take(self) -> list[Mark]:
        """The marks of the steps that have ended since the last call."""
        marks = self.marks
        last = len(marks) - 1
        while marks[last][0] != STEP_END:
            last -= 1
        self.marks = marks[last:]
        return marks[: last + 1]

    def seconds(self, marks: list[Mark]) -> dict[str, float]:
        """Of each part that is known. On a GPU, call it only once the device has passed their events."""
        labels, times, events = zip(*marks)
        if self.gpu is None:
            on_host = _split(labels, times)
            return _known(on_host) if self.has_host_clock else {DATA: on_host[DATA]} if DATA in on_host else {}
        sums: Any = Counter()
        untimed: Any = Counter()
        ends, untimed_steps = [place for place, label in enumerate(labels) if label == STEP_END], 0
        for step in (slice(first, last + 1) for first, last in zip(ends, ends[1:])):
            on_host = _split(labels[step], times[step])
            if device_times := self.gpu.read(events[step]):
                sums.update(on_device := _split(labels[step], device_times))
                self.gpu.learn(on_host, on_device)
            else:
                untimed.update(on_host)
                untimed_steps += 1
        if untimed_steps:
            sums.update(self.gpu.estimate(untimed, untimed_steps))
        return _known(sums)


def _split(labels: Sequence[str], times: Sequence[float]) -> dict[str, float]:
    """Without a backward pass in sight, any gap may hold one, and so is not taken for anything else."""
    sums: dict[str, float] = {}
    parts = map(_part, labels, labels[1:]) if BACKWARD in labels else labels[:-1]
    for part, began, ended in zip(parts, times, times[1:]):
        sums[part] = sums.get(part, 0.0) + ended - began
    sums.pop(PAUSE, None)
    return sums


@functools.cache
def _part(label: str, following: str) -> str:
    """The part that the time from one mark to the following belongs to."""
    if label in TIMED or label == PAUSE:
        return label
    if following == BACKWARD:
        # The loss is computed here. If the model's call was not seen, this is that too, with whatever preceded it.
        return _UNSEEN if label in (STEP_END, UPDATED, AWAITING) else FORWARD
    if label == _AFTER[BACKWARD] and following in (UPDATED, STEP_END):
        return "optimizer"  # with the clipping of gradients
    if label == following == UPDATED:
        return "optimizer"
    if following in (FORWARD, GENERATION) and label == _AFTER[FORWARD]:
        return FORWARD
    return GENERATION if (label, following) == (_AFTER[GENERATION], GENERATION) else "between_steps"


def _known(sums: dict[str, float]) -> dict[str, float]:
    """`between_steps` tells the daemon that the parts are all there, so it goes only with the whole time accounted."""
    known = {part: max(seconds, 0.0) for part, seconds in sums.items() if part in (*TIMED, "optimizer")}
    if BACKWARD in sums and sums.get(_UNSEEN, 0.0) <= 0.01 * sum(sums.values()):
        known["between_steps"] = max(sums.get("between_steps", 0.0), 0.0)
    return known
