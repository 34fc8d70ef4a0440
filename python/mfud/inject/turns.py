"""Tells when several optimizers have all taken their turn in a step, as a generator's and a discriminator's do."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from mfud.integrations.kinds import Callee

_MOST_OPTIMIZERS = 16


class Turns:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.has_several = False
        self._done: dict[int, int] = {}
        """The optimizers that have updated in this step, each with the number of batches before that."""
        self._irregular: set[int] = set()
        """Those that have let a step go by, and are not waited for until they update again."""

    def add(self, optimizer: Any) -> None:
        if len(self._optimizers) < _MOST_OPTIMIZERS:
            self._optimizers[id(optimizer)] = optimizer
        self.has_several = len(self._optimizers) > 1

    def is_last(self, optimizer: Any, called: Iterable[Callee], batches: int) -> bool:
        """Notes an update. It ends the step, unless a model that was called has another optimizer still to come."""
        if len(self._optimizers) < 2:
            return True
        key = id(optimizer)
        is_repeat = self._done.get(key, batches) < batches
        self._done[key] = batches
        self._irregular.discard(key)
        weights = {key: _first_weight(each) for key, each in self._optimizers.items()}
        updated = {weights.get(key) for key in self._done}
        awaited = {
            key
            for key, weight in weights.items()
            if weight not in updated and key not in self._irregular and any(weight in c.parameter_ids for c in called)
        }
        if awaited and not is_repeat:
            return False
        self._irregular |= awaited
        self._done.clear()
        return True


def _first_weight(optimizer: Any) -> int:
    return next((id(each) for group in optimizer.param_groups for each in group["params"]), 0)
