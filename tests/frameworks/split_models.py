"""Plain loops whose two ranks each hold a part of the model. Every rank makes three steps of 24 tokens."""

import os

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from frameworks import parts

IDS = torch.arange(24).reshape(3, 8)


def train(name, model):
    os.environ["MFUD_RUN"] = name
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    for _ in range(3):
        model(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main():
    mesh = init_device_mesh("cpu", (2,))
    train("fsdp", fully_shard(parts.llama(), mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16)))

    model = parts.llama()
    for layer in model.model.layers:
        styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, mesh, styles)
    train("tensor-parallel", model)

    # From here on, the model might be one stage of a pipeline.
    __import__("torch.distributed.pipelining")
    train("pipeline", parts.llama())
    os.environ["MFUD_DECLARE"] = '{"parallel": {"pp": 2}}'
    train("pipeline-declared", parts.llama())
