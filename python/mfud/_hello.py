"""The first message of a connection: what the script declared, completed by what can be found out."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Mapping
from typing import Any

from mfud import _job, _model
from mfud._batch import Layout
from mfud._measure import Measurement

_WHOLE_NUMBERS = {"log_every": 1, "warmup_steps": 0, "first_step": 0, "seq_len": 1}
_DEFAULTS = {"log_every": 10, "warmup_steps": 1, "first_step": 0, "replies": True}  # as in the signature of Tracker


def compose(model: Any, declared: Mapping[str, Any]) -> dict[str, Any]:
    rank, world_size = _job.rank_and_world_size()
    hello: dict[str, Any] = {"type": "hello", "v": 1, "run": _job.run_name(), "rank": rank, "world_size": world_size}
    hello.update({"attempt": os.urandom(8).hex(), **_DEFAULTS, **_cost(model, declared)})
    hello["run"] = _job.label(hello["run"])
    if "parts" in hello:
        hello["parts"] = {name: _part(part) for name, part in hello["parts"].items()}
    for name, least in _WHOLE_NUMBERS.items():
        if name in hello:
            if not hasattr(hello[name], "__index__") or hello[name] < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {hello[name]!r}")
            hello[name] = operator.index(hello[name])
    return hello


def _cost(model: Any, declared: Mapping[str, Any]) -> dict[str, Any]:
    is_measured = isinstance(model, Measurement)
    found = (
        {"flops_per_token": model.flops_per_token, "flops_source": "measured"}
        if is_measured
        else _model.describe(model)
    )
    given = {name: value for name, value in declared.items() if value is not None}
    if "flops_per_token" in given:
        found = {name: found[name] for name in ("parallel", "recompute") if name in found}
    if "parallel" in found:
        given["parallel"] = {**found["parallel"], **given.get("parallel", {})}
    return {**found, **given}


def _part(part: Any) -> dict[str, Any]:
    declared = dict(part) if isinstance(part, Mapping) and "model_type" not in part else {"model": part}
    return _cost(declared.pop("model", None), declared)


def layout(hello: Mapping[str, Any]) -> Layout:
    config = hello["model"] if isinstance(hello.get("model"), dict) else {}
    return Layout(
        image_tokens=_image_tokens(hello, config),
        encoder_decoder=bool(config.get("is_encoder_decoder") or hello.get("decoder_seq_len")),
        shards=hello.get("parallel", {}).get("cp", 1) if hello.get("token_scope") == "shard" else 1,
    )


def _image_tokens(hello: Mapping[str, Any], config: Mapping[str, Any]) -> int | None:
    if hello.get("flops_source") == "measured":
        return 1  # as `measure` counted them
    if "seq_len" in hello:
        return int(hello["seq_len"])
    image, patch = config.get("image_size"), config.get("patch_size")
    if config.get("model_type") == "vit" and isinstance(image, int) and isinstance(patch, int):
        return (image // patch) ** 2 + 1  # the patches and the class token
    return 1 if "flops_per_token" in hello else None


def _plain(value: Any) -> Any:
    """Stands in for what JSON has no form for: PEFT's sets, NumPy's numbers, nested configs, dtypes."""
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    if isinstance(value, Mapping) or hasattr(value, "to_dict"):
        return _model.as_dict(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    return f"<{type(value).__name__}>" if hasattr(value, "shape") else str(value)


_ENCODER = json.JSONEncoder(default=_plain, skipkeys=True, check_circular=False, separators=(",", ":"))


def encode(message: Mapping[str, Any]) -> bytes:
    """Any message as a line of the protocol."""
    return _ENCODER.encode(message).encode() + b"\n"
