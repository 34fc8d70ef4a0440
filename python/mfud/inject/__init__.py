"""Instruments a script that knows nothing of mfud. `sitecustomize.py` calls in here as frameworks are imported."""

from __future__ import annotations

import importlib
from typing import Any, Callable

from mfud import _job
from mfud._guard import guarded
from mfud.integrations.patches import Patches

_for_good = Patches()
_attached: set[str] = set()


def attach(name: str, module: Any) -> None:
    """Takes a watched module that has just been imported. Two copies of the start-up file may both report it."""
    if _job.disabled() or name in _attached:
        return
    _attached.add(name)
    if name == "torch":
        from mfud.inject.loop import PlainLoop

        PlainLoop().attach(_for_good)
    elif name == "transformers.trainer":
        _for_good.wrap(module.CallbackHandler, "on_train_begin", _first(_add_to_hugging_face))
    else:
        # By then the model's own callbacks are there too, and a process that a strategy spawns has started.
        _for_good.wrap(module.Trainer, "_run_stage", _first(_add_to_lightning))


def _first(prepare: Callable[[Any], None]) -> Callable[..., Any]:
    def around(method: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        guarded(prepare)(owner)
        return method(*args, **kwargs)

    return around


def _add_to_hugging_face(handler: Any) -> None:
    from mfud.huggingface import MfudCallback

    if not any(isinstance(callback, MfudCallback) for callback in handler.callbacks):
        handler.callbacks.append(MfudCallback._injected())


def _add_to_lightning(trainer: Any) -> None:
    from mfud.integrations.lightning import Hooks

    if trainer.state.fn == "fit" and not any(isinstance(callback, Hooks) for callback in trainer.callbacks):
        in_unified_package = any(cls.__module__.startswith("lightning.") for cls in type(trainer).__mro__)
        module = importlib.import_module("mfud.lightning" if in_unified_package else "mfud.pytorch_lightning")
        trainer.callbacks.insert(0, module.MfudCallback._injected())
