"""The FLOPs of one operator: PyTorch's formulas, except where it has none or they are wrong for MFU.

The daemon counts recorded operators by the same rules, in `src/trace`.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

from torch.utils.flop_counter import conv_flop_count, flop_registry

from mfud import _torch


class Flops(NamedTuple):
    full: int
    masked: int = 0
    """The part of `full` that a causal mask or a window hides."""


def count(operator: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Flops | None:
    family = operator.overloadpacket
    name = str(family).rstrip("_")  # an in-place form ends with an underscore
    if name in _FORMULAS:
        return Flops(_FORMULAS[name](*args))
    if name in _PACKED_LINEAR:
        return Flops(2 * args[0].numel() * (output[0] if isinstance(output, tuple) else output).shape[-1])
    if name in _FLASH or ("flash_attn" in operator.namespace and family.__name__ in _FLASH):
        names = [argument.name for argument in _torch.declared_arguments(operator)]
        return _flash_attention({**dict(zip(names, args)), **kwargs}, name.endswith(("backward", "bwd")))
    if family in flop_registry:
        return Flops(flop_registry[family](*args, **kwargs, out_val=output))
    return None


def attention(query: Any, key: Any, value: Any, *_: Any) -> int:
    return int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def visible_pairs(queries: int, keys: int, left: int, right: int) -> int:
    """Query `i` sees the keys from `i - left` to `i + right`."""
    return sum(max(0, min(keys - 1, query + right) - max(0, query - left) + 1) for query in range(queries))


def _attention_backward(_gradient: Any, query: Any, key: Any, value: Any, *_: Any) -> int:
    """Twice the forward pass. PyTorch says 2.5 times, because the fused kernels recompute the scores."""
    return 2 * attention(query, key, value)


def _flash_attention(named: dict[str, Any], is_backward: bool) -> Flops:
    """These kernels take positions before heads, and place the last query at the last key."""

    def argument(*names: str) -> Any:
        return next((named[name] for name in names if named.get(name) is not None), None)

    def lengths(tensor: Any, offsets: Any) -> list[int]:
        return [tensor.shape[1]] * len(tensor) if offsets is None else list(offsets.diff().tolist())

    query, key, value = argument("query", "q"), argument("key", "k"), argument("value", "v")
    of_queries = lengths(query, argument("cum_seq_q", "cu_seqlens_q"))
    of_keys = lengths(key, argument("cum_seq_k", "cu_seqlens_k"))
    left, right = argument("window_size") or (argument("window_size_left"), argument("window_size_right"))
    right = 0 if argument("is_causal", "causal") else right
    pairs = visible = 0
    for queries, keys in zip(of_queries, of_keys):
        before, after = (queries + keys if side is None or side < 0 else side for side in (left, right))
        pairs += queries * keys
        visible += visible_pairs(queries, keys, before + queries - keys, after + keys - queries)
    each = 2 * query.shape[-2] * (query.shape[-1] + value.shape[-1]) * (2 if is_backward else 1)
    return Flops(each * pairs, each * (pairs - visible))


def _convolution_backward(gradient: Any, inputs: Any, weight: Any, *rest: Any) -> int:
    """One forward pass for each gradient. PyTorch's formula forgets `groups` for the weight's."""
    transposed, wanted = rest[4], rest[-1]
    return int(conv_flop_count(inputs.shape, weight.shape, gradient.shape, transposed) * (wanted[0] + wanted[1]))


def _product(left: Any, right: Any, *_: Any) -> int:
    """Of vectors, matrices or stacks of them. A matrix beside a stack is split among its groups."""
    columns = right.shape[-1] if right.ndim > 1 else 1
    return int(2 * math.prod(left.shape if right.ndim == 3 else left.shape[-2:]) * columns)


def _added_product(_bias: Any, left: Any, right: Any, *_: Any) -> int:
    return _product(left, right)


def _trilinear(*args: Any) -> int:
    """`nn.Bilinear` and each of its gradients: a multiply-add for each row and element of the weight."""
    sizes: dict[int, int] = {}
    for operand, absent in zip(args[:3], args[3:6]):
        present = (dimension for dimension in range(operand.ndim + len(absent)) if dimension not in absent)
        sizes.update(zip(present, operand.shape))
    return 2 * math.prod(sizes.values())


_FUSED = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_PRODUCTS = ("mv", "dot", "vdot", "_int_mm", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_FORMULAS: dict[str, Callable[..., int]] = {
    **{f"aten._scaled_dot_product_{kernel}": attention for kernel in _FUSED},
    **{f"aten._scaled_dot_product_{kernel}_backward": _attention_backward for kernel in _FUSED},
    **{f"aten.{name}": _product for name in _PRODUCTS},
    **{f"aten.{name}": _added_product for name in ("addmm", "addmv", "addbmm", "baddbmm", "_addmm_activation")},
    "aten.convolution_backward": _convolution_backward,
    "aten._trilinear": _trilinear,
    "transformers.grouped_mm_fallback": _product,
    "transformers.grouped_mm_fallback_backward": lambda *args: 2 * _product(*args),
}
# The weight has a shape of its own, so the result tells the width.
_PACKED_LINEAR = {
    *(f"aten._weight_{name}" for name in ("int8pack_mm", "int4pack_mm", "int4pack_mm_for_cpu")),
    *(f"bitsandbytes.{name}" for name in ("gemm_4bit", "gemv_4bit", "int8_scaled_mm", "int8_mixed_scaled_mm")),
    "bitsandbytes.int8_linear_matmul",
}
_FLASH = {
    *(f"aten._flash_attention_{way}" for way in ("forward", "backward")),
    *(f"_flash_attn_{form}{way}" for form in ("", "varlen_") for way in ("forward", "backward")),
    *(f"{form}{way}" for form in ("", "varlen_") for way in ("fwd", "bwd")),
}
