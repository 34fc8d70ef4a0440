"""One stretch of training under a tracker that the script did not have to make."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from time import monotonic
from typing import Any, Callable

from mfud import _batch, _tracker
from mfud._guard import guarded, warn_once
from mfud._tracker import Tracker
from mfud.integrations import setup
from mfud.integrations.calls import Search, Watch, compiled_in_place
from mfud.integrations.patches import Patches, require_torch

HOW_TO_DECLARE = (
    "Declare the tokens that a rank trains on in one optimizer step, as in "
    """MFUD_DECLARE='{"tokens_per_step": 32768, "seq_len": 4096}', or count them with a mfud.Tracker in the script."""
)
_SEARCH_STEPS = 2
_LOGGED = ("step", "mfu", "mfu_full_attention", "hfu", "flops_per_second_per_device", "tokens_per_second_per_device")

_open: list[Session] = []


class Session:
    """Owns a tracker, and the wrappers that feed it.

    The tracker's keywords are those that were `found`, under those of `MFUD_DECLARE`, under those `given` in the
    script. An `injected` session makes way for any tracker of the script's own.
    """

    def __init__(self, model: Any, found: Mapping[str, Any], given: Mapping[str, Any], injected: bool) -> None:
        require_torch()
        declared = {**setup.declared(), **given}
        options = {"model": model, **found, **declared}
        self.injected = injected
        self.steps = 0
        self.batches = 0
        """The micro-batches of the step under way."""
        self.patches = Patches()
        self.window: dict[str, Any] | None = None
        """The newest window that has not been logged yet."""
        self.counts_calls = True
        self.before_fetch: Callable[[bool], None] | None = None
        """Told of a wait for a DataLoader that begins a new pass over it, and of others if `tells_every_fetch`."""
        self.tells_every_fetch = False
        self._tokens_per_step = options.pop("tokens_per_step", None)
        self._counts = self._tokens_per_step is None
        self._checked = self._has_seen_loader = False
        self._calls: Search | Watch | None = None
        self._thread = threading.get_ident()
        self._fetching = False
        self._idle_since = monotonic()
        if "parallel" not in declared and self._counts and (library := setup.splitter()):
            self._counts = False
            warn_once(
                f"tokens are not counted: {library} may have split the model over the ranks. Declare the layout, as in "
                """MFUD_DECLARE='{"parallel": {"tp": 1, "pp": 2}}', or use a mfud.Tracker in the script."""
            )
        for session in tuple(_open):
            # Training that ended in an exception was never closed.
            session.close(finished=session.injected)
        self.tracker = Tracker(enabled=False) if injected and _tracker.open_trackers else Tracker(**options)
        if self.is_open:
            _open.append(self)
            self._close_with_forked_process()
            data = sys.modules["torch.utils.data.dataloader"]
            self.patches.wrap(data.DataLoader, "__iter__", self._time_fetch)
            self.patches.wrap(data._BaseDataLoaderIter, "__next__", self._time_fetch)

    def _close_with_forked_process(self) -> None:
        """A process that multiprocessing has forked ends without running `atexit`."""
        if (util := sys.modules.get("multiprocessing.util")) and sys.modules["multiprocessing"].parent_process():
            util.Finalize(self, lambda: self.close(finished=sys.exc_info()[0] in (None, SystemExit)), exitpriority=0)

    @property
    def is_open(self) -> bool:
        return self.tracker in _tracker.open_trackers

    def follow(self, model: Any) -> None:
        """Counts and times the calls of `model`, through whichever wrapper they come."""
        self._calls = Search(model.parameters, compiled_in_place(model), self._watch)

    def _watch(self, module: Any) -> Watch:
        self._calls = watch = Watch(module, self)
        return watch

    def keep_windows(self) -> None:
        self.tracker._on_window(lambda window: setattr(self, "window", window))

    def take_figures(self) -> dict[str, float]:
        """The newest window for a framework's log, once. It comes later than its step, which is `mfud/step`."""
        window, self.window = self.window or {}, None
        return {f"mfud/{name}": window[name] for name in _LOGGED if window.get(name) is not None}

    def pause_during(self, cls: type, method: str, name: str) -> None:
        def around(call: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.tracker._begin_pause(name)
            try:
                return call(*args, **kwargs)
            finally:
                self.end_pause()

        if hasattr(cls, method):
            self.patches.wrap(cls, method, around)

    def end_pause(self) -> None:
        self.tracker._end_pause()
        self.await_batch()

    def training_call(self, batch: Any) -> Tracker:
        if self.counts_calls:
            self.add(batch)
        self.tracker._begin_forward()
        return self.tracker

    def evaluation_call(self) -> None:
        """A framework announces its evaluations itself."""

    def add(self, batch: Any) -> None:
        self.batches += 1
        if self._counts and not self._checked:
            self._checked, self._counts = True, is_countable(batch)
            if not self._counts:
                warn_once(
                    f"tokens are not counted: the model's input holds no tensor of a known name. {HOW_TO_DECLARE}"
                )
        if self._counts:
            self.tracker._add(batch, {})

    def step(self) -> None:
        if self._tokens_per_step is not None:
            self.tracker.add(tokens=self._tokens_per_step)
        elif not self.batches:
            warn_once(
                "an optimizer step came without a call of the model that mfud can see, as happens when a compiled "
                f"function or a CUDA graph makes the call. {HOW_TO_DECLARE}"
            )
        self.steps, self.batches = self.steps + 1, 0
        self.tracker.step()
        if self.steps == _SEARCH_STEPS and isinstance(self._calls, Search):
            self._calls.stop()

    def await_batch(self) -> None:
        self._idle_since = monotonic()

    def batch_arrived(self) -> None:
        """For data that come from no DataLoader, the wait is all of the framework's time since `await_batch`."""
        if not self._has_seen_loader:
            self.tracker._add_data_wait(monotonic() - self._idle_since)

    def _time_fetch(self, fetch: Callable[..., Any], source: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A thread that prefetches keeps nobody waiting, and a loader may draw from another.
        if self._fetching or threading.get_ident() != self._thread:
            return fetch(*args, **kwargs)
        if self.before_fetch and ((new_pass := not hasattr(source, "__next__")) or self.tells_every_fetch):
            self.before_fetch(new_pass)
        self._fetching = True
        self._has_seen_loader |= self.tracker._counting
        began = monotonic()
        try:
            return fetch(*args, **kwargs)
        finally:
            self._fetching = False
            self.tracker._add_data_wait(monotonic() - began)

    @guarded
    def close(self, finished: bool = True) -> None:
        if self in _open:
            _open.remove(self)
        if self._calls:
            self._calls.stop()
        self.patches.undo()
        self.tracker._close(finished)


def is_countable(batch: Any) -> bool:
    try:
        _batch.count(batch, _batch.Layout())
    except ValueError:
        return False
    return True


def _make_way(_: Tracker) -> None:
    for session in tuple(_open):
        if session.injected:
            session.close()


_tracker.on_new_tracker.append(_make_way)
