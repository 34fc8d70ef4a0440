"""Wrappers around the methods of classes, which can be taken off again.

They go on classes and never on instances, so that a model that is copied, pickled or scripted holds nothing of mfud.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, TypeVar, cast

from mfud._guard import guarded

Function = TypeVar("Function", bound=Callable[..., Any])
_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[type, str, Any, Any]] = []

    def wrap(self, cls: type[Any], name: str, around: Callable[..., Any]) -> None:
        """Sends calls of a method to `around(method, instance, *args, **kwargs)`, where `method` is bound."""
        own = vars(cls).get(name, _INHERITED)
        applied = self._applied

        @functools.wraps(getattr(cls, name))
        def wrapper(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            method = getattr(super(cls, instance), name) if own is _INHERITED else own.__get__(instance, cls)
            if compiling() or not applied:
                return method(*args, **kwargs)
            return around(method, instance, *args, **kwargs)

        self.set(cls, name, wrapper)
        keep_eager(wrapper, around, compiling)

    def set(self, cls: type, name: str, value: Any) -> None:
        self._applied.append((cls, name, vars(cls).get(name, _INHERITED), value))
        setattr(cls, name, value)

    def undo(self) -> None:
        """A wrapper that someone else has wrapped since must stay, but only passes calls on."""
        applied, self._applied = self._applied, []
        while applied:
            cls, name, own, value = applied.pop()
            if vars(cls).get(name) is not value:
                continue
            if own is _INHERITED:
                delattr(cls, name)
            else:
                setattr(cls, name, own)


def compiling() -> bool:
    """Whether torch.compile is tracing the caller, which must then touch no state: that would break the graph."""
    return bool(sys.modules["torch"].compiler.is_compiling())


def keep_eager(*functions: Callable[..., Any]) -> None:
    """Beside a graph break, torch.compile tries to compile every function that is called. It will leave these alone.

    PyTorch does the same for its own `Module.__call__`. What they call is still compiled.
    """
    skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    if skip_code:
        for function in functions:
            skip_code(function.__code__)


def aside(procedure: Function) -> Function:
    """`procedure`, made safe to call from a hook: it raises nothing, and neither it nor what it calls is compiled."""
    return cast(Function, sys.modules["torch"].compiler.disable(guarded(procedure)))
