"""What a model, in whichever form and wrapping the script has it, says about its own cost."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mfud import _torch
from mfud._guard import warn_once

# The children in which wrappers keep a model, and whether the wrapper passes a call on as it is.
_WRAPPED_AS = {
    _torch.COMPILED_CHILD: True,
    "module": True,  # DDP and DeepSpeed
    _torch.FSDP_CHILD: True,
    "_forward_module": True,  # Fabric, which may have `_original_module` beside it
    "base_model": False,  # PEFT
    "model": False,  # most LightningModules
}
_WRAPPER_NAMES = re.compile(r"\._(checkpoint_wrapped_module|fsdp_wrapped_module|orig_mod)|\.base_layer|\.weight$")
_WHOLE = ("Parameter", "DTensor")
_MOST_MATRICES = 4096
_MOST_WRAPPERS = 8
_NEARLY_ALL = 0.9
_MOST_CONFIG_BYTES = 4 << 20


def describe(model: Any) -> dict[str, Any]:
    """The fields of a hello that follow from a module, config, dict, path or preset name."""
    if model is None:
        return {}
    try:
        if isinstance(model, (str, os.PathLike)):
            return {"model": _load(model)}
        return _describe_module(model) if is_module(model) else {"model": as_dict(model)}
    except Exception as error:
        warn_once(f"cannot read the model's config, so there may be no MFU: {error}")
        return {}


def is_module(model: Any) -> bool:
    return hasattr(model, "named_modules")


def as_dict(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "to_dict"):
        return dict(config.to_dict())
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return dict(vars(config))


def layers(model: Any, same_call: bool = False) -> Iterator[Any]:
    """The model's wrappers from the outside in, and the model itself. `same_call` stops at one that changes a call."""
    for _ in range(_MOST_WRAPPERS):
        yield model
        children = dict(model.named_children())
        name = next((name for name in _WRAPPED_AS if name in children), None)
        if name is None or (same_call and not (_WRAPPED_AS[name] and children.keys() <= {name, "_original_module"})):
            return
        model = children[name]


def unwrapped(model: Any) -> Any:
    """The module that gets the calls made to `model`."""
    return list(layers(model, same_call=True))[-1]


def _load(name: str | os.PathLike[str]) -> Any:
    path = Path(name).expanduser()
    if os.path.isdir(path):
        path /= "config.json"
    if isinstance(name, str) and not os.path.exists(path) and path.suffix != ".json":
        return name  # a preset
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    if path.stat().st_size > _MOST_CONFIG_BYTES:
        raise ValueError(f"{path} is too large for a config.json")
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object ({error})") from None


def _describe_module(model: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if (owner := config_owner(model)) is not None:
        fields["model"] = config = as_dict(owner.config)
        # The class decides which head there is, and a config that was never saved does not name it.
        library = (cls.__name__ for cls in type(owner).__mro__ if cls.__module__.startswith("transformers.models."))
        if architecture := next(library, None):
            config["architectures"] = [architecture]
        # Transformers has renamed this, and warns of the old name.
        flags = ("is_activation_checkpointing", "is_gradient_checkpointing")
        if next((getattr(owner, flag) for flag in flags if hasattr(type(owner), flag)), False):
            fields["recompute"] = "full"
        if lora := _active_adapter(model, owner):
            fields["lora"] = lora
        if config["model_type"] != "custom" and (shown := shown_by_module(owner, with_size=False)):
            config["mfud_module"] = shown
    if (tp := tensor_parallel_size(model)) > 1:
        fields["parallel"] = {"tp": tp}
    return fields


def drop_pruned_layers(owner: Any, config: dict[str, Any]) -> None:
    stacks = [module for name, module in owner.named_modules() if name.endswith("layers") and hasattr(module, "append")]
    if len(stacks) == 1 and 0 < len(stacks[0]) < config.get("num_hidden_layers", 0):
        config["num_hidden_layers"] = len(stacks[0])


def _active_adapter(model: Any, owner: Any) -> dict[str, Any] | None:
    """PEFT's whole config, so that the daemon also sees the options and methods for which it has no cost."""
    configs: Any = next(filter(None, (getattr(each, "peft_config", None) for each in (owner, *layers(model)))), {})
    tuned = next((module for module in owner.modules() if hasattr(type(module), "adapter_layer_names")), None)
    if not configs or (tuned is not None and (tuned.disable_adapters or tuned.merged)):
        return None
    active = [name for name in (configs if tuned is None else tuned.active_adapters) if name in configs]
    if len(active) > 1:
        return {"peft_type": "several adapters at once"}  # which the daemon has no cost for
    return as_dict(configs[active[0]]) if active else None


def config_owner(model: Any) -> Any:
    for layer in layers(model):
        if has_config(layer):
            return layer
    # Under any other name, a child must be what is trained, and not, say, the frozen text encoder of an image model.
    for child in layer.children():
        owner = next(filter(has_config, layers(child)), None)
        trained, whole = _size(child, trained=True), _size(layer, trained=True)
        is_nearly_all = trained >= _NEARLY_ALL * whole or (trained and _size(child) >= _NEARLY_ALL * _size(layer))
        if owner is not None and is_nearly_all:
            return owner
    return None


def has_config(module: Any) -> bool:
    """Wrappers forward attributes, and DeepSpeed's has a `config` of its own that describes no model."""
    config = vars(module).get("config")
    return bool(config.get("model_type") if isinstance(config, Mapping) else getattr(config, "model_type", None))


def _size(module: Any, trained: bool = False) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad or not trained)


def shown_by_module(owner: Any, with_size: bool) -> dict[str, Any]:
    """What corrects the count of the config: which matrices are trained, and how many parameters there are."""
    named = [(name, each) for name, each in owner.named_parameters(remove_duplicate=False) if "lora_" not in name]
    matrices = {_WRAPPER_NAMES.sub("", name): each.requires_grad for name, each in named if each.ndim > 1}
    shown: dict[str, Any] = {}
    if not all(matrices.values()) and len(matrices) <= _MOST_MATRICES:
        shown["trained"] = matrices
    # Quantised, flattened and partitioned parameters do not have their true size.
    sizes = {id(each): each.numel() for _, each in named}
    is_whole = all(type(each).__name__ in _WHOLE and each.is_floating_point() for _, each in named)
    if with_size and is_whole and all(sizes.values()) and not any(_torch.is_flattened(each) for _, each in named):
        shown["parameters"] = sum(sizes.values())
    return shown


def tensor_parallel_size(model: Any, mesh: Any = None, infer: bool = False) -> int:
    """The size of the dimension called `tp` in the parameters' meshes, or `tensor_parallel` in Lightning's `mesh`.

    `infer` is for a script that has no Tracker to declare the size to: it also takes less certain signs.
    """
    meshes = [parameter.device_mesh for parameter in model.parameters() if hasattr(parameter, "device_mesh")]
    for each, name in ((mesh, "tensor_parallel"), *((each, "tp") for each in meshes)):
        if name in (getattr(each, "mesh_dim_names", None) or ()):
            return int(each.size(each.mesh_dim_names.index(name)))
    if not infer:
        return 1
    sizes = [vars(module).get("_tp_size") for module in model.modules()]  # transformers' own
    if not any(map(_torch.fsdp2_state, model.modules())):  # without FSDP, a flat mesh has no other use
        sizes += [each.size() for each in meshes if each.ndim == 1 and not each.mesh_dim_names]
    return int(next(filter(None, sizes), 1))
