"""The Tracker. Methods with one leading underscore and a docstring are also there for the package's integrations."""

from __future__ import annotations

import atexit
import contextlib
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from time import monotonic, sleep
from typing import Any, Callable, TypeVar

from mfud import _batch, _cuda, _device, _hello, _job, _model, _wandb
from mfud._guard import guarded, warn_of, warn_once
from mfud._link import Link, parse
from mfud._pauses import Pauses
from mfud._totals import Totals, summands

Batch = TypeVar("Batch")

_REPORT_SECONDS = 1.0
_READ_SECONDS = 2.0
_READ_REPORTS = 32
_CLOSING_POLLS, _CLOSING_POLL_SECONDS = 200, 0.005

open_trackers: list[Tracker] = []
"""This process's trackers that are enabled and not yet closed."""
on_new_tracker: list[Callable[[Tracker], None]] = []
"""Called with each enabled tracker before it connects, so that an injected one can make way for the script's own."""


class Tracker:
    """Reports one rank's work to the daemon. No method raises, blocks, waits for a device or calls a collective.

    `model` is a module (however wrapped), a config, a dict, the path of a config.json, a preset's name, or the result
    of `mfud.measure`. `device` is a dict of the protocol's fields, a name, or a `torch.device`. `wandb` is a run, or
    True for the current one. The other keywords are the fields of the protocol's hello; those left out are found in
    the model and the environment, or take the protocol's defaults.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        run: str | None = None,
        log_every: int = 10,
        warmup_steps: int = 1,
        first_step: int = 0,
        seq_len: int | None = None,
        decoder_seq_len: int | None = None,
        flops_per_token: float | None = None,
        mode: str | None = None,
        precision: str | None = None,
        lora: Any = None,
        recompute: str | None = None,
        parts: Mapping[str, Any] | None = None,
        parallel: Mapping[str, int] | None = None,
        token_scope: str | None = None,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        attempt: str | None = None,
        group: str | None = None,
        replies: bool = True,
        wandb: Any = False,
        socket: str | os.PathLike[str] | None = None,
        enabled: bool = True,
    ) -> None:
        declared = dict(locals())
        for name in ("self", "model", "device", "wandb", "socket", "enabled"):
            del declared[name]
        self._link: Link | None = None
        self._listeners: list[Callable[[dict[str, Any]], None]] = []
        self._latest: bytes | None = None
        self._pauses = Pauses()
        self._forward_depth = 0
        self._forward_began: Any = None
        self._bare: tuple[Any, Any, Any, list[tuple[str, Any]]] = (None, None, None, [])
        """The type, shape and dtype of the last batch that was a tensor alone, and what it added."""
        # All that `add` and `step` touch between two reports, unless they deal with a GPU's counts or with parts.
        self._counting = False
        self._step = self._tokens = self._done_tokens = 0
        self._sums: dict[str, Any] = defaultdict(int)
        self._done_sums: dict[str, Any] = {}
        self._ended = 0.0
        self._due_step = self._due_time = math.inf
        self._attentive = False
        if enabled and not _job.disabled():
            try:
                self._start(model, declared, device, wandb, socket)
            except Exception as error:
                self._stop()
                warn_once(f"this run is not tracked: {error}")

    def _start(self, model: Any, declared: dict[str, Any], device: Any, wandb: Any, socket: Any) -> None:
        self._hello = hello = _hello.compose(model, {**declared, "group": declared["group"] or _wandb.group(wandb)})
        self._layout = _hello.layout(hello)
        self._totals = Totals(hello.get("seq_len"))
        self._log_every: int = hello["log_every"]
        self._step = hello["first_step"]
        self._warm_step: int = self._step + hello["warmup_steps"]
        self._unsettled: tuple[Any, Any] | None = (device, model if _model.is_module(model) else None)
        self._place = _device.locate(*self._unsettled, training=False)
        self._unread_reports = 0
        self._read_at = 0.0
        if wandb:
            self._on_window(_wandb.WandbLog(wandb, hello["rank"]).log_to_wandb)
        link = Link(socket and os.fspath(socket), self._greeting())
        for notify in tuple(on_new_tracker):
            guarded(notify)(self)
        self._link = link
        open_trackers.append(self)
        self._counting = self._attentive = True
        self._began = self._ended = monotonic()
        self._report(link)

    def add(self, batch: Any = None, tokens: Any = None, **counts: Any) -> None:
        """Counts one micro-batch: a tensor, a dict of tensors, or plain numbers, which win over the batch's own.

        Beside `tokens`, the numbers are `slots`, `length_squares`, `decoder_tokens` and `flops`. With `part=`, they go
        to that one of the tracker's `parts`. Inside a pause nothing is counted.
        """
        if not self._counting:
            return
        if batch is None and not counts and type(tokens) is int and tokens >= 0:
            self._tokens += tokens
        elif not _compiling():
            self._add(batch, counts if tokens is None else {**counts, "tokens": tokens})

    def _add(self, batch: Any, given: dict[str, Any]) -> None:
        """`add`, for hooks, which are never compiled."""
        if not self._counting:
            return
        try:
            kind, shape, dtype, amounts = self._bare
            if given or type(batch) is not kind or batch.shape != shape or batch.dtype != dtype:
                amounts = self._count(batch, given)
            for name, amount in amounts:
                self._sums[name] += amount
            if self._attentive:
                self._catch_up()
        except Exception as error:
            warn_of("add", error)

    def _count(self, batch: Any, given: dict[str, Any]) -> list[tuple[str, Any]]:
        """Returns what to add to the sums. The counts of a part, and those on a GPU, go to the totals instead."""
        part = given.pop("part", None)
        if part is not None and part not in self._hello.get("parts", {}):
            raise ValueError(f"{part!r} is not among the tracker's parts")
        terms, on_gpu = _batch.terms(batch, given, self._layout)
        if part is None and not on_gpu:
            amounts = summands(terms)
            if not given and _batch.is_bare(batch):
                self._bare = type(batch), batch.shape, batch.dtype, amounts
            return amounts
        self._attentive = True
        if on_gpu:
            self._totals.add_after(*_cuda.fetch(terms), part)
        else:
            self._totals.add(terms, part)
        return []

    def step(self) -> None:
        """Ends an optimizer step. Call it once after the update, however many micro-batches went into it."""
        self._step += 1
        self._done_tokens = self._tokens
        if self._sums:
            self._done_sums = {**self._sums}
        self._ended = now = monotonic()
        if self._step >= self._due_step or now >= self._due_time or self._attentive:
            try:  # `guarded` would take as long as several whole steps
                self._after_step(now)
            except Exception as error:
                warn_of("step", error)

    def _after_step(self, now: float) -> None:
        link = self._link
        assert link, "nothing falls due in a tracker that is off"
        if self._attentive:
            if self._unsettled:
                self._settle_device(link)
            self._totals.end_step()
            link.flush()
        # Inside a pause, the report at its end will tell of this step.
        if (self._step >= self._due_step or now >= self._due_time) and self._counting:
            self._report(link)
        waiting = self._attentive and self._catch_up()
        if self._listeners or self._unread_reports >= _READ_REPORTS or now >= self._read_at + _READ_SECONDS:
            self._receive(link)
        self._attentive = self._link is not None and bool(waiting or self._listeners or link.backlog)

    def iterate(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the same batches, and times the wait for each."""
        began = monotonic()
        for batch in batches:
            self._add_data_wait(monotonic() - began)
            yield batch
            del batch  # or it would live on while the next one is loaded
            began = monotonic()
        self._add_data_wait(monotonic() - began)

    def _add_data_wait(self, seconds: float) -> None:
        """Books time spent waiting for a batch to the step under way."""
        if self._counting and seconds > 0:
            self._sums["data_wait"] += seconds

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Times a forward pass by the device's clock. Where that cannot be read without a wait, it does nothing."""
        _unless_compiling(self._begin_forward)
        try:
            yield
        finally:
            _unless_compiling(self._end_forward)

    def _begin_forward(self) -> None:
        """The two halves of `forward`, for hooks. Calls nest. They may raise, and must not be compiled."""
        if not self._forward_depth and self._counting:
            clock = (_device.locate(*self._unsettled, training=True) if self._unsettled else self._place).clock
            if clock == "host":
                self._forward_began = (clock, monotonic())
            elif clock is not None and not _cuda.capturing():
                self._forward_began = (clock, _cuda.mark(clock, timed=True))
        self._forward_depth += 1  # last, since a beginning that has raised needs no end

    def _end_forward(self) -> None:
        if self._forward_depth:
            self._forward_depth -= 1
        if self._forward_depth or self._forward_began is None:
            return
        (clock, began), self._forward_began = self._forward_began, None
        if clock == "host":
            self._sums["forward"] += monotonic() - began
        elif not _cuda.capturing():
            self._time_on_gpu(began, _cuda.mark(clock, timed=True))

    def _time_on_gpu(self, began: Any, ended: Any) -> None:
        self._attentive = True
        self._totals.add_after(ended, lambda: {"forward": began.elapsed_time(ended) / 1000})

    @contextlib.contextmanager
    def pause(self, name: str) -> Iterator[None]:
        """Keeps a block, such as "eval" or "checkpoint", out of training time. Of nested pauses the outermost wins."""
        self._begin_pause(name)
        try:
            yield
        finally:
            self._end_pause()

    @guarded
    def _begin_pause(self, name: str) -> None:
        """The two halves of `pause`, for hooks. Calls nest, and an end without a beginning is ignored."""
        now = monotonic()
        if self._link and self._pauses.begin(name, now):
            self._counting, self._forward_began, self._ended = False, None, now
            self._report(self._link)
            self._catch_up()
            if self._totals.waiting:
                # No call may come to send that report until the pause is over, and silence would look like a stall.
                self._link.announce_pause(self._pauses.current)
            self._receive(self._link)

    @guarded
    def _end_pause(self) -> None:
        now = monotonic()
        if self._link and self._pauses.end(now):
            self._counting, self._ended = True, now
            self._report(self._link)
            self._catch_up()
            self._receive(self._link)

    @property
    def latest(self) -> dict[str, Any] | None:
        """The last window that the daemon sent back (`step`, `mfu` and more; an unknown figure is None), or None."""
        self._poll()
        return parse(self._latest) or None if self._latest else None

    @guarded
    def _poll(self) -> None:
        """Sends what is ready to go, and takes in the replies that have arrived."""
        if self._link:
            self._catch_up()
            self._link.flush()
            self._receive(self._link)

    def _on_window(self, listener: Callable[[dict[str, Any]], None]) -> None:
        """Has `listener` called with each window, from within a later call of the tracker's, on that thread."""
        self._listeners.append(guarded(listener))
        self._attentive = self._link is not None

    def close(self) -> None:
        """Sends the last totals and says goodbye. It also happens at exit, and at the end of a `with` block."""
        self._close(finished=True)

    @guarded
    def _close(self, finished: bool) -> None:
        link = self._link
        if link is None:
            return
        try:
            while self._pauses.current:
                self._end_pause()
            self._report(link)
            # Training is over, so a moment spent on the device's last counts, or the last window, costs it nothing.
            for _ in range(_CLOSING_POLLS):
                if not (self._catch_up() or (finished and self._awaits_window(link))):
                    break
                sleep(_CLOSING_POLL_SECONDS)
        finally:
            link.close(say_bye=finished)
            self._stop()
        self._receive(link)

    def _awaits_window(self, link: Link) -> bool:
        """Whether a listener has yet to hear of the last whole window."""
        last = self._step - self._step % self._log_every
        if not (self._listeners and self._hello["replies"] and link.connected and last > self._warm_step):
            return False
        return bool((self.latest or {}).get("step", 0) < last)

    def _stop(self) -> None:
        if self._link:
            self._link.abandon()
            open_trackers.remove(self)
        self._link = self._unsettled = self._forward_began = None
        self._counting = self._attentive = False
        self._due_step = self._due_time = math.inf

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(finished=error is None or (isinstance(error, SystemExit) and not error.code))

    def __reduce__(self) -> tuple[Any, ...]:
        return _idle_tracker, ()  # a copy, in a checkpoint or a loader's worker, is not this rank

    def _greeting(self) -> bytes:
        return _hello.encode({**self._hello, "device": self._place.fields})

    def _settle_device(self, link: Link) -> None:
        """Only after a step is it certain where the model runs: it may have been moved, or a GPU be left unused."""
        assert self._unsettled
        expected, (device, module), self._unsettled = self._place, self._unsettled, None
        self._place = _device.locate(device, module, training=True)
        if self._place.fields != expected.fields:
            link.introduce(self._greeting())

    def _report(self, link: Link) -> None:
        step, tokens = self._step, self._done_tokens
        self._due_step = step - step % self._log_every + self._log_every
        if step < self._warm_step:
            self._due_step = min(self._due_step, self._warm_step)
        self._due_time = self._ended + _REPORT_SECONDS
        self._unread_reports += 1
        head = f'{{"type":"step","step":{step},"t":{self._ended - self._began:.9f},{self._pauses.fields}'
        if self._totals.in_use or self._done_sums:
            sums = {**self._done_sums, "tokens": self._done_sums.get("tokens", 0) + tokens}
            self._totals.in_order(partial(self._send_totals, link, head, sums))
            self._attentive = self._attentive or bool(self._totals.waiting)
        else:
            link.send(f'{head}"tokens":{tokens}}}\n'.encode())

    def _send_totals(self, link: Link, head: str, sums: Mapping[str, Any]) -> None:
        for name, total in self._totals.fields(sums).items():
            head += f'"{name}":{json.dumps(total) if name == "parts" else total},'
        link.send(f"{head[:-1]}}}\n".encode())

    def _catch_up(self) -> bool:
        """Takes in what the device has finished, and returns whether more is to come."""
        if self._totals.waiting and not _cuda.capturing():
            self._totals.catch_up()
        return bool(self._totals.waiting)

    def _receive(self, link: Link) -> None:
        self._unread_reports, self._read_at = 0, self._ended
        link.receive()
        windows, link.windows = link.windows, []
        for self._latest in windows:
            for listener in self._listeners:
                listener(parse(self._latest))


def _compiling() -> bool:
    """Whether torch.compile is tracing the caller. Any state touched then would recompile the graph, or break it."""
    is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", None)  # since PyTorch 2.3
    return is_compiling is not None and is_compiling()


def _unless_compiling(procedure: Callable[[], None]) -> None:
    if not _compiling():
        try:
            procedure()
        except Exception as error:
            warn_of("timing a forward pass", error)


def _idle_tracker() -> Tracker:
    return Tracker(enabled=False)


def _close_at_exit() -> None:
    # Python keeps the exception that ended the program. Without a goodbye, the daemon shows the rank as lost.
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for tracker in tuple(open_trackers):
        tracker._close(finished=not crashed)


def _stop_in_child() -> None:
    """A forked loader worker that kept the socket open would hide its parent's death."""
    for tracker in tuple(open_trackers):
        tracker._stop()


atexit.register(_close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
