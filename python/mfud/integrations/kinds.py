"""Sorts calls into kinds that cost the same for what they are fed, and describes each kind to the daemon."""

from __future__ import annotations

import math
import operator
import re
import sys
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from mfud import _job, _model, _torch, _totals
from mfud.integrations import discovery, inputs, setup

MOST_KINDS = 32
# Calls whose samples are within a factor of two of the first one's size are priced from the same recording.
_NEAR = math.log(2.0)
_MOST_SIZES = 4
_TABLES = ("pos", "emb", "token", "bias", "table", "quer", "latent", "wpe", "wte")
_MOST_MATRICES = 4096
# Looking at every weight costs a short step too much. Once they have stayed as they were for so many calls, a first
# change may go unnoticed for this share of the calls so far, and for no longer than these seconds.
_CALLS_TO_SETTLE, _SHARE_UNLOOKED, _MOST_SECONDS_UNLOOKED = 200, 0.02, 0.5
_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_requires_grad = operator.attrgetter("requires_grad")


class Callee:
    """A module that is called as a model. What is known of it is found out once."""

    def __init__(self, module: Any) -> None:
        inner = _model.unwrapped(module)
        self.inner = weakref.ref(inner)
        self.whole = weakref.ref(discovery.with_head(inner))
        """The model with its head, where a script calls only the body."""
        self.name = _job.label(type(inner).__name__)
        owner = _model.config_owner(inner)
        self.names = inputs.argument_names(inner if owner is None or not hasattr(inner, "peft_config") else owner)
        self.config = None if owner is None else owner.config
        self.parameter_ids = frozenset(map(id, inner.parameters()))
        self.trained_size = sum(each.numel() or 1 for each in inner.parameters() if each.requires_grad)
        self.has_trained = False
        self.last_step: int | None = None
        """How many steps the session had made at its last call."""
        self.may_attend = any(
            _torch.is_compiled(each) or _ATTENTION.search(name + type(each).__name__)
            for name, each in inner.named_modules()
        )
        """Whether it may run attention in a kernel that no recording shows."""
        self._parameters = [weakref.ref(each) for each in inner.parameters()]
        self._structure = hash((type(inner), *(tuple(each.shape) for each in inner.parameters())))
        self.calls = self.next_look_call = 0
        self.next_look_time, self._has_changed = 0.0, False
        self.state = (self._structure, b"")
        """Changes when weights are frozen or an adapter is switched. Equal layers that are called in turn share it."""
        self.has_trained_weights = False
        self.precision_bits = 0
        self.repeats: dict[Any, Counted] = {}
        """Its recent calls, by all that decides how they are counted. One that comes again needs no second thought."""

    def look_at_weights(self, now: float) -> None:
        """Brings `state` and `precision_bits` up to date. It is due at `next_look_call` or `next_look_time`."""
        parameters = [each() for each in self._parameters]
        if id(None) in map(id, parameters):
            parameters = list(self.inner().parameters())  # type: ignore[union-attr]
            self._parameters = list(map(weakref.ref, parameters))
        trained = bytes(map(_requires_grad, parameters))
        self._has_changed |= self.calls > 1 and trained != self.state[1]
        if trained != self.state[1]:
            self.state, self.has_trained_weights = (self._structure, trained), 1 in trained
        if self.has_trained_weights and sys.modules["torch"].is_grad_enabled():
            self.precision_bits = setup.precision_bits(parameters[trained.index(1)])
        is_settled = self.calls >= _CALLS_TO_SETTLE and not self._has_changed
        self.next_look_call = self.calls + int(self.calls * _SHARE_UNLOOKED) * is_settled
        self.next_look_time = now + _MOST_SECONDS_UNLOOKED


class Call(NamedTuple):
    callee: Callee
    fed: inputs.Fed
    trains: bool
    """Whether a backward pass can go through it."""
    is_main: bool
    """Whether it calls the largest model that is being trained."""
    may_be_evaluation: bool


