"""Keeps one rank's steps, totals and pauses, and decides when to report them. The Tracker and integrations call it."""

from __future__ import annotations

import math
from functools import partial
from threading import get_ident
from time import monotonic, sleep
from typing import Any, Callable

from mfud import _batch, _device, _ending, _hello, _job, _model, _rank, _stacks, _totals, _wandb
from mfud._gpu_clock import GpuClock
from mfud._guard import guarded, warn_of, warn_once
from mfud._host import Host
from mfud._link import Link
from mfud._parts import STEP_END, Mark, Parts
from mfud._pauses import Pauses

_REPORT_SECONDS = 1.0
_MOST_UNREPORTED_STEPS = 65_536
# Replies that nobody waits for are still read this often, so that errors are shown and the socket does not fill up.
_READ_SECONDS, _READ_REPORTS = 2.0, 32
_AWAITED_READ_SECONDS = 0.1
_LOOK_SECONDS, _SUFFERING, _HOST_SECONDS = 0.5, 0.05, ("garbage_collection", "cpu_wait", "cpu_throttled", "compiling")
_WHO, _WHAT = ("run", "rank"), ("model", "lora", "flops_per_token")
_CLOSING_POLLS, _CLOSING_POLL_SECONDS = 200, 0.005


class Recorder:
    """Takes the keywords of `Tracker`. No method raises, and none but `add` may be traced by torch.compile."""

    def __init__(self, owner: _rank.Owner, /, enabled: bool = True, socket: Any = None, **options: Any) -> None:
        self.is_open = False
        self.is_counting = False
        """Whether it is open and not in a pause."""
        self.link = Link(socket)
        self.on_close: Callable[[], None] | None = None
        self.on_pause: Callable[[], None] = lambda: None
        """Called when a pause has begun or ended."""
        self.on_poll: Callable[[], None] = lambda: None
        self.trace: Any = None
        """A `_trace.Trace`, while `mfud profile` has one under way."""
        self.link.on_trace = self._begin_trace
        self.on_look: Callable[[], None] | None = None
        """Called at the start, after the first step, and then about twice a second."""
        self.on_abandon: list[Callable[[], None]] = []
        self.sums: dict[Any, Any] = {}
        """Those of the step under way."""
        self._ended: list[dict[Any, Any]] = []
        """Those of the steps since the last report. They are added up together, which costs each step less."""
        self.totals = _totals.Totals()
        self.parts = Parts(monotonic())
        self.parts.is_on = False
        self.overhead = 0.0
        """The seconds that the client has taken since it was last added to the totals."""
        self._pauses = Pauses()
        self._host: Host | None = None
        if enabled and not _job.disabled() and _rank.may_claim(owner):
            try:
                self._open(owner, **options)
            except Exception as error:
                self.abandon()
                warn_once(f"this run is not tracked: {error}")

    def _open(self, owner: _rank.Owner, model: Any, device: Any = None, wandb: Any = False, **declared: Any) -> None:
        self.hello = hello = _hello.compose(model, {**declared, "group": declared.get("group") or _wandb.group(wandb)})
        self.layout = _hello.layout(hello)
        self.totals.seq_len, self._log_every = hello.get("seq_len", 0), hello["log_every"]
        self._step: int = hello["first_step"]
        self._last_warmup_step: int = self._step + hello["warmup_steps"]
        self._find_device: Any = partial(_device.locate, device, model if _model.is_module(model) else None)
        """Kept until the first step has shown where the model runs."""
        self._device = self._find_device(training=False)
        self.link.set_hello({**hello, "device": self._device.fields})
        if wandb:
            self.link.on_reply("window", _wandb.WandbLog(wandb, hello["rank"]).log_to_wandb)
        _rank.claim(self, owner)
        self.is_open = self.is_counting = True
        self._host = Host()
        self._unread_reports, self._next_read_time = 0, 0.0
        self._opened_at = self._last_boundary = monotonic()  # a boundary is the end of a step, or either end of a pause
        self._last_look_time = self._next_look_time = self._opened_at
        self.parts = Parts(self._opened_at)
        self.report()

    def follows_in_a_sweep(self, earlier: Recorder) -> bool:
        """Whether this is the next model of the same run and rank, so that the `earlier` one is done."""
        same = {key for key in (*_WHO, *_WHAT) if self.hello.get(key) == earlier.hello.get(key)}
        return same.issuperset(_WHO) and not same.issuperset(_WHAT) and not self._step

    def add(self, name: str, amount: float) -> None:
        """Adds to the total of this name in a report, as part of the step under way."""
        if self.is_counting:
            self.sums[name] = self.sums.get(name, 0) + amount

    @guarded
    def add_batch(self, batch: Any, /, part: str | None = None, **given: Any) -> None:
        """Counts a micro-batch, for the model or one of its parts. Numbers that are `given` win over the batch's."""
        if not self.is_counting:
            return
        if part is not None and part not in self.hello.get("parts", {}):
            raise ValueError(f"{part!r} is not among the tracker's parts")
        began, totals, step = monotonic(), self.totals, self.sums
        event, counts = _batch.begin_count(batch, given, self.layout)
        totals.put_off(lambda: _totals.add(counts(), None if part is None else ("parts", part), step), event)
        self.overhead += monotonic() - began

    def amend_hello(self, **fields: Any) -> None:
        """The next report opens a new connection with these fields changed. The attempt goes on."""
        self.hello.update(fields)
        self.link.set_hello({**self.hello, "device": self._device.fields})

    def step(self) -> None:
        """Most steps only put their sums aside and leave a mark."""
        if not self.is_open:
            return
        self._step += 1
        self._last_boundary = now = monotonic()
        self._ended.append(self.sums)
        self.sums = {}
        if self._step >= self._next_busy_step or now >= self._next_busy_time:
            self._end_busy_step(now)
        elif len(marks := self.parts.marks) > 1:  # `Parts.end_step` for the host's clock, without the cost of a call
            marks.append((STEP_END, now, None))
        else:
            marks[0] = (STEP_END, now, None)

    def _end_busy_step(self, now: float) -> None:
        try:  # not `guarded`, which would be one more call
            if self._find_device:
                self._confirm_device(self._find_device(training=True))
            self.parts.end_step(now)
            if self.totals.is_overdue:
                self.totals.catch_up()
            # Inside a pause, the report at its end will tell of this step, unless very many come first.
            is_due = self._step >= self._next_report_step or now >= self._next_report_time
            if is_due and (self.is_counting or len(self._ended) > _MOST_UNREPORTED_STEPS):
                self.report()
            if now >= self._next_read_time or self.link.backlog or self.link.messages:
                self.poll()
            if self.trace:
                self.trace.step(self._step)
            if not self._next_busy_step:
                self._plan()
        except Exception as error:
            warn_of("step", error)

    def _plan(self) -> None:
        """Finds the next step that has more to do than to be counted."""
        link, report_time, read_time = self.link, self._next_report_time, self._next_read_time
        is_busy = self._find_device or self.trace or self.totals.is_overdue or link.backlog or link.messages
        self._next_busy_step: int = 0 if is_busy or self.parts.gpu or not self.is_counting else self._next_report_step
        self._next_busy_time: float = report_time if report_time < read_time else read_time

    @guarded
    def _begin_trace(self, order: dict[str, Any], path: str) -> None:
        from mfud._trace import take_order

        take_order(self, order, path)
        self._plan()

    def _confirm_device(self, device: _device.Device) -> None:
        """Only after a step is it certain where the model runs: it may have been moved, or a GPU be left unused."""
        has_moved, self._device, self._find_device = device.fields != self._device.fields, device, None
        self.parts.thread, self.parts.has_host_clock = get_ident(), device.clock == "host"
        if isinstance(device.clock, int) and self._host:
            self.parts.gpu, self._host.gpu = GpuClock(device.clock), device.clock
        if self.on_look:
            self.on_look()
        if has_moved:
            self.amend_hello()

    @guarded
    def begin_pause(self, name: str) -> None:
        """Pauses nest, and an end without a beginning is ignored."""
        if self.is_open and self._pauses.begin(name, now := monotonic()):
            self.parts.pause()
            self._look_around()
            self.is_counting, self._last_boundary = False, now
            self.on_pause()
            if self.trace:
                self.trace.pause(name)
            self.report()
            self.poll()
            if self.totals.waiting:
                # No call may come to send that report until the pause is over, and silence would look like a stall.
                self.link.repeat_report(pause=self._pauses.current)

    @guarded
    def end_pause(self) -> None:
        if self.is_open and self._pauses.end(now := monotonic()):
            self.parts.resume()
            self._look_around()
            self.is_counting, self._last_boundary = True, now
            self.on_pause()
            self.report()
            self.poll()

    def report(self) -> None:
        """Sends the totals of the steps that are complete."""
        began, step, every, now = monotonic(), self._step, self._log_every, self._last_boundary
        self._next_report_step: int = step - step % every + every
        if step < self._last_warmup_step:
            self._next_report_step = min(self._next_report_step, self._last_warmup_step)
        self._next_report_time = now + _REPORT_SECONDS
        self._unread_reports += 1
        if self._unread_reports >= _READ_REPORTS:
            self._next_read_time = 0.0
        elif self.link.handlers:  # its window comes in time for the next step
            self._next_read_time = math.nextafter(now, math.inf)
        _stacks.yield_to_script()
        if now >= self._next_look_time or step <= self._last_warmup_step:
            self._look_around()
        t, fields, totals, parts = now - self._opened_at, self._pauses.fields, self.totals, self.parts
        steps, self._ended, marks = self._ended, [], parts.take() if len(parts.marks) > 1 else []
        if parts.gpu or totals.waiting:
            last_event = next((mark[2] for mark in reversed(marks) if mark[2]), None) if parts.gpu else None
            totals.in_order(partial(self._send, step, t, fields, steps, marks), last_event)
        else:
            self._send(step, t, fields, steps, marks)
        self._plan()
        self.overhead += monotonic() - began

    def _look_around(self) -> None:
        """Does what is too dear for every report. What the host suffered in a pause is dropped."""
        now, grown, lost = self._last_boundary, self._host.since_last() if self._host else {}, 0.0
        for name in _HOST_SECONDS:
            lost += grown.get(name, 0.0)
        # A host that suffers is looked at for each report, so that the loss shows in the windows that had it.
        suffers = lost > _SUFFERING * (now - self._last_look_time)
        self._last_look_time, self._next_look_time = now, now if suffers else now + _LOOK_SECONDS
        if self.parts.gpu:
            self.overhead, self.parts.gpu.overhead = self.overhead + self.parts.gpu.overhead, 0.0
        if self.overhead > 0:
            grown["overhead"], self.overhead = self.overhead, 0.0
        if self.is_counting:
            self._ended.append(grown)
        if self.on_look:
            self.on_look()

    def _send(self, step: int, t: float, fields: Any, steps: list[dict[Any, Any]], marks: list[Mark]) -> None:
        if len(marks) > 1:
            steps.append(self.parts.seconds(marks))
        self.link.report(self.totals.report(step, t, fields, steps))

    @guarded
    def poll(self) -> None:
        """Takes in what the device has finished, sends what is ready to go, and reads the replies that have come."""
        if self.is_open:
            self._unread_reports = 0
            self._next_read_time = self._last_boundary + (
                _AWAITED_READ_SECONDS if self.link.handlers else _READ_SECONDS
            )
            self.totals.catch_up()
            self.link.poll()
            self.on_poll()
            self._plan()

    @guarded
    def close(self, finished: bool, failure: dict[str, Any] | None = None) -> None:
        """Sends the last totals. The daemon shows the rank as lost unless it has `finished`."""
        if self.on_close:
            guarded(self.on_close)()
        if not self.is_open:
            return
        try:
            if not finished:
                # At once: the last totals may wait behind a device that hangs.
                self.link.repeat_report(failure=failure or _ending.failure_now() or {})
            if self.trace:
                self.trace.close()
            while self._pauses.current:
                self.end_pause()
            self._look_around()
            self.report()
            # Training is over, so a moment spent on the device's last counts, or on the daemon, costs it nothing.
            for _ in range(_CLOSING_POLLS):
                self.poll()
                if not (self.totals.waiting or (finished and self._waits_for_daemon())):
                    break
                sleep(_CLOSING_POLL_SECONDS)
            self.link.say_last_words(bye=finished)
        finally:
            self.abandon()

    def _waits_for_daemon(self) -> bool:
        """Whether a message has yet to be sent, or a handler has yet to hear of the last whole window."""
        link, last = self.link, self._step - self._step % self._log_every
        wants_window = "window" in link.handlers and self.hello["replies"] and last > self._last_warmup_step
        lacks_window = wants_window and link.latest_window().get("step", 0) < last
        return bool(link.connection and (link.messages or lacks_window))

    def abandon(self) -> None:
        """Stops for good, without a word to the daemon."""
        self.link.abandon()
        if self.trace:
            self.trace.abandon()
        _rank.recorders.pop(self, None)
        self.is_open = self.is_counting = False
        self.parts.is_on, self._find_device = False, None
        if self._host:
            self._host.close()
        while self.on_abandon:
            guarded(self.on_abandon.pop())()
