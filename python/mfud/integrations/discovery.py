"""Finds the model that is being trained."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Callable

from mfud import _torch
from mfud.integrations.calls import Watch
from mfud.integrations.patches import Patches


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
        self.patches = Patches()
        self._consider = _torch.hook_safe(self._consider_module)
        self.patches.set(sys.modules["torch"].nn.Module, _torch.CALL_SLOT, _torch.for_call_slot(self._around))
        for cls in {type(module) for module in compiled}:
            self.patches.wrap(cls, "__call__", self._around)

    def _around(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys.modules["torch"].is_grad_enabled() and id(module) not in self._rejected:
            self._consider(module)
        watch, self._watch = self._watch, None
        return watch.around(call, module, *args, **kwargs) if watch else call(*args, **kwargs)

    def _consider_module(self, module: Any) -> None:
        if not _torch.may_be_training():
            return
        self._rejected[id(module)] = module
        # DDP's own forward waits for the other ranks, and Lightning leaves its `training` flag wrong.
        if isinstance(module, sys.modules["torch"].nn.parallel.DistributedDataParallel):
            return
        if not self._sizes:
            # Under ZeRO-3 a parameter is empty until it is used.
            self._sizes = {id(each): each.numel() or 1 for each in self._parameters() if each.requires_grad}
            self._total = sum(self._sizes.values())
        held = sum(self._sizes.get(id(parameter), 0) for parameter in module.parameters())
        if held and 2 * held >= self._total:
            self.patches.close()
            self._watch = self._found(module)


def with_head(module: Any) -> Any:
    """A script that calls `model.forward()` shows only the body of a transformers model, without its head's cost."""
    if not hasattr(type(module), "base_model_prefix") or module.base_model is not module:
        return module
    return next((parent for parent in _configured_modules() if module in parent.children()), module)


def owner_of(parameter: Any) -> Any:
    """The largest model with a config that holds this parameter, or None."""
    owners = (module for module in _configured_modules() if any(each is parameter for each in module.parameters()))
    return max(owners, key=lambda module: len(list(module.modules())), default=None)


def _configured_modules() -> list[Any]:
    """The process's modules that have a config. A module does not know its parents, so this looks at every object."""
    cls = sys.modules["torch"].nn.Module
    return [each for each in gc.get_objects() if issubclass(type(each), cls) and "config" in vars(each)]
