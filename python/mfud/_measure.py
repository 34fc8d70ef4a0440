"""The cost of a model that the daemon has no formula for, counted once by running it under PyTorch's FLOP counter."""

from __future__ import annotations

from typing import NamedTuple


class Measurement(NamedTuple):
    """What `measure` counted. A `Tracker` takes it in place of a model."""

    flops: int
    tokens: int

    @property
    def flops_per_token(self) -> float:
        return self.flops / self.tokens
