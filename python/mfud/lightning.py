"""MFU for the Trainer of `lightning.pytorch`: `Trainer(..., callbacks=[MfudCallback()])`."""

from lightning.pytorch import Callback

from mfud.integrations.lightning import Hooks

__all__ = ["MfudCallback"]


class MfudCallback(Hooks, Callback):  # type: ignore[misc]
    """Reports a Trainer's work to the daemon, and sends the daemon's figures to the Trainer's loggers as `mfud/*`."""
