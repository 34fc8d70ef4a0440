"""Finds the steps of a hand-written PyTorch loop, Accelerate's included: model calls are batches, updates are steps.

Nothing happens until the script makes an optimizer, so launchers, loader workers and inference are left alone.
"""

from __future__ import annotations

import atexit
import enum
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Callable

from mfud import _model, _parts, _rank, _torch
from mfud._guard import guarded, warn_once
from mfud.inject.evaluation import Evaluation
from mfud.inject.turns import Turns
from mfud.integrations import discovery, setup
from mfud.integrations.calls import Calls, Ending
from mfud.integrations.patches import Patches
from mfud.integrations.session import Session

# Updates by one optimizer, with no call of the model between them, after which the model counts as out of sight.
_MOST_EMPTY_UPDATES = 8
_MOST_BATCHES_IN_A_STEP = 1024
# A search for an optimizer's model looks at every object of the process, and some scripts make an optimizer per sample.
_MOST_OWNER_SEARCHES = 32
# A model that holds this share of the new optimizers' weights begins a run. With several towers, none may hold half.
_LEAST_SHARE = 0.25
_NO_UPDATES = (
    "the model is called for training, but no optimizer step can be seen, as happens when the step is compiled or the "
    "optimizer is not PyTorch's. Add a mfud.Tracker to the script, and call its step() after each update."
)


class State(enum.Enum):
    """In any state, a new optimizer starts a search for its model. Finding another model leads to WATCHING."""

    IDLE = "No model is known. An update leads to UPDATES_ONLY."
    WATCHING = "An update after a call of the model is a step. Many updates without one lead to UPDATES_ONLY."
    UPDATES_ONLY = "One optimizer's updates are the steps. A call of the watched model leads to WATCHING_AGAIN."
    WATCHING_AGAIN = "As WATCHING, but updates without a call are now known to be an inner loop's, and are ignored."


_UPDATES_ONLY = State.UPDATES_ONLY  # for every call of a model, since an enum's members are slow to look up


