"""MFU for the Trainer of `pytorch_lightning`: `Trainer(..., callbacks=[MfudCallback()])`."""

from pytorch_lightning import Callback

from mfud.integrations.lightning import Hooks

__all__ = ["MfudCallback"]


class MfudCallback(Hooks, Callback):  # type: ignore[misc]
    """Reports a Trainer's work to the daemon, and sends the daemon's figures to the Trainer's loggers as `mfud/*`."""
