"""One stretch of training that a callback or an injected hook reports, with no Tracker in the script."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Any, Callable

from mfud import _batch, _model, _torch
from mfud._guard import warn_if_newer, warn_once
from mfud._rank import Owner
from mfud._recorder import Recorder
from mfud.integrations import setup
from mfud.integrations.calls import Watch
from mfud.integrations.discovery import Search
from mfud.integrations.patches import Patches

_HOW_TO_DECLARE = (
    "Declare the tokens that a rank trains on in one optimizer step, as in "
    """MFUD_DECLARE='{"tokens_per_step": 32768, "seq_len": 4096}', or count them with a mfud.Tracker in the script."""
)
_SEARCH_STEPS = 2


class Session:
    """Owns a recorder, and the wrappers that feed it. They come off when the recorder is closed.

    The recorder's keywords are those that were `found`, under those of `MFUD_DECLARE`, under those `given` in the
    script.
    """

    def __init__(self, owner: Owner, model: Any, found: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        warn_if_newer("torch", _torch.NEWEST_KNOWN)
        declared = {**setup.declared(), **given}
        options = {"model": model, **found, **declared}
        self.steps = 0
        self.batches = 0
        """The micro-batches of the step under way."""
        self.patches = Patches()
        self.counts_calls = True
        self.before_fetch: Callable[[bool], None] | None = None
        """Called before each wait for a DataLoader, with whether that begins a new pass over it."""
        self._tokens_per_step = options.pop("tokens_per_step", None)
        self._counts_tokens = self._tokens_per_step is None
        self._has_checked_batch = self._has_seen_loader = False
        self._search: Search | None = None
        self._thread = threading.get_ident()
        self._fetching = False
        if "parallel" not in declared and self._counts_tokens and (library := setup.splitter()):
            self._counts_tokens = False
            warn_once(
                f"tokens are not counted: {library} may have split the model over the ranks. Declare the layout, as in "
                """MFUD_DECLARE='{"parallel": {"tp": 1, "pp": 2}}', or use a mfud.Tracker in the script."""
            )
        self.recorder = Recorder(owner, **options)
        self.recorder.on_close = self.patches.close
        self.await_batch()
        if self.recorder.is_open:
            self.patches.wrap(sys.modules["torch"].utils.data.DataLoader, "__iter__", self._time_fetch)
            self.patches.wrap(_torch.get("LoaderIterator"), "__next__", self._time_fetch)

    def follow(self, model: Any) -> None:
        """Counts and times the calls of `model`, through whichever wrapper they come."""
        compiled = [layer for layer in _model.layers(model) if vars(layer).get(_torch.CALL_SLOT)]
        self._search = Search(model.parameters, compiled, self._watch)
        self.patches.push(self._search.patches)

    def _watch(self, module: Any) -> Watch:
        watch = Watch(module, self.training_call)
        self.patches.push(watch.patches)
        return watch

    def pause_during(self, cls: type, method: str, name: str) -> None:
        def around(call: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.recorder.begin_pause(name)
            try:
                return call(*args, **kwargs)
            finally:
                self.end_pause()

        if hasattr(cls, method):
            self.patches.wrap(cls, method, around)

    def end_pause(self) -> None:
        self.recorder.end_pause()
        self.await_batch()

    def training_call(self, batch: Any) -> Recorder:
        if self.counts_calls:
            self.add(batch)
        self.recorder.begin_forward()
        return self.recorder

    def add(self, batch: Any) -> None:
        self.batches += 1
        if self._counts_tokens and not self._has_checked_batch:
            self._has_checked_batch, self._counts_tokens = True, _batch.is_countable(batch)
            if not self._counts_tokens:
                warn_once(
                    f"tokens are not counted: the model's input holds no tensor of a known name. {_HOW_TO_DECLARE}"
                )
        if self._counts_tokens:
            self.recorder.add_batch(batch)

    def step(self) -> None:
        if self._tokens_per_step is not None:
            self.recorder.add_batch(None, tokens=self._tokens_per_step)
        elif not self.batches:
            warn_once(
                "an optimizer step came without a call of the model that mfud can see, as happens when a compiled "
                f"function or a CUDA graph makes the call. {_HOW_TO_DECLARE}"
            )
        self.steps, self.batches = self.steps + 1, 0
        self.recorder.step()
        if self.steps == _SEARCH_STEPS and self._search:
            self._search.patches.close()

    def await_batch(self) -> None:
        self._idle_since = self.recorder.now()

    def batch_arrived(self) -> None:
        """For data that come from no DataLoader, the wait is all of the framework's time since `await_batch`."""
        if not self._has_seen_loader:
            self.recorder.add_time("data_wait", since=self._idle_since)

    def _time_fetch(self, fetch: Callable[..., Any], source: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A thread that prefetches keeps nobody waiting, and a loader may draw from another.
        if self._fetching or threading.get_ident() != self._thread:
            return fetch(*args, **kwargs)
        if self.before_fetch:
            self.before_fetch(not hasattr(source, "__next__"))
        self._fetching = True
        self._has_seen_loader |= self.recorder.is_counting
        began = self.recorder.now()
        try:
            return fetch(*args, **kwargs)
        finally:
            self._fetching = False
            self.recorder.add_time("data_wait", since=began)
