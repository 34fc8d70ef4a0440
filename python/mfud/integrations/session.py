"""One stretch of training that a callback or an injected hook reports, with no Tracker in the script."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from functools import partial
from time import monotonic
from typing import Any, Callable

from mfud import _batch, _model, _parts, _torch
from mfud._guard import warn_if_newer, warn_once
from mfud._measure import Measurement
from mfud._rank import Owner
from mfud._recorder import Recorder
from mfud.integrations import inputs, setup, timing
from mfud.integrations.calls import Calls, Ending
from mfud.integrations.kinds import Call, Callee
from mfud.integrations.patches import Patches
from mfud.integrations.work import Work

_MOST_REPEATS = 4096
_HOW_TO_DECLARE = (
    "Declare the tokens that a rank trains on in one optimizer step, as in "
    """MFUD_DECLARE='{"tokens_per_step": 32768, "seq_len": 4096}', or count them with a mfud.Tracker in the script."""
)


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
        self.before_call: Callable[[bool], None] | None = None
        """Called before each call of the main model that is training (True) or in evaluation mode (False)."""
        self._tokens_per_step = options.pop("tokens_per_step", None)
        self._counts_tokens = self._tokens_per_step is None
        self._has_checked_batch = self._is_timing_call = self._was_evaluating = False
        self._tensor = sys.modules["torch"].Tensor
        self._callees: dict[int, tuple[weakref.ref[Any], Callee]] = {}
        self._main: Callee | None = None
        self._own_weights = frozenset(map(id, model.parameters())) if _model.is_module(model) else frozenset()
        self._has_declared_model = "model" in declared
        if "parallel" not in declared and self._counts_tokens and (library := setup.splitter()):
            self._counts_tokens = False
            warn_once(
                f"tokens are not counted: {library} may have split the model over the ranks. Declare the layout, as in "
                """MFUD_DECLARE='{"parallel": {"tp": 1, "pp": 2}}', or use a mfud.Tracker in the script."""
            )
        # A cost that is declared stands for all the work, and a slice of a sequence does not show what it attends to.
        is_declared = "flops_per_token" in declared or "parts" in declared or isinstance(options["model"], Measurement)
        prices_calls = self._counts_tokens and not is_declared and options.get("token_scope") in (None, "replica")
        prices_calls &= (options.get("parallel") or {}).get("cp", 1) == 1
        self.recorder = Recorder(owner, **options, calls={} if prices_calls else None)
        self._work = Work(self.recorder, declared) if prices_calls and self.recorder.is_open else None
        self.recorder.on_close = self._close
        self.timing = timing.watch(self.recorder)
        self._end_recorded_call = _torch.hook_safe(self._end_call)
        self.await_batch()

    def _close(self) -> None:
        self.patches.close()
        if self._work and self.recorder.is_open:
            self._work.close()

    def follow(self, model: Any) -> None:
        """Counts and times the calls of `model`, through whichever wrapper they come, and of any other."""
        calls = Calls(self.call)
        calls.include_compiled(model.modules())
        self.patches.push(calls.patches)

    def is_in_evaluation_mode(self) -> bool:
        # `from_pretrained` leaves a model in evaluation mode, and some scripts train it so.
        return bool(self._main and self._main.has_trained and not getattr(self._main.inner(), "training", True))

    def called(self) -> list[Callee]:
        """The models that were called in the step under way."""
        return [callee for _, callee in tuple(self._callees.values()) if callee.last_step == self.steps]

    def call(
        self, calls: Calls, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], has_gradients: bool
    ) -> Ending | None:
        """Takes in a model's call that is about to be made."""
        recorder, began = self.recorder, monotonic()
        if not recorder.is_open:
            return None
        callee = known[1] if (known := self._callees.get(id(module))) else self._callee(calls, module)
        callee.calls += 1
        if callee.calls >= callee.next_look_call or began >= callee.next_look_time:
            callee.look_at_weights(began)
        is_training, work = getattr(callee.inner(), "training", True), self._work
        fields = inputs.fields_of(callee.names, args, kwargs)
        key = None
        if work and fields.get("past_key_values") is None:
            key = (
                callee.state,
                callee is self._main,
                is_training,
                has_gradients,
                *inputs.signature(fields, self._tensor),
            )
        counted = callee.repeats.get(key) if recorder.is_counting and not self._was_evaluating else None
        if work and counted and work.repeat_call(counted, fields):
            part: str | None = _parts.FORWARD
            self.batches += counted.is_batch
        else:
            part = self._take_new_call(
                callee, key, fields, has_gradients, partial(inputs.batch_of, callee.names, args, kwargs)
            )
        if part is None:
            return None
        callee.last_step = self.steps
        if callee is self._main and callee.precision_bits:
            recorder.sums["precision_bits"] = callee.precision_bits
        self._is_timing_call = recorder.parts.begin(part)
        if work:  # else the recorder has timed the counting itself
            recorder.overhead += monotonic() - began
        if work and work.observer:
            return self._end_recorded_call
        return recorder.parts.end if self._is_timing_call else None

    def _take_new_call(
        self, callee: Callee, key: Any, fields: dict[str, Any], has_gradients: bool, batch: Callable[[], Any]
    ) -> str | None:
        """Returns the part of the step that the call is, or None in a pause. Under `key` it may be repeated."""
        has_trained_weights = has_gradients and callee.has_trained_weights
        if has_trained_weights and callee is not self._main and self._standing(callee) > self._standing(self._main):
            self._main, key = callee, None
        is_main, is_training = callee is self._main, getattr(callee.inner(), "training", True)
        is_evaluating = is_main and callee.has_trained and not is_training
        is_batch = is_main and has_trained_weights and not is_evaluating
        if is_batch or is_evaluating:
            self._was_evaluating = is_evaluating
            if self.before_call:
                self.before_call(is_batch)
        if not self.recorder.is_counting:
            return None
        part = _parts.FORWARD
        if self._work:
            fed = inputs.read(fields, callee.config)
            if is_batch and self._has_declared_model and "tokens" not in fed.counts and not self.steps:
                self._work.forget_calls()  # the user's own config says what the tokens of this input are
                self._work = None
            else:
                trains = (has_trained_weights and not is_evaluating) or (has_gradients and any(fed.form[:1]))
                call = Call(callee, fed, trains, is_main, is_evaluating and not self.batches)
                counted = self._work.begin_call(call, fields)
                part = _parts.GENERATION if fed.is_cached and not trains else part
                is_alike = key and not is_evaluating and counted.is_batch == is_batch
                if is_alike and len(callee.repeats) < _MOST_REPEATS:
                    callee.repeats[key] = counted
        if is_batch:
            if is_training and not callee.has_trained:
                callee.repeats.clear()  # from now on, those in evaluation mode are no training
            callee.has_trained = is_training
            if self._work:
                self.batches += 1
            else:
                self.add(batch())
        return part

    def _standing(self, callee: Callee | None) -> tuple[bool, int]:
        """The main model is the largest trained part of the one that the session began with, or else of any."""
        return (not self._own_weights.isdisjoint(callee.parameter_ids), callee.trained_size) if callee else (False, -1)

    def _end_call(self) -> None:
        if self._is_timing_call:
            self.recorder.parts.end()
        if self._work:
            self._work.end_call()

    def _callee(self, calls: Calls, module: Any) -> Callee:
        """One for a module and all its wrappers."""
        known, key = self._callees, id(module)
        if key not in known:
            inner = _model.unwrapped(module)
            callee = Callee(module) if inner is module else self._callee(calls, inner)
            callee.may_attend |= any(map(_torch.is_compiled, _model.layers(module)))
            known[key] = (weakref.ref(module, lambda _: known.pop(key, None)), callee)
            if (whole := callee.whole()) is not None and whole is not inner:
                calls.pass_over(part for child in whole.children() if child is not inner for part in child.modules())
        return known[key][1]

    def begin_evaluation(self) -> None:
        if self._work:
            self._work.forget_calls()
        self.recorder.begin_pause("eval")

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
        elif not self.batches and not (self._work and self.called()):
            warn_once(
                "an optimizer step came without a call of the model that mfud can see, as happens when a compiled "
                f"function or a CUDA graph makes the call. {_HOW_TO_DECLARE}"
            )
        self.steps, self.batches = self.steps + 1, 0
        (self._work or self.recorder).step()

    def await_batch(self) -> None:
        if self.timing and not self.timing.has_seen_loader:
            self.recorder.parts.mark(_parts.AWAITING)

    def batch_arrived(self) -> None:
        """For data that come from no DataLoader, the wait is all of the framework's time since `await_batch`."""
        if self.timing and not self.timing.has_seen_loader:
            self.recorder.parts.was_waiting_for_data()
