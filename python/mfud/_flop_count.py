"""Runs a copy of a module and adds up its FLOPs, with PyTorch's formulas except where they are wrong for MFU."""

from __future__ import annotations

import contextlib
import copy
import math
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import conv_flop_count, flop_registry

from mfud import _model, _torch
from mfud._guard import warn_once

tree_leaves, tree_map_only = _torch.get("tree_leaves"), _torch.get("tree_map_only")


class Tally:
    def __init__(self) -> None:
        self.full = 0
        self.masked = 0
        """The part of `full` that causal masks hide."""
        self.unknown: set[str] = set()
        self.in_backward = False

    @property
    def recomputing(self) -> bool:
        """Gradients are on during a backward pass only while a checkpointed forward pass is run again."""
        return self.in_backward and torch.is_grad_enabled()


def count(model: Any, example: Any, train: bool) -> Tally:
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel, _torch.get("CompiledModule"))
    model = next(each for each in _model.layers(model) if not isinstance(each, wrappers))
    if any(map(_torch.is_shard, model.parameters())):
        raise ValueError("measure the model before it is sharded: a shard's FLOPs are not the model's")
    tensors = [*model.parameters(), *model.buffers()]
    with _forked_randomness(sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})):
        try:
            with _RealIntegers():
                tally = _run(model, example, train, _hollow)
        except Exception as error:
            # Routing among experts, for one, looks at activations, and meta tensors have no values.
            if any(tensor.is_meta for tensor in tensors):
                raise ValueError(f"the model cannot run on the meta device, so give it weights: {error}") from error
            tally = _run(model, example, train, _real)
    if tally.unknown:
        warn_once(f"measure has no formula for {', '.join(sorted(tally.unknown))}, whose FLOPs are left out")
    return tally


@contextlib.contextmanager
def _forked_randomness(gpus: list[int]) -> Iterator[None]:
    """Models draw from Python's and NumPy's generators too, as wav2vec 2.0 does for its masks."""
    with contextlib.ExitStack() as restore:
        restore.enter_context(torch.random.fork_rng(gpus))
        restore.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        yield


