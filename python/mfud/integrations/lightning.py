"""The hooks of the Lightning callback. `lightning` and `pytorch_lightning` each want them on their own base class."""

from __future__ import annotations

from typing import Any

from mfud import _batch
from mfud._guard import guarded
from mfud.integrations import setup
from mfud.integrations.callback import Callback


class Hooks(Callback):
    _global_step = 0

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        found = {
            "parallel": setup.layout(pl_module, mesh=getattr(trainer.strategy, "_device_mesh", None))["parallel"],
            "precision": setup.precision(pl_module, setup.lightning_mixed(trainer.precision_plugin)),
            "first_step": trainer.global_step,
        }
        if trainer.log_every_n_steps:
            found["log_every"] = trainer.log_every_n_steps
        self._global_step = trainer.global_step
        if session := self._begin(pl_module, found, trainer.global_rank, trainer.world_size):
            session.follow(pl_module)
            # `on_save_checkpoint` comes before the file is written, and nothing comes after.
            session.pause_during(type(trainer), "save_checkpoint", "checkpoint")

    @guarded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if session := self._live:
            session.batch_arrived()

    @guarded
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        session = self._live
        if session is None:
            return
        # A compiled `training_step` hides its calls, and then the loader's batch is all that can be counted.
        if not session.called() and _batch.is_countable(batch):
            session.add(batch)
        # With several optimizers the number goes up by more than one.
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            session.step()
            self._log(trainer, self._take_figures())
        session.await_batch()

    def _log(self, trainer: Any, figures: dict[str, float]) -> None:
        # Not through `LightningModule.log`, which would copy each number to the device and back.
        for logger in trainer.loggers if figures and trainer.log_every_n_steps else ():
            logger.log_metrics(dict(figures), step=int(figures["mfud/step"]) - 1)  # Lightning counts from 0

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if session := self._live:
            session.recorder.begin_pause("eval")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if session := self._live:
            session.end_pause()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(finished=False)
