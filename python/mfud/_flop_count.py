"""Runs a copy of a module and adds up its FLOPs."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mfud import _flop_formulas as formulas
from mfud import _model, _torch
from mfud._guard import warn_once
from mfud._weight_use import WeightUse

tree_leaves, tree_map_only = _torch.get("tree_leaves"), _torch.get("tree_map_only")


class Tally:
    def __init__(self) -> None:
        self.full = 0
        self.masked = 0
        """The part of `full` that causal masks hide."""
        self.unknown: set[str] = set()
        self.unseen: list[str] = []
        """The matrices that got a gradient from work that was not counted."""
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
    if tally.unseen:
        others = f" and {len(tally.unseen) - 1} more" if len(tally.unseen) > 1 else ""
        kernel = " or ".join(sorted(tally.unknown)) or "a kernel that PyTorch cannot see, such as Transformer Engine's"
        raise ValueError(
            f"the count would be too low: the matrix {tally.unseen[0]}{others} got a gradient but entered no counted "
            f"product. The work may be done by {kernel}. Measure the same model built of PyTorch's own layers, or "
            "give the Tracker flops_per_token"
        )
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
    tally, weights = Tally(), WeightUse(twin)
    _discount_idle_experts(twin, tally)
    with _plain_kernels(), torch.set_grad_enabled(train), _Operators(tally, weights):
        with _CausalMasks(tally):
            output = twin(*args, **(example if isinstance(example, dict) else {}))
        if train:
            loss = _loss(output)
            weights.explain([loss])
            tally.in_backward = True
            loss.backward()
    tally.unseen = weights.unexplained()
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
    def __init__(self, tally: Tally, weights: WeightUse) -> None:
        super().__init__()
        self._tally, self._weights = tally, weights
        self._without_gradient: collections.Counter[Any] = collections.Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tally = kwargs or {}, self._tally
        output = operator(*args, **kwargs)
        if tally.recomputing or self._repeats_forward(operator, args):
            return output
        flops = formulas.count(operator, args, kwargs, output)
        is_foreign = operator.namespace not in ("aten", "prim", "prims", "profiler")
        if flops is not None:
            tally.full += flops.full
            tally.masked += flops.masked
        elif is_foreign:
            tally.unknown.add(str(operator.overloadpacket))
        if not tally.in_backward and (flops is not None or not is_foreign):
            self._weights.follow(operator, tree_leaves((args, kwargs)), tree_leaves(output), flops is not None)
        return output

    def _repeats_forward(self, operator: Any, args: Any) -> bool:
        """A custom function may recompute a product with gradients off. Its gradients' operands lie another way."""
        if operator.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.addmm) or torch.is_grad_enabled():
            return False
        signature = tuple((operand.shape, operand.stride(-1) > 1) for operand in args[-2:])
        if not self._tally.in_backward:
            self._without_gradient[signature] += 1
        elif self._without_gradient[signature] and isinstance(_torch.get("autograd_node")(), BackwardCFunction):
            self._without_gradient[signature] -= 1
            return True
        return False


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
                self._hide(formulas.attention(query, key, named["value"]), query.shape[-2], key.shape[-2], output)
        elif function is functional.multi_head_attention_forward and kwargs.get("is_causal"):
            query, key = args[:2]  # positions come first here
            self._hide(4 * query.numel() * len(key), len(query), len(key), output[0])
        return output

    def _hide(self, forward: int, queries: int, keys: int, output: Any) -> None:
        visible = formulas.visible_pairs(queries, keys, left=queries, right=0)
        hidden = forward // (queries * keys) * (queries * keys - visible)
        self._tally.masked += hidden * (3 if output.requires_grad else 1)
