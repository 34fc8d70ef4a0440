"""What a PyTorch job's own objects say about its precision and parallel layout, and what its user has declared."""

from __future__ import annotations

import inspect
import json
import os
import sys
from collections import Counter
from typing import Any

from mfud import _job, _model, _torch
from mfud._guard import warn_once
from mfud._tracker import Tracker

_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32", "torch.float64": "fp64"}
_LIGHTNING_MIXED = {
    "bf16-mixed": "bf16",
    "16-mixed": "fp16",
    "transformer-engine": "fp8",
    "transformer-engine-float16": "fp8",
}
# Each rank of these holds a part of the model, and only the script knows which.
_TF32_BITS = 19
_SPLITTERS = ("torch.distributed.pipelining", "megatron.core", "neuronx_distributed")


def declared() -> dict[str, Any]:
    """`MFUD_DECLARE`: keywords for the tracker, from a user who cannot edit the script."""
    try:
        return checked({**json.loads(os.environ.get("MFUD_DECLARE") or "{}")})
    except (TypeError, ValueError, RecursionError) as error:
        warn_once(f"MFUD_DECLARE is ignored: it must be a JSON object of the keywords of mfud.Tracker ({error})")
        return {}


def checked(options: dict[str, Any]) -> dict[str, Any]:
    inspect.signature(Tracker).bind(**{name: None for name in options if name != "tokens_per_step"})
    return options


def precision(model: Any, mixed: str | None = None) -> str | None:
    """The format of the model's matrix products. `mixed` is what a framework casts to around the forward pass."""
    sizes: Counter[tuple[Any, str]] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            sizes[parameter.dtype, parameter.device.type] += parameter.numel()
    if not sizes:
        return mixed
    dtype, device = max(sizes, key=sizes.__getitem__)
    if any(type(module).__name__ == "Float8Linear" for module in model.modules()):
        return "fp8"
    fsdp_dtype = next(filter(None, map(_torch.fsdp_dtype, model.modules())), None)
    if not mixed and getattr(_accelerate_state(), "mixed_precision", None) in ("bf16", "fp16", "fp8"):
        mixed = _accelerate_state().mixed_precision
    found = mixed or _PRECISIONS.get(str(_autocast(device) or fsdp_dtype or dtype))
    return "tf32" if found == "fp32" and device == "cuda" and _allows_tf32() else found


def precision_bits(weight: Any) -> int:
    """The width of a product with this weight, if it were made now. It tells when the precision changes."""
    device = "cuda" if weight.is_cuda else "cpu"
    bits: int = 8 * (_autocast(device) or weight.dtype).itemsize
    return _TF32_BITS if bits == 32 and weight.is_cuda and _allows_tf32() else bits


def _allows_tf32() -> bool:
    matmul = sys.modules["torch"].backends.cuda.matmul
    # Reading the older switch raises once the newer has been set.
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def lightning_mixed(plugin: Any) -> str | None:
    """What a precision plugin of Lightning or Fabric casts to. Under their other settings the weights tell."""
    return _LIGHTNING_MIXED.get(str(getattr(plugin, "precision", None)))


def _autocast(device: str) -> Any:
    torch = sys.modules["torch"]
    if not hasattr(torch, "get_autocast_dtype"):  # before PyTorch 2.4
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def _accelerate_state() -> Any:
    """Accelerate's shared state, if the script has set it up. Trainer does."""
    cls = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return cls() if cls and cls._shared_state else None


def layout(model: Any, tp: int = 1, mesh: Any = None) -> dict[str, Any]:
    """How the work is spread over devices. `tp` and `mesh` are a framework's tensor parallel size and device mesh."""
    config = getattr(_accelerate_state(), "parallelism_config", None)
    tp = max(tp, getattr(config, "tp_size", None) or 1, _model.tensor_parallel_size(model, mesh, infer=True))
    cp = (getattr(config, "cp_size", None) or 1) * (getattr(config, "sp_size", None) or 1)
    sizes = {name: size for name, size in (("tp", tp), ("cp", cp)) if size > 1}
    spread = (layer for layer in _model.layers(model) if isinstance(layer, sys.modules["torch"].nn.DataParallel))
    devices = next((len(layer.device_ids) for layer in spread), 1)
    return {
        "parallel": sizes or None,
        "token_scope": "shard" if cp > 1 else None,
        "device": {"count": devices} if devices > 1 else None,
    }


def splitter() -> str | None:
    """The library, if any, that may have split the model in a way that cannot be seen from here."""
    return next((name for name in _SPLITTERS if name in sys.modules and _job.rank_and_world_size()[1] > 1), None)
