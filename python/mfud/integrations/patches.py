"""Wrappers around the methods of classes, which can be taken off again.

They go on classes and never on instances, so that a model that is copied, pickled or scripted holds nothing of mfud.
"""

from __future__ import annotations

import builtins
import functools
import sys
import types
from typing import Any, Callable, TypeVar, cast

from mfud._guard import guarded, warn_of

Function = TypeVar("Function", bound=Callable[..., Any])
_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[type, str, Any, Any]] = []
        self._detours: list[_Detour] = []

    def wrap(self, cls: type[Any], name: str, around: Callable[..., Any]) -> None:
        """Sends calls of a method to `around(method, instance, *args, **kwargs)`, where `method` is bound."""
        require_torch()
        detour = _Detour(around)
        wrapper = _wrapper(cls, name, detour)
        self._detours.append(detour)
        self.set(cls, name, wrapper)
        keep_eager(wrapper, around, compiling)

    def set(self, cls: type, name: str, value: Any) -> None:
        self._applied.append((cls, name, vars(cls).get(name, _INHERITED), value))
        setattr(cls, name, value)

    def undo(self) -> None:
        """A wrapper that someone else has wrapped since must stay, but only passes calls on."""
        while self._detours:
            self._detours.pop().around = None
        while self._applied:
            cls, name, own, value = self._applied.pop()
            if vars(cls).get(name) is not value:
                continue
            if own is _INHERITED:
                delattr(cls, name)
            else:
                setattr(cls, name, own)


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
    own, is_compiling = vars(cls).get(name), sys.modules["torch"].compiler.is_compiling

    def wrapper(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(super(cls, instance), name) if own is None else own.__get__(instance, cls)
        if is_compiling() or not detour or (around := detour.around) is None:
            return method(*args, **kwargs)
        return around(method, instance, *args, **kwargs)

    bare = {"__builtins__": builtins, "__name__": __name__, "__file__": __file__}
    return functools.wraps(getattr(cls, name))(types.FunctionType(wrapper.__code__, bare, closure=wrapper.__closure__))


def require_torch() -> None:
    """Call it before anything is changed: with an older PyTorch a wrapper would raise into the script."""
    if not hasattr(getattr(sys.modules.get("torch"), "compiler", None), "is_compiling"):
        raise RuntimeError("it takes PyTorch 2.3 or newer")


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
    """`procedure`, made safe to call from a hook: it raises nothing, and nothing of it is compiled or traced."""
    torch = sys.modules["torch"]
    shielded = torch.compiler.disable(guarded(_outside_dispatch_modes(procedure)))
    compiler = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
    if compiler is None:
        return cast(Function, shielded)
    dispatch_modes = torch._C._len_torch_dispatch_stack

    def direct(*args: Any) -> None:
        # The shield costs more than most procedures, and is rarely needed.
        if compiler() is not None or dispatch_modes():
            shielded(*args)
            return
        try:
            procedure(*args)
        except Exception as error:
            warn_of(procedure.__name__.strip("_"), error)

    keep_eager(direct)
    return cast(Function, direct)


def _outside_dispatch_modes(procedure: Callable[..., None]) -> Callable[..., None]:
    """Selective checkpointing would record the operators that count a batch, and miss them when it recomputes.

    A call under a tracer, or on fake tensors, is no training, and is passed over.
    """
    torch = sys.modules["torch"]

    @functools.wraps(procedure)
    def unseen(*args: Any) -> None:
        if not torch._C._len_torch_dispatch_stack():
            return procedure(*args)
        keys = torch._C._TorchDispatchModeKey
        if all(torch._C._get_dispatch_mode(key) is None for key in (keys.PROXY, keys.FAKE)):
            with torch.utils._python_dispatch._disable_current_modes():
                procedure(*args)

    return unseen
