"""Follows a model's matrices through its forward pass, to find those whose work no operator shows."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# A table of embeddings or positions is used up here, without a product.
_TABLE_USES = ("embedding", "_embedding_bag", "add")


class WeightUse:
    """A matrix is explained once it, or something made of it, enters a counted product or the loss."""

    def __init__(self, model: Any) -> None:
        self._matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
        self._explained: set[str] = set()
        self._made_of: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        for name, weight in self._matrices.items():
            self._mark([weight], {name})

    def follow(self, operator: Any, inputs: Iterable[Any], outputs: Iterable[Any], is_counted: bool) -> None:
        name = operator.overloadpacket.__name__.rstrip("_")
        if is_counted or name in _TABLE_USES:
            self.explain(inputs)
        elif not (name.startswith("new_") or name.endswith("_like")):  # these take only a shape or a type
            self._mark(outputs, self._sources(inputs))

    def explain(self, values: Iterable[Any]) -> None:
        self._explained |= self._sources(values)

    def unexplained(self) -> list[str]:
        trained = (name for name, weight in self._matrices.items() if weight.grad is not None)
        return [name for name in trained if name not in self._explained]

    def _sources(self, values: Iterable[Any]) -> set[str]:
        return {name for storage in _storages(values) for name in self._made_of.get(storage, ())} - self._explained

    def _mark(self, values: Iterable[Any], names: set[str]) -> None:
        for storage in _storages(values):
            self._made_of.setdefault(storage, set()).update(names)


def _storages(values: Iterable[Any]) -> Iterator[Any]:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
