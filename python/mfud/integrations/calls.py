"""Sees the calls of the model that is being trained, without a hook on the model and without entering compiled code."""

from __future__ import annotations

import inspect
import weakref
from typing import Any, Callable

from mfud import _batch, _model, _torch
from mfud._recorder import Recorder
from mfud.integrations.patches import Patches


class Watch:
    """Tells of one module's calls. `on_training` gets the batch, and returns the recorder that times the call."""

    def __init__(self, module: Any, on_training: Callable[[Any], Any], on_evaluation: Any = None) -> None:
        self.module = weakref.ref(module)
        self._on_training, self._on_evaluation = on_training, on_evaluation
        self._unwrapped = weakref.ref(_model.unwrapped(module))
        self._names = _argument_names(self._unwrapped())
        self._is_in_call = False
        self._has_trained = False
        self._timing: Recorder | None = None
        self._begin, self._end = _torch.hook_safe(self._begin_call), _torch.hook_safe(Recorder.end_forward)
        self.patches = Patches()
        self.patches.wrap(type(module), "__call__", self.around)

    def is_in_evaluation_mode(self) -> bool:
        return self._has_trained and not getattr(self._unwrapped(), "training", True)

    def around(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module is not self.module() or self._is_in_call:
            return call(*args, **kwargs)
        self._is_in_call, self._timing = True, None
        try:
            self._begin(args, kwargs)
            return call(*args, **kwargs)
        finally:
            self._is_in_call = False
            if self._timing:
                self._end(self._timing)

    def _begin_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        training_mode = getattr(self._unwrapped(), "training", True)
        # `from_pretrained` leaves a model in evaluation mode, and some scripts train it so.
        if _torch.may_be_training() and (training_mode or not self._has_trained):
            self._has_trained = training_mode
            self._timing = self._on_training(_batch.of_call(self._names, args, kwargs))
        elif self._on_evaluation and self.is_in_evaluation_mode():
            self._on_evaluation()


def _argument_names(module: Any) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
