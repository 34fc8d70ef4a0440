"""Keeps one rank's steps, totals and pauses, and decides when to report them. The Tracker and integrations call it."""

from __future__ import annotations

from functools import partial
from time import monotonic, sleep
from typing import Any, Callable

from mfud import _batch, _cuda, _device, _ending, _hello, _job, _model, _rank, _wandb
from mfud._guard import guarded, warn_of, warn_once
from mfud._link import Link
from mfud._pauses import Pauses
from mfud._totals import Totals

_REPORT_SECONDS = 1.0
_MOST_UNREPORTED_STEPS = 65_536
# Replies that nobody waits for are still read this often, so that errors are shown and the socket does not fill up.
_READ_SECONDS, _READ_REPORTS = 2.0, 32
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
        self.totals = Totals()
        self._pauses = Pauses()
        self._forward_depth = 0
        self._forward_began: Any = None
        if enabled and not _job.disabled() and _rank.may_claim(owner):
            try:
                self._open(owner, **options)
            except Exception as error:
                self.abandon()
                warn_once(f"this run is not tracked: {error}")

    def _open(self, owner: _rank.Owner, model: Any, device: Any = None, wandb: Any = False, **declared: Any) -> None:
        self.hello = hello = _hello.compose(model, {**declared, "group": declared.get("group") or _wandb.group(wandb)})
        self.layout = _hello.layout(hello)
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
        self._unread_reports, self._next_read_time = 0, 0.0
        self._opened_at = self._last_boundary = monotonic()  # a boundary is the end of a step, or either end of a pause
        self.report()

    def follows_in_a_sweep(self, earlier: Recorder) -> bool:
        """Whether this is the next model of the same run and rank, so that the `earlier` one is done."""
        same = {key for key in (*_WHO, *_WHAT) if self.hello.get(key) == earlier.hello.get(key)}
        return same.issuperset(_WHO) and not same.issuperset(_WHAT) and not self._step

    def now(self) -> float:
        return monotonic()

    def add(self, name: str, amount: float) -> None:
        """Adds to one of `_totals.TOTALS`, as part of the step under way."""
        if self.is_counting:
            sums = self.totals.step
            sums[name] = sums.get(name, 0) + amount

    def add_time(self, name: str, since: float) -> None:
        if (seconds := monotonic() - since) > 0:
            self.add(name, seconds)

    @guarded
    def add_batch(self, batch: Any, /, part: str | None = None, **given: Any) -> None:
        """Counts a micro-batch, for the model or one of its parts. Numbers that are `given` win over the batch's."""
        if not self.is_counting:
            return
        if part is not None and part not in self.hello.get("parts", {}):
            raise ValueError(f"{part!r} is not among the tracker's parts")
        counts = _batch.checked_counts(batch, given, self.layout)
        group = None if part is None else ("parts", part)
        self.totals.when_known(counts, lambda known, step: self.totals.add(known, group, step))

    def amend_hello(self, **fields: Any) -> None:
        """The next report opens a new connection with these fields changed. The attempt goes on."""
        self.hello.update(fields)
        self.link.set_hello({**self.hello, "device": self._device.fields})

    def step(self) -> None:
        if not self.is_open:
            return
        try:  # not `guarded`, which would be one more call in every step
            self._step += 1
            self._last_boundary = now = monotonic()
            totals = self.totals
            totals.ended.append(totals.step)
            totals.step = {}
            if totals.waiting:
                totals.catch_up()
            if self._find_device:
                self._confirm_device(self._find_device(training=True))
            # Inside a pause, the report at its end will tell of this step, unless very many come first.
            is_due = self._step >= self._next_report_step or now >= self._next_report_time
            if is_due and (self.is_counting or len(totals.ended) > _MOST_UNREPORTED_STEPS):
                self.report()
            if now >= self._next_read_time or self.link.backlog or self.link.messages or self.link.handlers:
                self.poll()
            if self.trace:
                self.trace.step(self._step)
        except Exception as error:
            warn_of("step", error)

    @guarded
    def _begin_trace(self, order: dict[str, Any], path: str) -> None:
        from mfud._trace import take_order

        take_order(self, order, path)

    def _confirm_device(self, device: _device.Device) -> None:
        """Only after a step is it certain where the model runs: it may have been moved, or a GPU be left unused."""
        has_moved, self._device, self._find_device = device.fields != self._device.fields, device, None
        if has_moved:
            self.amend_hello()

    @guarded
    def begin_forward(self) -> None:
        """Starts to time a forward pass. Of nested passes only the outermost is timed."""
        if not self._forward_depth and self.is_counting:
            clock = (self._find_device(training=True) if self._find_device else self._device).clock
            if clock == "host":
                self._forward_began = (clock, monotonic())
            elif clock is not None and not _cuda.capturing():
                self._forward_began = (clock, _cuda.mark(clock, timed=True))
        self._forward_depth += 1  # last, since a beginning that has raised needs no end

    @guarded
    def end_forward(self) -> None:
        self._forward_depth = max(self._forward_depth - 1, 0)
        if self._forward_depth or self._forward_began is None:
            return
        (clock, began), self._forward_began = self._forward_began, None
        if clock == "host":
            self.add("forward", monotonic() - began)
        elif not _cuda.capturing():
            ended = _cuda.mark(clock, timed=True)
            self.totals.add_later(ended, lambda: {"forward": began.elapsed_time(ended) / 1000})

    @guarded
    def begin_pause(self, name: str) -> None:
        """Pauses nest, and an end without a beginning is ignored."""
        if self.is_open and self._pauses.begin(name, now := monotonic()):
            self.is_counting, self._forward_began, self._last_boundary = False, None, now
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
            self.is_counting, self._last_boundary = True, now
            self.on_pause()
            self.report()
            self.poll()

    def report(self) -> None:
        """Sends the totals of the steps that are complete."""
        step, every = self._step, self.hello["log_every"]
        self._next_report_step: int = step - step % every + every
        if step < self._last_warmup_step:
            self._next_report_step = min(self._next_report_step, self._last_warmup_step)
        self._next_report_time = self._last_boundary + _REPORT_SECONDS
        self._unread_reports += 1
        if self._unread_reports >= _READ_REPORTS:
            self._next_read_time = 0.0
        head = {"type": "step", "step": step, "t": self._last_boundary - self._opened_at, **self._pauses.fields}
        steps, self.totals.ended, seq_len = self.totals.ended, [], self.hello.get("seq_len", 0)
        self.totals.in_order(lambda: self.link.report({**head, **self.totals.fields(steps, seq_len)}))

    @guarded
    def poll(self) -> None:
        """Takes in what the device has finished, sends what is ready to go, and reads the replies that have come."""
        if self.is_open:
            self._unread_reports, self._next_read_time = 0, self._last_boundary + _READ_SECONDS
            self.totals.catch_up()
            self.link.poll()
            self.on_poll()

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
        link, last = self.link, self._step - self._step % self.hello["log_every"]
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
        self._find_device = self._forward_began = None
