"""Sees the outermost calls of modules, without a hook on any module and without entering compiled code.

A global forward hook would see no keywords, make torch.compile warn, and be traced into graphs. Instead this takes the
slot through which `Module.compile` diverts a call. Set on the class, that slot sees every eager call, and tracing
passes it by.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from threading import get_ident
from typing import Any, Callable

from mfud import _model, _torch
from mfud.integrations.patches import Patches

Ending = Callable[[], None]
Listener = Callable[["Calls", Any, tuple[Any, ...], dict[str, Any], bool], "Ending | None"]
"""Told of a model's call just before it, and whether it will have gradients.

What it returns is called just after, and must be safe in a hook.
"""


class Calls:
    """Tells `listener` of each call of a model that is not part of another. Closing `patches` ends that.

    A *model* is any module with weights, except one that only holds models: their calls are told in its place.
    """

    def __init__(self, listener: Listener) -> None:
        self.patches = Patches()
        self._listener = listener
        self._thread: int | None = None
        """The one that trains. Others, which may prepare data with a model, run beside it."""
        self._in_call: list[bool] = []
        """Holds an item during a model's call."""
        self._ending: Ending | None = None
        self._is_model: dict[int, tuple[weakref.ref[Any], bool]] = {}
        self._skipped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._wrapped: set[type] = set()
        self._begin = _torch.hook_safe(self._begin_call)
        self._module = module = sys.modules["torch"].nn.Module
        self._is_grad_enabled = sys.modules["torch"].is_grad_enabled
        self._backward_pass_id, self._is_jit_tracing = _torch.get("backward_pass_id"), _torch.get("is_jit_tracing")
        self._divert = _torch.for_call_slot(self._around, self._in_call)
        self.patches.set(module, _torch.CALL_SLOT, self._divert)
        self.patches.notify(module, "compile", after=lambda each: self.include_compiled([each]))
        self.patches.callback(self._stop_skipping)

    def include_compiled(self, modules: Iterable[Any]) -> None:
        """A module that was compiled in place has filled the slot for itself, so its class is wrapped."""
        for cls in {type(module) for module in modules if vars(module).get(_torch.CALL_SLOT)} - self._wrapped:
            self._wrapped.add(cls)
            self.patches.wrap(cls, "__call__", self._around_compiled)

    def pass_over(self, modules: Iterable[Any]) -> None:
        """The work of these belongs to the call before theirs, as that of a head belongs to its body's."""
        for module in modules:
            self._note(module, is_model=False)

    def _around_compiled(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(call, module, args, kwargs)

    def _around(self, call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._in_call or (self._thread and self._thread != get_ident()):
            return call(*args, **kwargs)
        known = self._is_model.get(id(module))
        if known is None or known[1]:
            self._begin(module, args, kwargs, known)
        if not self._in_call:
            return call(*args, **kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            self._in_call.clear()
            ending, self._ending = self._ending, None
            if ending:
                ending()

    def _begin_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], known: Any) -> None:
        if self._backward_pass_id() != -1 or self._is_jit_tracing():
            return  # activation checkpointing repeats calls during the backward pass
        # TRL has a model's call run a function of its own, which is given the model and makes the real calls.
        if args and isinstance(args[0], self._module) and args[0] in _model.layers(module):
            return
        if known is None:
            if _torch.is_compiling():
                return  # a module of the compiler's own
            self._note(module, is_model=False)  # which stands if the question raises
            if not _is_model(module):
                return
            self._note(module, is_model=True)
            self._skip_layers(module)
        if has_gradients := self._is_grad_enabled() or _torch.will_have_gradients():
            self._thread = get_ident()
        self._in_call.append(True)
        self._ending = self._listener(self, module, args, kwargs, has_gradients)

    def _note(self, module: Any, is_model: bool) -> None:
        known, key = self._is_model, id(module)
        known[key] = (weakref.ref(module, lambda _: known.pop(key, None)), is_model)

    def _skip_layers(self, model: Any) -> None:
        """Empties the slot of the modules inside a model's layers, so that their many calls cost nothing.

        PyTorch leaves the slot out when it saves or copies a module. Compiled code would notice the change.
        """
        nn = sys.modules["torch"].nn
        if any(map(_torch.is_compiled, model.modules())):
            return
        stacks = [each for each in model.modules() if isinstance(each, (nn.ModuleList, nn.Sequential))]
        for module in (inner for stack in stacks for layer in stack.children() for inner in list(layer.modules())[1:]):
            if id(module) not in self._is_model and _torch.CALL_SLOT not in vars(module):
                vars(module)[_torch.CALL_SLOT] = None
                self._skipped[id(module)] = module

    def _stop_skipping(self) -> None:
        for module in list(self._skipped.values()):
            if vars(module).get(_torch.CALL_SLOT, True) is None:
                del vars(module)[_torch.CALL_SLOT]


def _is_model(module: Any) -> bool:
    # DDP's own forward waits for the other ranks, and Lightning leaves its `training` flag wrong.
    if isinstance(module, sys.modules["torch"].nn.parallel.DistributedDataParallel):
        return False
    if next(module.parameters(), None) is None:
        return False
    if _torch.is_compiled(module) or isinstance(module, sys.modules["torch"].nn.DataParallel):
        return True  # the calls inside cannot be seen
    if _model.unwrapped(module) is not module:
        return _torch.FSDP_CHILD in dict(module.named_children())  # whose child has weights only during the call
    # PEFT's wrapper calls its model's `forward`, which cannot be seen either.
    return (
        _model.has_config(module) or hasattr(module, "peft_config") or not any(map(_model.has_config, module.modules()))
    )
