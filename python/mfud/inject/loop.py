"""Follows a hand-written PyTorch loop, Accelerate's included: calls of the model are batches, and updates are steps.

Nothing happens until the script makes an optimizer, so launchers, loader workers and inference are left alone.
"""

from __future__ import annotations

import atexit
import gc
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Callable

from mfud import _tracker
from mfud._guard import guarded, warn_once
from mfud.integrations import setup
from mfud.integrations.calls import Search, Watch, unwrapped
from mfud.integrations.patches import Patches, aside, keep_eager, require_torch
from mfud.integrations.session import Session

# Updates by one optimizer, with no call of the model between them, after which the model counts as out of sight.
_MOST_EMPTY_UPDATES = 8
_MOST_BATCHES_IN_A_STEP = 1024
# A search for an optimizer's model looks at every object of the process, and some scripts make an optimizer per sample.
_MOST_OWNER_SEARCHES = 32
_NO_UPDATES = (
    "the model is called for training, but no optimizer step can be seen, as happens when the step is compiled or the "
    "optimizer is not PyTorch's. Add a mfud.Tracker to the script, and call its step() after each update."
)


class PlainLoop:
    def __init__(self) -> None:
        self._new_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._compiled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._search: Search | None = None
        self._watch: Watch | None = None
        self._session: Session | None = None
        self._hooked = False
        self._starting = False
        self._owner_searches = 0
        self._steps = 0
        """Since the newest optimizer was made."""
        self._empty_updates: Counter[int] = Counter()
        self._evaluation_calls = 0
        self._evaluating = False
        self._blind = False
        """Updates come, but no calls of the model. Those of the `_leader` are then taken as the steps."""
        self._leader: weakref.ref[Any] | None = None
        self._has_come_back = False
        """The model was out of sight and is called again, so updates without calls are an inner loop's."""

    def attach(self, patches: Patches) -> None:
        torch = sys.modules["torch"]
        require_torch()
        patches.wrap(torch.optim.Optimizer, "__init__", self._then(self._optimizer_made))
        patches.wrap(torch.nn.Module, "compile", self._then(self._module_compiled))
        _tracker.on_new_tracker.append(self._tracker_made)

    @staticmethod
    def _then(note: Callable[[Any], None]) -> Callable[..., Any]:
        def around(method: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            guarded(note)(instance)
            return result

        return around

    def _optimizer_made(self, optimizer: Any) -> None:
        if self._others_track():
            return
        if not self._hooked:
            self._hook_updates()
        self._new_optimizers[id(optimizer)] = optimizer
        self._leader, self._steps = None, 0
        self._begin_search()

    def _module_compiled(self, module: Any) -> None:
        self._compiled[id(module)] = module
        if self._search:
            self._begin_search()

    def _hook_updates(self) -> None:
        self._hooked = True
        updated, compiling = aside(self._updated), sys.modules["torch"].compiler.is_compiling

        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not compiling():
                updated(optimizer)

        keep_eager(hook)
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook)
        atexit.register(self._warn_if_stepless)

    def _others_track(self) -> bool:
        return any(tracker is not (self._session and self._session.tracker) for tracker in _tracker.open_trackers)

    def _tracker_made(self, _: Any) -> None:
        """The script's own, or a framework callback's."""
        if not self._starting:
            self._end_search()
            self._end_watch()
            self._end_session()

    def _begin_search(self) -> None:
        if self._search:
            self._search.stop()
        self._search = Search(self._parameters, self._compiled.values(), self._found)

    def _parameters(self) -> Iterator[Any]:
        return _parameters_of(self._new_optimizers.values())

    def _end_search(self) -> None:
        if self._search:
            self._search.stop()
        self._search = None
        self._new_optimizers.clear()

    def _found(self, module: Any) -> Watch | None:
        optimizers = list(self._new_optimizers.values())
        self._end_search()
        if self._watch and self._watch.module() is module:
            return None  # a new optimizer for the same model, whose watch has already seen this call
        self._end_watch()
        self._begin_session(module, max(map(_updates_done, optimizers), default=0))
        if self._session:
            self._watch = Watch(module, self)
        return self._watch

    def _end_watch(self) -> None:
        if self._watch:
            self._watch.stop()
        self._watch, self._has_come_back = None, False

    def _begin_session(self, model: Any, first_step: int) -> None:
        self._end_session()
        found = {}
        if model is not None:
            fabric = setup.lightning_mixed(getattr(vars(model).get("_strategy"), "precision", None))
            found = {**setup.layout(model), "precision": setup.precision(model, fabric)}
            model = _with_head(unwrapped(model))
        self._starting = True
        try:
            session = Session(model, {**found, "first_step": max(first_step, self._steps)}, {}, injected=True)
        finally:
            self._starting = False
        session.before_fetch = aside(self._before_fetch)
        self._session = session if session.is_open else None

    def _end_session(self) -> None:
        if self._session:
            self._warn_if_stepless()
            self._session.close()
        self._session = self._leader = None
        self._blind = self._evaluating = False
        self._evaluation_calls = 0
        self._empty_updates.clear()

    def _warn_if_stepless(self) -> None:
        session, crashed = self._session, hasattr(sys, "last_value")
        if session and session.batches > 1 and not session.steps and not crashed:
            warn_once(_NO_UPDATES)

    def training_call(self, batch: Any) -> _tracker.Tracker | None:
        if self._blind and self._watch:
            self._has_come_back = True
            self._begin_session(self._watch.module(), 0)
        if (session := self._session) is None:
            return None
        if session.tells_every_fetch:
            self._set_evaluating(False)
        if session.batches == _MOST_BATCHES_IN_A_STEP - 1:
            warn_once(_NO_UPDATES)
        return session.training_call(batch)

    def evaluation_call(self) -> None:
        """A single call may be a teacher's pass, which is training time."""
        self._evaluation_calls += 1
        if self._session:
            self._session.tells_every_fetch = True
        if self._evaluation_calls > 1:
            self._set_evaluating(True)

    def _before_fetch(self, new_pass: bool) -> None:
        """A new pass over a loader, with the model in evaluation mode, is an evaluation from its first moment."""
        in_evaluation_mode = self._watch is not None and self._watch.is_in_evaluation_mode()
        if new_pass or not in_evaluation_mode:
            self._set_evaluating(in_evaluation_mode)

    def _set_evaluating(self, evaluating: bool) -> None:
        session = self._session
        if not evaluating:
            self._evaluation_calls = 0
        if session:
            session.tells_every_fetch = evaluating  # any fetch may end an evaluation
        # In the middle of a step, calls in evaluation mode are part of the step's work.
        if session is None or evaluating == self._evaluating or (evaluating and (session.batches or self._blind)):
            return
        self._evaluating = evaluating
        if evaluating:
            session.tracker._begin_pause("eval")
        else:
            session.end_pause()

    def _updated(self, optimizer: Any) -> None:
        if self._watch and self._session and self._session.batches and not self._blind:
            if self._empty_updates:
                self._empty_updates.clear()
            self._step()
        elif self._others_track():
            return
        elif self._watch is None or self._blind or id(optimizer) in self._new_optimizers:
            self._updated_blindly(optimizer)
        elif not self._has_come_back:
            # A second optimizer, or one that wraps another, updates in the same step. Many updates in a row do not.
            self._empty_updates[id(optimizer)] += 1
            if self._empty_updates[id(optimizer)] >= _MOST_EMPTY_UPDATES:
                self._steps += _MOST_EMPTY_UPDATES - 1
                self._updated_blindly(optimizer)

    def _updated_blindly(self, optimizer: Any) -> None:
        """Without the model's calls there are still steps to report: those of the first optimizer to make one."""
        leader = self._leader and self._leader()
        if leader is optimizer:
            self._step()
        elif leader is None and not self._has_come_back:
            is_new = id(optimizer) in self._new_optimizers
            self._owner_searches += 1
            owner = _owner(optimizer) if self._owner_searches <= _MOST_OWNER_SEARCHES else None
            self._begin_session(owner, _updates_done(optimizer) - 1)
            self._blind, self._leader = True, weakref.ref(optimizer)
            self._step()
            if is_new:
                # Other optimizers' parameters may have outweighed the model's, so look for a step without them.
                self._new_optimizers[id(optimizer)] = optimizer
                self._begin_search()

    def _step(self) -> None:
        self._steps += 1
        if self._search:
            self._end_search()
        if self._session:
            self._session.step()


