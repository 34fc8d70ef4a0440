"""Windows, logged into the trainer's own W&B run through the trainer's SDK."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from mfud._guard import warn_once


def _run(option: Any) -> Any:
    return option if hasattr(option, "log") else getattr(sys.modules.get("wandb"), "run", None)


def group(option: Any) -> str | None:
    """The trainer's group, for the daemon's own W&B run to join."""
    name = getattr(_run(option), "group", None) or os.environ.get("WANDB_RUN_GROUP")
    return name if isinstance(name, str) else None


class WandbLog:
    """`option` is a run, or True for whichever run is current when a window comes."""

    def __init__(self, option: Any, rank: int) -> None:
        self._option = option
        self._rank = rank
        self._prepared: Any = None

    def log_to_wandb(self, window: Mapping[str, Any]) -> None:
        run = _run(self._option)
        if run is None:
            if self._rank == 0:  # the other ranks seldom have a run
                warn_once("wandb=True, but there is no W&B run to log to: call wandb.init()")
            return
        if run is not self._prepared:
            self._prepared = run
            run.define_metric("mfud/step")
            run.define_metric("mfud/*", step_metric="mfud/step")
        figures = {f"mfud/{name}": value for name, value in window.items() if type(value) in (int, float)}
        # A commit would advance the run's step, and the SDK would then drop the trainer's next row.
        run.log(figures, commit=False)
