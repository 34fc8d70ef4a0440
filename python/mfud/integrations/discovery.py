"""Finds the model that a module or a parameter belongs to."""

from __future__ import annotations

import gc
import sys
from typing import Any


def with_head(module: Any) -> Any:
    """A script that calls `model.forward()` shows only the body of a transformers model, without its head's cost."""
    if not hasattr(type(module), "base_model_prefix") or module.base_model is not module:
        return module
    return next((parent for parent in _configured_modules() if module in parent.children()), module)


def owner_of(parameter: Any) -> Any:
    """The largest model with a config that holds this parameter, or None."""
    owners = (module for module in _configured_modules() if any(each is parameter for each in module.parameters()))
    return max(owners, key=lambda module: len(list(module.modules())), default=None)


def _configured_modules() -> list[Any]:
    """The process's modules that have a config. A module does not know its parents, so this looks at every object."""
    cls = sys.modules["torch"].nn.Module
    return [each for each in gc.get_objects() if issubclass(type(each), cls) and "config" in vars(each)]
