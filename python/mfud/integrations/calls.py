"""Sees the calls of the model that is being trained, without a hook on the model and without entering compiled code."""

from __future__ import annotations

import inspect
import math
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Callable, Protocol

from mfud import _batch, _model
from mfud._tracker import Tracker
from mfud.integrations.patches import Patches, aside, compiling, keep_eager


class Search:
    """Finds the outermost module that is called with gradients on and holds at least half of some parameters.

    A global forward hook would see no keywords, make torch.compile warn, and be traced into graphs. Instead the search
    takes the slot through which `Module.compile` diverts a call. Set on the class, that slot sees every eager call,
    and tracing passes it by. `compiled` are the modules that have filled it for themselves.

    `found` is told of the module just before its call, and starts a `Watch` if it wants to see that call and others.
    """

    def __init__(
        self, parameters: Callable[[], Iterable[Any]], compiled: Iterable[Any], found: Callable[[Any], Watch | None]
    ) -> None:
        self._parameters, self._found = parameters, found
        self._rejected: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._sizes: dict[int, int] = {}
        self._total = 0
        self._watch: Watch | None = None
        self._patches = Patches()
        self._consider = aside(self._consider_module)

        def divert(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling():
                return module._call_impl(*args, **kwargs)
            return self._around(module._call_impl, module, *args, **kwargs)

        keep_eager(divert, self._around)
        self._patches.set(sys.modules["torch"].nn.Module, "_compiled_call_impl", divert)
        for cls in {type(module) for module in compiled}:
            self._patches.wrap(cls, "__call__", self._around)

    def stop(self) -> None:
        self._patches.undo()

    def _around(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys.modules["torch"].is_grad_enabled() and id(module) not in self._rejected:
            self._consider(module)
        watch, self._watch = self._watch, None
        return watch.around(call, module, *args, **kwargs) if watch else call(*args, **kwargs)

    def _consider_module(self, module: Any) -> None:
        torch = sys.modules["torch"]
        if not _learning():
            return
        self._rejected[id(module)] = module
        # DDP's own forward waits for the other ranks, and Lightning leaves its `training` flag wrong.
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return
        if not self._sizes:
            # Under ZeRO-3 a parameter is empty until it is used.
            self._sizes = {id(each): each.numel() or 1 for each in self._parameters() if each.requires_grad}
            self._total = sum(self._sizes.values())
        held = sum(self._sizes.get(id(parameter), 0) for parameter in module.parameters())
        if held and 2 * held >= self._total:
            self.stop()
            self._watch = self._found(module)


class Listener(Protocol):
    def training_call(self, batch: Any) -> Tracker | None:
        """Returns the tracker that has begun to time the call, if one has."""

    def evaluation_call(self) -> None: ...


class Watch:
    """Tells a listener of one module's calls."""

    def __init__(self, module: Any, listener: Listener) -> None:
        self.module = weakref.ref(module)
        self._listener = listener
        self._names = _argument_names(module)
        self._bare_arguments = _bare_arguments(self._names)
        self._depth = 0
        self._has_trained = False
        self._timing: Tracker | None = None
        self._begin, self._end = aside(self._begin_call), aside(Tracker._end_forward)
        self._patches = Patches()
        self._patches.wrap(type(module), "__call__", self.around)

    def stop(self) -> None:
        self._patches.undo()

    def is_in_evaluation_mode(self) -> bool:
        module = self.module()
        return self._has_trained and module is not None and not unwrapped(module).training

    def around(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module is not self.module() or self._depth:
            return call(*args, **kwargs)
        self._depth, self._timing = 1, None
        try:
            self._begin(module, args, kwargs)
            return call(*args, **kwargs)
        finally:
            self._depth = 0
            if self._timing:
                self._end(self._timing)

    def _begin_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        training_mode = unwrapped(module).training
        # `from_pretrained` leaves a model in evaluation mode, and some scripts train it so.
        if _learning() and (training_mode or not self._has_trained):
            self._has_trained = training_mode
            is_bare = not kwargs and 0 < len(args) <= self._bare_arguments
            self._timing = self._listener.training_call(args[0] if is_bare else self._batch(args, kwargs))
        elif self.is_in_evaluation_mode():
            self._listener.evaluation_call()

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fields = {**dict(zip(self._names, args)), **kwargs} if args else kwargs
        for key in _batch.INPUT_KEYS:
            if key in fields and hasattr(fields[key], "shape"):
                return fields
        first = args[0] if args else fields.get(self._names[0]) if self._names else None
        return {**fields, "input": first} if hasattr(first, "shape") else first


def unwrapped(module: Any) -> Any:
    """The module inside the wrappers of torch.compile, DDP, FSDP and Fabric."""
    if "_original_module" in module._modules:
        return unwrapped(module._modules["_original_module"])
    for name in ("_orig_mod", "module", "_fsdp_wrapped_module"):
        if name in module._modules and len(module._modules) == 1:
            return unwrapped(module._modules[name])
    return module


def compiled_in_place(module: Any) -> list[Any]:
    return [layer for layer in _model.layers(module) if vars(layer).get("_compiled_call_impl")]


def _learning() -> bool:
    """Whether a call made now can be part of training. Activation checkpointing repeats calls during the backward."""
    native = sys.modules["torch"]._C
    return bool(native.is_grad_enabled() and native._current_graph_task_id() == -1 and not native._is_tracing())


def _bare_arguments(names: list[str]) -> float:
    """With up to so many positional arguments, the first is the whole batch."""
    if names and names[0] in _batch.KEYS - {"input_ids", "tokens", "input", "inputs"}:
        return 0
    return next((place for place, name in enumerate(names) if place and name in _batch.KEYS), math.inf)


def _argument_names(module: Any) -> list[str]:
    try:
        parameters = inspect.signature(unwrapped(module).forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
