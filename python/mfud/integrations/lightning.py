"""The hooks of the Lightning callback. `lightning` and `pytorch_lightning` each want them on their own base class."""

from __future__ import annotations

from typing import Any

from mfud import _model
from mfud._guard import guarded
from mfud.integrations import setup
from mfud.integrations.callback import Callback
from mfud.integrations.session import is_countable


class Hooks(Callback):
    _global_step = 0
    _has_seen_batch = False

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        model = _configured_model(pl_module)
        found = {
            "parallel": _tensor_parallel(trainer) or setup.layout(model)["parallel"],
            "precision": setup.precision(pl_module, setup.lightning_mixed(trainer.precision_plugin)),
            "first_step": trainer.global_step,
        }
        if trainer.log_every_n_steps:
            found["log_every"] = trainer.log_every_n_steps
        self._global_step, self._has_seen_batch = trainer.global_step, False
        if session := self._begin(model, found, trainer.global_rank, trainer.world_size):
            session.follow(pl_module)
            # `on_save_checkpoint` comes before the file is written, and nothing comes after.
            session.pause_during(type(trainer), "save_checkpoint", "checkpoint")

    @guarded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if session := self._live:
            session.batch_arrived()
            if not self._has_seen_batch:
                # A batch in a form of the script's own can still be counted where it enters the model.
                self._has_seen_batch, session.counts_calls = True, not is_countable(batch)

    @guarded
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        session = self._live
        if session is None:
            return
        if not session.counts_calls and batch is not None:
            session.add(batch)
        # With several optimizers the number goes up by more than one.
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            session.step()
            self._log(trainer, session.take_figures())
        session.await_batch()

    def _log(self, trainer: Any, figures: dict[str, float]) -> None:
        # Not through `LightningModule.log`, which would copy each number to the device and back.
        for logger in trainer.loggers if figures and trainer.log_every_n_steps else ():
            logger.log_metrics(dict(figures), step=int(figures["mfud/step"]) - 1)  # Lightning counts from 0

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if session := self._live:
            session.tracker._begin_pause("eval")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if session := self._live:
            session.end_pause()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(finished=False)


def _configured_model(pl_module: Any) -> Any:
    """The child that is the model, under whatever name, where one holds nearly all the parameters."""

    def size(module: Any) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    largest = max(pl_module.children(), key=size, default=pl_module)
    return largest if size(largest) >= 0.9 * size(pl_module) and "model" in _model.describe(largest) else pl_module


def _tensor_parallel(trainer: Any) -> dict[str, int] | None:
    mesh = getattr(trainer.strategy, "_device_mesh", None)
    names = getattr(mesh, "mesh_dim_names", None) or ()
    return {"tp": mesh.size(names.index("tensor_parallel"))} if mesh and "tensor_parallel" in names else None