class PlainLoop:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._state = State.IDLE
        self._new_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._is_searching = False
        """Whether there may be any, which is quicker to ask in each step."""
        self._compiled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._first_sizes: dict[int, int] = {}
        """Of the weights that the new optimizers were made with, which some libraries swap for master weights."""
        self._searched: set[int] = set()
        self._calls: Calls | None = None
        self._model: weakref.ref[Any] | None = None
        self._turns = Turns()
        self._held_updates: list[Any] | None = None
        self._session: Session | None = None
        self._has_update_hook = False
        self._owner_searches = 0
        self._steps_since_new_optimizer = 0
        self._empty_updates: Counter[int] = Counter()
        self._stepping_optimizer: weakref.ref[Any] | None = None
        """The one whose updates are the steps in UPDATES_ONLY."""

    def attach(self, torch: Any) -> None:
        self._patches.notify(torch.optim.Optimizer, "__init__", after=self._optimizer_made)
        self._patches.notify(torch.nn.Module, "compile", after=self._module_compiled)
        self._patches.set(_rank, "stop_plain_loop", self._stop)
        self._patches.callback(self._stop)

    def _optimizer_made(self, optimizer: Any) -> None:
        if _others_report():
            return
        if not self._has_update_hook:
            self._hook_updates()
        self._new_optimizers[id(optimizer)], self._is_searching = optimizer, True
        self._first_sizes.update(_sizes(_parameters([optimizer])))
        self._searched.clear()
        self._turns.add(optimizer)
        self._stepping_optimizer, self._steps_since_new_optimizer = None, 0
        if self._calls is None:
            self._calls = Calls(self._model_called)
            self._calls.include_compiled(self._compiled.values())

    def _module_compiled(self, module: Any) -> None:
        self._compiled[id(module)] = module

    def as_one_update(self, step: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps a library's step, in which an optimizer updates once for each group or shard of the weights."""
        updates: list[Any] = []
        self._held_updates = updates
        try:
            return step(*args, **kwargs)
        finally:
            self._held_updates = None
            if updates:
                guarded(self._updated)(updates[0])

    def _hook_updates(self) -> None:
        self._has_update_hook = True
        updated, is_compiling = _torch.hook_safe(self._updated), _torch.asks_if_compiling()

        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not is_compiling():
                updated(optimizer)

        _torch.keep_eager(hook)
        self._patches.callback(sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook).remove)
        atexit.register(self._warn_if_stepless)

    def _model_called(
        self, calls: Calls, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], has_gradients: bool
    ) -> Ending | None:
        if has_gradients and (self._is_searching or self._state is _UPDATES_ONLY):
            if self._new_optimizers and id(module) not in self._searched:
                self._search(module)
            elif self._state is State.UPDATES_ONLY and self._model and _model.unwrapped(module) is self._model():
                self._enter(State.WATCHING_AGAIN, module, 0)
        if self._session is None:
            return None
        if self._session.batches == _MOST_BATCHES_IN_A_STEP:
            warn_once(_NO_UPDATES)
        return self._session.call(calls, module, args, kwargs, has_gradients)

    def _search(self, module: Any) -> None:
        """Begins a run if this is a model of the new optimizers, and not the one that is being watched."""
        self._searched.add(id(module))
        optimizers = list(self._new_optimizers.values())
        current, own = _sizes(_parameters(optimizers)), _sizes(module.parameters())
        held = sum(self._first_sizes.get(key) or current.get(key, 0) for key in own)
        total = sum(self._first_sizes.values()) or sum(current.values())
        # An optimizer that was made for master weights shares none with its model, but has as many.
        if own and (held >= _LEAST_SHARE * total or sum(own.values()) == total):
            self._end_search()
            inner = _model.unwrapped(module)
            if self._state is State.UPDATES_ONLY or inner is not (self._model and self._model()):
                self._model = weakref.ref(inner)
                self._enter(State.WATCHING, module, max(map(_updates_done, optimizers), default=0))

    def _end_search(self) -> None:
        self._new_optimizers.clear()
        self._first_sizes, self._searched, self._is_searching = {}, set(), False

    def _stop(self) -> None:
        """Goes back to IDLE."""
        self._end_search()
        self._end_session()
        if self._calls:
            self._calls.patches.close()
        self._state, self._calls, self._model = State.IDLE, None, None

    def _enter(self, state: State, model: Any, first_step: int) -> None:
        """Every state but IDLE begins a new session, which is a new attempt for the daemon."""
        self._end_session()
        self._state = state
        found: dict[str, Any] = {"first_step": max(first_step, self._steps_since_new_optimizer)}
        if model is not None:
            fabric = setup.lightning_mixed(getattr(vars(model).get("_strategy"), "precision", None))
            found.update(setup.layout(model), precision=setup.precision(model, fabric))
            model = discovery.with_head(_model.unwrapped(model))
        session = Session(_rank.Owner.PLAIN_LOOP, model, found, {})
        self._session = session if session.recorder.is_open else None
        if session.timing and state is not State.UPDATES_ONLY:
            Evaluation(session, session.timing)

    def _end_session(self) -> None:
        if self._session:
            self._warn_if_stepless()
            self._session.recorder.close(finished=True)
        self._session = self._stepping_optimizer = None
        self._empty_updates.clear()

    def _warn_if_stepless(self) -> None:
        if self._session and self._session.batches > 1 and not self._session.steps and not _rank.has_crashed():
            warn_once(_NO_UPDATES)

    def _updated(self, optimizer: Any) -> None:
        if self._held_updates is not None:
            self._held_updates[:] = [optimizer]
        elif self._session and self._session.batches:
            if self._empty_updates:
                self._empty_updates.clear()
            if self._turns.has_several:
                self._session.recorder.parts.mark(_parts.UPDATED)
                if not self._turns.is_last(optimizer, self._session.called(), self._session.batches):
                    return
            self._step()
        elif self._state is State.WATCHING_AGAIN or _others_report():
            return
        elif self._state is not State.WATCHING or id(optimizer) in self._new_optimizers:
            self._updated_without_calls(optimizer)
        else:
            # A second optimizer, or one that wraps another, updates in the same step. Many updates in a row do not.
            self._empty_updates[id(optimizer)] += 1
            if self._empty_updates[id(optimizer)] >= _MOST_EMPTY_UPDATES:
                self._steps_since_new_optimizer += _MOST_EMPTY_UPDATES - 1
                self._updated_without_calls(optimizer)

    def _updated_without_calls(self, optimizer: Any) -> None:
        """Without the model's calls there are still steps to report: those of the first optimizer to make one."""
        stepping = self._stepping_optimizer and self._stepping_optimizer()
        if stepping is optimizer:
            self._step()
        elif stepping is None:
            is_new = id(optimizer) in self._new_optimizers
            self._owner_searches += 1
            may_search = self._owner_searches <= _MOST_OWNER_SEARCHES
            model = discovery.owner_of(next(_parameters([optimizer]), None)) if may_search else None
            self._enter(State.UPDATES_ONLY, model, _updates_done(optimizer) - 1)
            self._stepping_optimizer = weakref.ref(optimizer)
            self._step()
            if is_new:
                # Other optimizers' parameters may have outweighed the model's, so look for a step without them.
                self._new_optimizers[id(optimizer)], self._is_searching = optimizer, True

    def _step(self) -> None:
        self._steps_since_new_optimizer += 1
        if self._is_searching:
            self._end_search()
        if self._session:
            self._session.step()


def _others_report() -> bool:
    return any(owner is not _rank.Owner.PLAIN_LOOP for owner in _rank.recorders.values())


def _parameters(optimizers: Iterable[Any]) -> Iterator[Any]:
    return (parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"])


def _sizes(parameters: Iterable[Any]) -> dict[int, int]:
    """Of those that are trained, by identity. Under ZeRO-3 a parameter is empty until it is used."""
    return {id(each): each.numel() or 1 for each in parameters if each.requires_grad}


def _updates_done(optimizer: Any) -> int:
    """The step that a resumed optimizer is at, where it keeps that on the host."""
    counts = (state.get("step", 0) for state in optimizer.state.values() if isinstance(state, dict))
    return max((int(n) for n in counts if isinstance(n, int) or getattr(n, "is_cpu", False)), default=0)