def _integral(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _hollow(tensor: Any) -> Any:
    if _integral(tensor) and not tensor.is_meta and not isinstance(tensor, torch.nn.Parameter):
        return tensor.to("cpu", copy=True)
    return torch.empty_like(tensor, device="meta")


def _real(tensor: Any) -> Any:
    """Weights are shared, to save memory. Buffers, such as a batch norm's statistics, may be written to."""
    return tensor.detach() if isinstance(tensor, torch.nn.Parameter) else tensor.detach().clone()


def _run(model: Any, example: Any, train: bool, convert: Callable[[Any], Any]) -> Tally:
    twin = _twin(model, convert).train(train)
    example = tree_map_only(torch.Tensor, convert, dict(example) if isinstance(example, Mapping) else example)
    args = () if isinstance(example, dict) else example if isinstance(example, (tuple, list)) else (example,)
    tally = Tally()
    _discount_idle_experts(twin, tally)
    with _plain_kernels(), torch.set_grad_enabled(train), _Operators(tally):
        with _CausalMasks(tally):
            output = twin(*args, **(example if isinstance(example, dict) else {}))
        if train:
            tally.in_backward = True
            _loss(output).backward()
    return tally


def _twin(model: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy whose tensors went through `convert`, so that no gradient, cache or statistic lands in the original."""
    memo: dict[int, Any] = {id(p): torch.nn.Parameter(convert(p), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        for value in (*module.buffers(recurse=False), *vars(module).values()):
            if isinstance(value, torch.Tensor):
                memo.setdefault(id(value), convert(value))
    return copy.deepcopy(model, memo)


@contextlib.contextmanager
def _plain_kernels() -> Iterator[None]:
    """Turns off the libraries that run a whole recurrent layer as one operator, for which there is no formula."""
    before = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = before


def _loss(output: Any) -> Any:
    if getattr(output, "loss", None) is not None:
        return output.loss.sum()
    leaves = tree_leaves(output) if isinstance(output, (torch.Tensor, tuple, list, dict)) else vars(output).values()
    sums = [leaf.sum() for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if not sums:
        raise ValueError('no output of the model has a gradient: for a frozen model, pass mode="forward"')
    return sum(sums)


def _discount_idle_experts(model: Any, tally: Tally) -> None:
    """Llama 4 runs every expert on every token, but only the chosen ones are model FLOPs."""
    for block in model.modules():
        if type(block).__name__ == "Llama4TextMoe":

            def discount(experts: Any, inputs: Any, output: Any, block: Any = block) -> None:
                if not tally.recomputing:
                    rows, weights = math.prod(inputs[0].shape[:-1]), [experts.gate_up_proj, experts.down_proj]
                    idle_rows = rows // block.num_experts * (block.num_experts - block.top_k)
                    for weight in weights:
                        passes = 1 + output.requires_grad * (1 + weight.requires_grad)
                        tally.full -= 2 * idle_rows * math.prod(weight.shape[1:]) * passes

            block.experts.register_forward_hook(discount)


def _attention(query: Any, key: Any, value: Any, *_: Any) -> int:
    return int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _attention_backward(_gradient: Any, query: Any, key: Any, value: Any, *_: Any) -> int:
    """Twice the forward pass. PyTorch says 2.5 times, because the fused kernels recompute the scores."""
    return 2 * _attention(query, key, value)


def _convolution_backward(gradient: Any, inputs: Any, weight: Any, *rest: Any) -> int:
    """One forward pass for each gradient. PyTorch's formula forgets `groups` for the weight's."""
    transposed, wanted = rest[4], rest[-1]
    return int(conv_flop_count(inputs.shape, weight.shape, gradient.shape, transposed) * (wanted[0] + wanted[1]))


def _grouped_product(left: Any, right: Any, *_: Any) -> int:
    """Experts in one kernel, which PyTorch counts as nothing. A flat operand is split among the groups."""
    groups = left.shape[0] if left.ndim == right.ndim == 3 else 1
    return int(2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1])


_FUSED = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_FORMULAS: dict[str, Callable[..., int]] = {
    **{f"aten._scaled_dot_product_{kernel}": _attention for kernel in _FUSED},
    **{f"aten._scaled_dot_product_{kernel}_backward": _attention_backward for kernel in _FUSED},
    "aten.convolution_backward": _convolution_backward,
    "aten._grouped_mm": _grouped_product,
    "aten._scaled_grouped_mm": _grouped_product,
    "transformers.grouped_mm_fallback": _grouped_product,
    "aten.mv": lambda matrix, _vector: 2 * int(matrix.numel()),
    "aten.addmv": lambda _bias, matrix, _vector: 2 * int(matrix.numel()),
    "aten.addbmm": lambda _bias, left, right: _grouped_product(left, right),
}


class _RealIntegers(_torch.get("TorchDispatchMode")):  # type: ignore[misc]
    """Keeps ids, masks and positions on the CPU while all else is on the meta device: models branch on their values."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(getattr(leaf, "is_meta", False) for leaf in tree_leaves((args, kwargs))):
            if _torch.writes_to_input(operator) and not getattr(args[0], "is_meta", True):
                raise RuntimeError(f"{operator} would write unknown values into known ones")
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            return operator(*args, **kwargs)
        output = operator(*args, **kwargs)
        if str(kwargs.get("device")) == "meta" and _integral(output):
            return operator(*args, **{**kwargs, "device": torch.device("cpu")})
        return output


class _Operators(_torch.get("TorchDispatchMode")):  # type: ignore[misc]
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **(kwargs or {}))
        family = operator.overloadpacket
        if self._tally.recomputing:
            pass
        elif str(family) in _FORMULAS:
            self._tally.full += _FORMULAS[str(family)](*args)
        elif family in flop_registry:
            self._tally.full += flop_registry[family](*args, **(kwargs or {}), out_val=output)
        elif operator.namespace not in ("aten", "prim", "prims", "profiler"):
            self._tally.unknown.add(str(family))
        return output


class _CausalMasks(TorchFunctionMode):  # type: ignore[misc]
    """Notes calls with `is_causal=True`. Further down, that flag has become a mask like any other."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = function(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            named = {**dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args)), **kwargs}
            if named.get("is_causal"):
                query, key = named["query"], named["key"]
                self._hide(_attention(query, key, named["value"]), query.shape[-2], key.shape[-2], output)
        elif function is functional.multi_head_attention_forward and kwargs.get("is_causal"):
            query, key = args[:2]  # positions come first here
            self._hide(4 * query.numel() * len(key), len(query), len(key), output[0])
        return output

    def _hide(self, forward: int, queries: int, keys: int, output: Any) -> None:
        diagonal = min(queries, keys)
        visible = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys
        hidden = forward // (queries * keys) * (queries * keys - visible)
        self._tally.masked += hidden * (3 if output.requires_grad else 1)