def _parameters_of(optimizers: Iterable[Any]) -> Iterator[Any]:
    return (parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"])


def _updates_done(optimizer: Any) -> int:
    """The step that a resumed optimizer is at, where it keeps that on the host."""
    counts = (state.get("step", 0) for state in optimizer.state.values() if isinstance(state, dict))
    return max((int(n) for n in counts if isinstance(n, int) or getattr(n, "is_cpu", False)), default=0)


def _configured_modules() -> list[Any]:
    """The process's modules that have a config. A module does not know its parents, so this looks at every object."""
    cls = sys.modules["torch"].nn.Module
    return [each for each in gc.get_objects() if issubclass(type(each), cls) and "config" in vars(each)]


def _with_head(module: Any) -> Any:
    """A script that calls `model.forward()` shows only the body of a transformers model, without its head's cost."""
    if not hasattr(type(module), "base_model_prefix") or module.base_model is not module:
        return module
    return next((parent for parent in _configured_modules() if module in parent.children()), module)


def _owner(optimizer: Any) -> Any:
    """The largest model with a config that holds the optimizer's first parameter, or None."""
    wanted = next(_parameters_of([optimizer]), None)
    owners = (module for module in _configured_modules() if any(each is wanted for each in module.parameters()))
    return max(owners, key=lambda module: len(list(module.modules())), default=None)