class Kind:
    def __init__(self, number: int, family: Any, call: Call, declared: Mapping[str, Any]) -> None:
        """`declared` is what the user says of the main model."""
        callee, fed, trains, declared = call.callee, call.fed, call.trains, declared if call.is_main else {}
        self.id, self.size, self.trains = str(number), fed.size, trains
        self.family = family
        """The same for kinds that differ only in size."""
        self.attempts, self.last_failure = 0, "the run ended before it was recorded"
        self.first_step: int | None = None
        """The first complete step that had such a call."""
        self.is_wanted = True
        """Whether its next call is to be recorded."""
        whole = callee.whole()
        found = _model.describe(whole)
        config = found.get("model")
        self._corrected = None
        if config and "model" not in declared:
            config.pop("mfud_module", None)  # a recording is to check the config as it is
            owner = _model.config_owner(whole)
            self._corrected = {**config, "mfud_module": _model.shown_by_module(owner, with_size=True)}
            _model.drop_pruned_layers(owner, self._corrected)
        self.described: dict[str, Any] = {
            "name": callee.name,
            "main": call.is_main,
            "mode": "train" if trains else "forward",
            "cached": fed.is_cached,
            "may_attend": callee.may_attend,
            "recorded": [],
            **{key: value for key, value in {**found, **declared}.items() if key in ("model", "lora")},
        }
        self.matrices = _matrices(callee.inner())

    def do_without_recording(self, why: str) -> None:
        """The config stands, corrected by what the module shows."""
        if self.described["recorded"]:
            return
        self.described["unrecorded"] = _job.label(why)
        if self._corrected:
            self.described["model"] = self._corrected


class Counted:
    """How a call enters the totals. In a step's sums it is the key of a list, with the copied values of each call."""

    def __init__(self, kind: Kind | None, call: Call) -> None:
        self.kind, self.fed, self.is_batch = kind, call.fed, call.is_main and call.trains
        self.keys = call.fed.later.keys
        """The arguments whose values are needed."""
        self._each: dict[Any, Any] = {}
        """What one call adds, where its shapes tell all."""

    def count(self, calls: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The counts of these calls together, and those among them that are measured."""
        fed, seen = self.fed, self.fed.later.counts_of_all(calls)
        counts = {**{name: count * len(calls) for name, count in fed.counts.items()}, **seen}
        return counts, {name: counts[name] for name in (*fed.totals, *seen) if name in counts}

    def add_to(self, calls: list[dict[str, Any]], sums: dict[Any, Any]) -> None:
        if self.keys:
            return self._add_counts(calls, sums)
        if not self._each:
            self._add_counts([{}], self._each)
        for key, amount in self._each.items():
            sums[key] = sums.get(key, 0) + amount * len(calls)

    def _add_counts(self, calls: list[dict[str, Any]], sums: dict[Any, Any]) -> None:
        counts, measured = self.count(calls)
        _totals.add(counts, ("calls", self.kind.id if self.kind else "others"), sums)
        if self.is_batch:
            _totals.add(measured, None, sums)


class Kinds:
    def __init__(self) -> None:
        self.all: dict[str, Kind] = {}
        self._by_family: dict[Any, list[Kind]] = {}

    def of(self, call: Call, declared: Mapping[str, Any]) -> Kind | None:
        """None once there are too many kinds."""
        fed = call.fed
        family = (call.callee.state, call.trains, fed.form, fed.is_cached)
        sizes = self._by_family.get(family, [])
        nearest = min(sizes, key=lambda kind: _distance(kind.size, fed.size), default=None)
        is_full = len(self.all) >= MOST_KINDS - 1  # the last is kept for all further ones
        if nearest and (is_full or len(sizes) >= _MOST_SIZES or _distance(nearest.size, fed.size) <= _NEAR):
            return nearest
        if is_full:
            return None
        kind = Kind(len(self.all), family, call, declared)
        self.all[kind.id], self._by_family[family] = kind, [*sizes, kind]
        return kind


def _distance(size: int, other: int) -> float:
    return abs(math.log(max(size, 1) / max(other, 1)))


def _matrices(model: Any) -> list[list[int]]:
    """The shapes of the weights that a product should use. Tables that are looked up or added are not among them."""
    nn = sys.modules["torch"].nn
    shapes = []
    for module in model.modules():
        if not isinstance(module, (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm)):
            for name, each in module.named_parameters(recurse=False):
                shape = [int(size) for size in getattr(each, "ds_shape", each.shape)]  # ZeRO-3 keeps them empty
                if sum(size > 1 for size in shape) > 1 and not any(word in name for word in _TABLES):
                    shapes.append(shape)
    return shapes[:_MOST_MATRICES]
