"""The case `gpt` on two ranks, whose model has no config."""

import os

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from workloads import ids, train
from workloads.own_models import Gpt


def run(name, model):
    os.environ["MFUD_RUN"] = name
    train(model, lambda _: model(ids(3, 20)), [torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)])


mesh = init_device_mesh("cpu", (2,))
run("ddp", torch.nn.parallel.DistributedDataParallel(Gpt()))

model = Gpt()
for part in (*model.blocks, model):
    fully_shard(part, mesh=mesh)
run("fsdp", model)

# The head stays whole on both ranks.
model = Gpt()
for block in model.blocks:
    columns, rows = ColwiseParallel(), RowwiseParallel()
    parallelize_module(block, mesh, {"qkv": columns, "out": rows, "mlp.0": columns, "mlp.2": rows})
run("tensor-parallel", model)
torch.distributed.destroy_process_group()
