"""Instruments a script that knows nothing of mfud. `sitecustomize.py` calls in here as frameworks are imported."""

from __future__ import annotations

import importlib
from typing import Any, Callable

from mfud import _job, _torch
from mfud._guard import guarded, warn_if_newer
from mfud.inject.loop import PlainLoop
from mfud.integrations import timing
from mfud.integrations.lightning import Hooks
from mfud.integrations.patches import Patches


class Framework:
    """How mfud gets into one framework. A subclass is listed in `FRAMEWORKS`, and its module in `sitecustomize.py`."""

    module: str
    """The module after whose import `attach` is called."""
    newest_known: tuple[int, ...]
    """Training under a later version of the module's package is still followed, after a warning."""

    def __init__(self) -> None:
        self.patches = Patches()
        self.was_attached = False

    def attach(self, module: Any) -> None:
        raise NotImplementedError

    def detach(self) -> None:
        self.patches.close()

    def before_training(self, cls: type, method: str, prepare: Callable[[Any], None]) -> None:
        """Has `prepare` called with the instance before each call of the method that starts a training."""
        self.patches.notify(cls, method, before=prepare)
        self.patches.notify(cls, method, before=lambda _: warn_if_newer(self.module.split(".")[0], self.newest_known))


class PyTorch(Framework):
    module, newest_known = "torch", _torch.NEWEST_KNOWN

    def __init__(self) -> None:
        super().__init__()
        self.loop = PlainLoop(self.patches)

    def attach(self, module: Any) -> None:
        self.loop.attach(module)


class DeepSpeed(Framework):
    module, newest_known = "deepspeed.runtime.engine", (0,)

    def attach(self, module: Any) -> None:
        self.patches.wrap(module.DeepSpeedEngine, "step", _PYTORCH.loop.as_one_update)


class Safetensors(Framework):
    """A script may import it only when it first saves."""

    module, newest_known = "safetensors.torch", (0,)

    def attach(self, module: Any) -> None:
        timing.look_again()


class DistributedCheckpoint(Safetensors):
    module = "torch.distributed.checkpoint.state_dict_saver"


class Transformers(Framework):
    module, newest_known = "transformers.trainer", (5,)

    def attach(self, module: Any) -> None:
        self.before_training(module.CallbackHandler, "on_train_begin", self.add_callback)

    def add_callback(self, handler: Any) -> None:
        from mfud.huggingface import MfudCallback

        if not any(isinstance(callback, MfudCallback) for callback in handler.callbacks):
            handler.callbacks.append(MfudCallback()._as_injected())


class Lightning(Framework):
    module, newest_known = "lightning.pytorch.trainer.trainer", (2,)
    callback_module = "mfud.lightning"

    def attach(self, module: Any) -> None:
        # By then the model's own callbacks are there too, and a process that a strategy spawns has started.
        self.before_training(module.Trainer, "_run_stage", self.add_callback)

    def add_callback(self, trainer: Any) -> None:
        if trainer.state.fn == "fit" and not any(isinstance(callback, Hooks) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, importlib.import_module(self.callback_module).MfudCallback()._as_injected())


class PyTorchLightning(Lightning):
    module, callback_module = "pytorch_lightning.trainer.trainer", "mfud.pytorch_lightning"


_PYTORCH = PyTorch()
FRAMEWORKS = [
    _PYTORCH,
    DeepSpeed(),
    Safetensors(),
    DistributedCheckpoint(),
    Transformers(),
    Lightning(),
    PyTorchLightning(),
]


def attach(name: str, module: Any) -> None:
    """Takes a watched module that has just been imported. Two copies of the start-up file may both report it."""
    for framework in FRAMEWORKS:
        if framework.module == name and not framework.was_attached and not _job.disabled() and _torch.can_be_hooked():
            framework.was_attached = True
            guarded(framework.attach)(module)
