"""Trainings on two ranks, one after another in a single torchrun, since starting one takes longer than all of them.

The argument is a JSON object: `output`, and for `healthy`, `frozen` and `killed` a daemon's socket and pid.
"""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import mfud
from training import llama

STEPS, MICRO_BATCHES = 3, 4
TRACKING = {"warmup_steps": 0, "log_every": STEPS, "device": {"peak_tflops": 1}}


def run_example(name, output, *flags, harm=None, **env):
    """`harm` is a pid and the signal that it gets in the middle of training."""
    step, calls = mfud.Tracker.step, []

    def step_and_harm(tracker):
        step(tracker)
        calls.append(None)
        if harm and len(calls) == llama.STEPS // 2 and distributed.get_rank() == 0:
            os.kill(*harm)

    (output / name).mkdir(exist_ok=True)
    with mock.patch.dict(os.environ, MFUD_RUN=name, **env), mock.patch.object(mfud.Tracker, "step", step_and_harm):
        options = llama.example.parse([*llama.FLAGS, "--peak-tflops=1", *flags])
        llama.example.train(options, torch.device("cpu"), output / name)


def fresh_model():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**llama.example.SHAPE, **llama.example.HEADS, use_cache=False))


def steps():
    """The job's micro-batches, step by step."""
    return [list(llama.example.batches(MICRO_BATCHES, seed=step)) for step in range(STEPS)]


def train(run, model, own=slice(None), **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    with mfud.Tracker(model, run=run, **TRACKING, **options) as tracker:
        for batches in steps():
            for batch in batches[own]:
                tracker.add(batch)
                model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            tracker.step()


def fully_sharded():
    model, mesh = fresh_model(), distributed.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    train("fsdp2", model, own=slice(distributed.get_rank(), None, 2))


def tensor_parallel():
    model, mesh = fresh_model(), distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    for layer in model.model.layers:
        plan = {name: ColwiseParallel() for name in columns}
        parallelize_module(
            layer, mesh, {**plan, "self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        )
    train("tensor", model)  # the tracker finds the size in the mesh


class Stage(torch.nn.Module):
    """One layer of the Llama, with the embedding before it or the head after it."""

    def __init__(self, model, index):
        super().__init__()
        self.rotary, self.layer = model.model.rotary_emb, model.model.layers[index]
        self.enter = model.model.embed_tokens if index == 0 else torch.nn.Identity()
        self.leave = torch.nn.Identity() if index == 0 else torch.nn.Sequential(model.model.norm, model.lm_head)

    def forward(self, inputs):
        hidden = self.enter(inputs)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        return self.leave(self.layer(hidden, position_embeddings=angles))


def pipeline_parallel():
    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    rank, model = distributed.get_rank(), fresh_model()
    stage = Stage(model, rank)
    schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, torch.device("cpu")), MICRO_BATCHES, loss)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
    with mfud.Tracker(model.config, run="pipeline", parallel={"pp": 2, "stage": rank}, **TRACKING) as tracker:
        for batches in steps():
            batch = {name: torch.cat([micro[name] for micro in batches]) for name in batches[0]}
            tracker.add(batch)
            if rank == 0:
                schedule.step(batch["input_ids"])
            else:
                schedule.step(target=batch["labels"])
            optimizer.step()
            optimizer.zero_grad()
            tracker.step()


def main(output, healthy, frozen, killed):
    output = Path(output)
    distributed.init_process_group("gloo")
    os.environ["MFUD_SOCKET"] = healthy["socket"]
    run_example("untracked", output, MFUD_DISABLE="1")
    run_example("tracked", output)
    run_example("example-fsdp2", output, "--fsdp")
    run_example("absent", output, MFUD_SOCKET=healthy["socket"] + "-absent")
    run_example("frozen", output, harm=(frozen["pid"], signal.SIGSTOP), MFUD_SOCKET=frozen["socket"])
    run_example("killed", output, harm=(killed["pid"], signal.SIGKILL), MFUD_SOCKET=killed["socket"])
    if distributed.get_rank() == 0:
        train("alone", fresh_model(), rank=0, world_size=1)
    fully_sharded()
    tensor_parallel()
    pipeline_parallel()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
