"""Which device this rank trains on, found without starting CUDA or any other runtime."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from mfud import _chips, _job, _nvml

_MOST_CORES = 4096


class Device(NamedTuple):
    fields: dict[str, Any]
    """The `device` of a hello."""
    clock: int | str | None = None
    """What can time a forward pass: a CUDA ordinal, "host", or nothing."""


# The daemon knows no peak by this name, and does not go on to look at the node's GPUs.
_CPU = Device({"name": "cpu"}, "host")


def locate(declared: Any, module: Any, training: bool) -> Device:
    """Once `training` has begun, a device that the framework has not touched is known not to be in use."""
    named = "" if declared is None or isinstance(declared, Mapping) else str(declared)
    if named == "cpu":
        return _CPU
    if ordinal := re.fullmatch(r"(?:cuda:)?(\d+)", named):
        return _cuda_device(int(ordinal[1]))
    found = _from_framework(module, training) or _from_environment()
    if isinstance(declared, Mapping):
        if isinstance(declared.get("name"), str):
            declared = {**declared, "name": _chips.at_own_lnc(declared["name"])}
        identified = "uuid" in declared or "index" in declared
        return found._replace(fields=dict(declared) if identified else {**found.fields, **declared})
    if named and not re.fullmatch(r"(cuda|xla|hpu)(:\d+)?", named):
        return found._replace(fields={**found.fields, "name": _chips.at_own_lnc(named)})
    return found


def _from_framework(module: Any, training: bool) -> Device | None:
    torch = sys.modules.get("torch")
    # First, since Gaudi's migration toolkit makes torch.cuda answer for its devices too.
    if (hpu := sys.modules.get("habana_frameworks.torch.hpu")) and hpu.is_initialized():
        return Device({"name": hpu.get_device_name()})
    if torch and torch.cuda.is_initialized() and (device := _torch_gpu(torch, module)):
        return device
    if "torch_xla" in sys.modules or "torch_neuronx" in sys.modules:
        kind = os.environ.get("PJRT_DEVICE", "NEURON")
        if kind == "TPU" and (tpu := _chips.xla_tpu(sys.modules.get("torch_xla"))):
            return Device(tpu)
        return Device(_neuron_cores() if kind == "NEURON" and _has_neuron() else {"name": f"xla {kind.lower()}"})
    if jax := _job.started_jax():
        device = _jax_devices(jax.local_devices())
        if not torch or device.fields.get("name") != "cpu":
            return device
    if torch and training:
        kind = next((tensor.device.type for tensor in module.parameters()), "cpu") if module is not None else "cpu"
        return Device({"name": kind}) if kind != "cpu" else Device(_CPU.fields, None if jax else "host")
    return None


def _torch_gpu(torch: Any, module: Any) -> Device | None:
    ordinals = sorted({p.device.index for p in module.parameters() if p.is_cuda}) if module is not None else []
    if len(ordinals) > 1:
        gpus = [_cuda_device(ordinal) for ordinal in ordinals]
        names = " + ".join(sorted({gpu.fields.get("name", "") for gpu in gpus}))
        return Device({**gpus[0].fields, **({"name": names} if names else {}), "count": len(gpus)})
    if ordinals:
        return _cuda_device(ordinals[0])
    # Pinned memory alone starts CUDA, and a script may never call set_device: go by where the tensors are.
    try:
        used = [torch.cuda.max_memory_reserved(ordinal) for ordinal in range(torch.cuda.device_count())]
    except RuntimeError:  # a custom allocator keeps no statistics
        return _cuda_device(torch.cuda.current_device())
    return _cuda_device(used.index(max(used))) if any(used) else None


def _cuda_device(ordinal: int) -> Device:
    torch = sys.modules.get("torch")
    if not torch or not torch.cuda.is_initialized():
        return Device(_visible_gpu(ordinal))
    properties = torch.cuda.get_device_properties(ordinal)
    if torch.version.hip:
        return Device(_chips.hip_gpu(properties), ordinal)
    prefix = "MIG" if "MIG" in properties.name else "GPU"
    identity = {"uuid": f"{prefix}-{properties.uuid}"} if hasattr(properties, "uuid") else _visible_gpu(ordinal)
    return Device({"name": properties.name, **identity}, ordinal)


def _visible_gpu(ordinal: int) -> dict[str, Any]:
    gpus = _nvml.visible_gpus()
    return dict(gpus[ordinal]) if ordinal < len(gpus) else {}


def _jax_devices(devices: list[Any]) -> Device:
    first = devices[0]
    if first.platform == "cpu":
        return Device(_CPU.fields)  # JAX queues work even there, so the host's clock does not time it
    if first.platform == "neuron":
        return Device({**_neuron_cores(), "count": len(devices)})
    if "AMD" in first.device_kind:
        name = _chips.amd_name(first.device_kind, getattr(first, "core_count", None))
        return Device({"name": name, "count": len(devices)})
    identity = _visible_gpu(first.local_hardware_id) if first.platform == "gpu" else {}
    return Device({**identity, "name": first.device_kind, "count": len(devices)})


def _from_environment() -> Device:
    if _has_neuron():
        return Device(_neuron_cores())
    gpus = _nvml.visible_gpus()
    if not gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return Device({}) if os.path.exists("/dev/nvidiactl") and not hidden else _CPU
    ordinal = 0 if len(gpus) == 1 else _job.local_rank()
    return Device({} if ordinal is None else _visible_gpu(ordinal))


def _has_neuron() -> bool:
    named = any(os.environ.get(name) for name in ("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"))
    return named or os.environ.get("PJRT_DEVICE") == "NEURON" or os.path.exists("/dev/neuron0")


def _neuron_cores() -> dict[str, Any]:
    """The rank's logical cores. They mostly go without a name, because the daemon's sampler knows the chip."""
    return {**_chips.trainium_core(), **_visible_cores()}


def _visible_cores() -> dict[str, Any]:
    cores: list[int] = []
    for first, last in re.findall(r"(\d+)(?:\s*-\s*(\d+))?", os.environ.get("NEURON_RT_VISIBLE_CORES", "")):
        cores += range(int(first), int(last or first) + 1)[:_MOST_CORES]
    rank, ranks = _job.local_rank(), _job.number("LOCAL_WORLD_SIZE") or 1
    if rank is not None and rank < ranks and ranks > 1 and (not cores or len(cores) >= ranks):
        return {"index": cores[rank] if cores else rank, "count": 1}  # torch-xla deals out one core to each rank
    if cores:
        return {"index": cores[0], "count": len(cores)}
    return {"count": _job.number("NEURON_RT_NUM_CORES") or 1}  # the runtime takes whichever are free
