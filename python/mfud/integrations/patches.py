"""Wrappers around the methods of classes and the functions of modules, which can be taken off again.

They go on classes and never on instances, so that a model that is copied, pickled or scripted holds nothing of mfud.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import types
from typing import Any, Callable

from mfud import _torch
from mfud._guard import guarded

_INHERITED = object()


class Patches(contextlib.ExitStack):
    """`close` undoes them, the newest first. Check `_torch.can_be_hooked()` before making any."""

    def wrap(self, cls: type[Any], name: str, around: Callable[..., Any]) -> None:
        """Sends calls of a method to `around(method, instance, *args, **kwargs)`, where `method` is bound."""
        detour = _Detour(around)
        wrapper = _wrapper(cls, name, detour)
        self.set(cls, name, wrapper)
        self.callback(setattr, detour, "around", None)
        _torch.keep_eager(wrapper, around)

    def wrap_function(self, module: Any, name: str, around: Callable[..., Any]) -> None:
        """Sends calls of a module's function to `around(function, *args, **kwargs)`."""
        detour, function, is_compiling = _Detour(around), getattr(module, name), _torch.asks_if_compiling()

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (around := detour.around) is None:
                return function(*args, **kwargs)
            return around(function, *args, **kwargs)

        self.set(module, name, wrapper)
        self.callback(setattr, detour, "around", None)
        _torch.keep_eager(wrapper, around)

    def replace(self, owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
        """Puts `make(function)` in the place of one of PyTorch's own functions, which saves each step two calls.

        Unlike an `around`, it must pass calls on by itself while torch.compile traces it, and after `close`.
        """
        function = getattr(owner, name)
        self.set(owner, name, wrapper := functools.wraps(function)(make(function)))
        _torch.keep_eager(wrapper)

    def notify(self, cls: type[Any], name: str, before: Any = None, after: Any = None) -> None:
        """Has `before` and `after` called with the instance around each call of a method. Their errors are warnings."""

        def around(method: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            if before:
                guarded(before)(instance)
            result = method(*args, **kwargs)
            if after:
                guarded(after)(instance)
            return result

        self.wrap(cls, name, around)

    def set(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner).get(name, _INHERITED)
        setattr(owner, name, value)

        @self.callback
        def restore() -> None:
            # A wrapper that someone else has wrapped since must stay, and then only passes calls on.
            if vars(owner).get(name) is value:
                delattr(owner, name) if own is _INHERITED else setattr(owner, name, own)


class _Detour:
    """All that a wrapper knows of mfud. A copy of it is empty."""

    def __init__(self, around: Callable[..., Any]) -> None:
        self.around: Callable[..., Any] | None = around

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def _wrapper(cls: type[Any], name: str, detour: _Detour) -> Callable[..., Any]:
    """dill and cloudpickle, with which MLflow and Ray save models, copy a script's own classes with their methods.

    So the wrapper has none of this module's globals: its copy only passes calls on, and loads where there is no mfud.
    """
    own, is_compiling = vars(cls).get(name), _torch.asks_if_compiling()

    def wrapper(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(super(cls, instance), name) if own is None else own.__get__(instance, cls)
        if is_compiling() or not detour or (around := detour.around) is None:
            return method(*args, **kwargs)
        return around(method, instance, *args, **kwargs)

    bare = {"__builtins__": builtins, "__name__": __name__, "__file__": __file__}
    return functools.wraps(getattr(cls, name))(types.FunctionType(wrapper.__code__, bare, closure=wrapper.__closure__))
