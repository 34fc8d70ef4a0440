"""MFU for Hugging Face's Trainer: `Trainer(..., callbacks=[MfudCallback()])`."""

from __future__ import annotations

import inspect
from typing import Any, Callable

from transformers import Trainer, TrainerCallback

from mfud._guard import guarded
from mfud.integrations import setup
from mfud.integrations.callback import Callback

__all__ = ["MfudCallback"]

_PAUSES = {"evaluate": "eval", "predict": "eval", "_save_checkpoint": "checkpoint", "save_model": "checkpoint"}


class MfudCallback(Callback, TrainerCallback):  # type: ignore[misc]
    """Reports a Trainer's work to the daemon, and adds the daemon's figures to the Trainer's log as `mfud/*`."""

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        model = trainer.model
        mixed = "bf16" if args.bf16 else "fp16" if args.fp16 else None
        tp = trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1
        found = {
            **setup.layout(trainer.model_wrapped, tp),
            "precision": "fp8" if trainer.accelerator.mixed_precision == "fp8" else setup.precision(model, mixed),
            "first_step": state.global_step,
        }
        if args.logging_strategy == "steps" and state.logging_steps >= 1:
            found["log_every"] = int(state.logging_steps)
        if session := self._begin(model, found, args.process_index, args.world_size):
            session.follow(trainer.model_wrapped)
            # Callbacks hear when these are over but not when they begin, and hear of a log after its reporters do.
            for method, pause in _PAUSES.items():
                session.pause_during(type(trainer), method, pause)
            session.patches.wrap(Trainer, "log", self._log)

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._live:
            session.batch_arrived()

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._live:
            session.step()
            session.await_batch()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()

    def _log(self, log: Callable[..., Any], trainer: Any, /, logs: Any, *args: Any, **kwargs: Any) -> Any:
        self._add_figures(logs)
        result = log(logs, *args, **kwargs)
        if session := self._live:
            session.await_batch()
        return result

    @guarded
    def _add_figures(self, logs: dict[str, float]) -> None:
        # Only the log of training has `loss`. The others are returned to the script as metrics.
        if (session := self._live) and "loss" in logs:
            session.recorder.poll()
            logs.update(self._take_figures())


def _calling_trainer() -> Any:
    """Callbacks are handed the Trainer's parts, but neither the Trainer nor the wrapped model that it calls."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), Trainer):
            return owner
    raise RuntimeError("the callback was not called by a Trainer")
