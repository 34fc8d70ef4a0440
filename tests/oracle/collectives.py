"""Trains a small Llama for a step under DDP and FSDP2, and prints the bytes that PyTorch's collectives carry.

torchrun --nproc-per-node 2 collectives.py CONFIG.json GRAD_ACCUM
"""

import contextlib
import json
import sys
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaForCausalLM

COLLECTIVES = {
    "allreduce": "gradient_all_reduce",
    "reducescatter": "gradient_reduce_scatter",
    "allgather": "{}_all_gather",
}


class Traffic(TorchDispatchMode):
    """Adds up the largest tensor of each collective, which is the whole payload."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()
        self.phase = "forward"

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            name = next((name for word, name in COLLECTIVES.items() if word in str(op).replace("_", "")), str(op))
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.bytes[name.format(self.phase)] += max(tensor.nbytes for tensor in tensors)
        return op(*args, **(kwargs or {}))


def step(model, grad_accum):
    with Traffic() as traffic:
        for left in reversed(range(grad_accum)):
            with model.no_sync() if left and hasattr(model, "no_sync") else contextlib.nullcontext():
                traffic.phase = "forward"
                logits = model(input_ids=torch.ones(1, 8, dtype=torch.long), use_cache=False).logits
                traffic.phase = "backward"
                logits.sum().backward()
    return traffic.bytes


def sharded(model, reshard):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def main(path, grad_accum):
    dist.init_process_group("gloo")
    wrappers = {
        "ddp": lambda model: DistributedDataParallel(model, broadcast_buffers=False),
        "fsdp": lambda model: sharded(model, reshard=True),
        "fsdp-no-reshard": lambda model: sharded(model, reshard=False),
    }
    config = LlamaConfig.from_json_file(path)
    traffic = {name: step(wrap(LlamaForCausalLM(config)), grad_accum) for name, wrap in wrappers.items()}
    if dist.get_rank() == 0:
        print(json.dumps(traffic))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
