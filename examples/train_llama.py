"""Trains a small Llama on random text, with mfud watching. It needs no GPU and downloads nothing.

mfud serve &
torchrun --standalone --nproc-per-node 2 examples/train_llama.py
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import mfud
import mfud.bench

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 1024}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
MICRO_BATCH_SIZE, SEQ_LEN = 2, 128


def batches(count: int, seed: int) -> Iterator[dict[str, torch.Tensor]]:
    """Micro-batches of random documents, padded to one length."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        ids = torch.randint(SHAPE["vocab_size"], (MICRO_BATCH_SIZE, SEQ_LEN), generator=generator)
        real = torch.arange(SEQ_LEN) < torch.randint(SEQ_LEN // 2, SEQ_LEN + 1, (len(ids), 1), generator=generator)
        yield {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}


def build(device: torch.device, fsdp: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SHAPE, **HEADS, use_cache=False)).to(device)
    if not fsdp:
        return torch.nn.parallel.DistributedDataParallel(model)
    mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def loss_of(model: torch.nn.Module, batch: dict[str, torch.Tensor], device: torch.device) -> torch.Tensor:
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        return model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss


def evaluate(model: torch.nn.Module, device: torch.device) -> float:
    with torch.no_grad():
        return sum(float(loss_of(model, batch, device)) for batch in batches(4, seed=10**6)) / 4


def save(model: torch.nn.Module, folder: Path) -> None:
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if distributed.get_rank() == 0:
        torch.save(weights, folder / "checkpoint.pt")


def say(text: str) -> None:
    if distributed.get_rank() == 0:
        print(text, flush=True)


def train(options: argparse.Namespace, device: torch.device, folder: Path) -> None:
    rank = distributed.get_rank()
    model = build(device, options.fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    # mfud knows a GPU's peak from its datasheet. For a CPU it has to be told one.
    peak = options.peak_tflops or (mfud.bench.peak_tflops(device, seconds=1) if device.type == "cpu" else None)
    if peak:
        say(f"MFU is against a {'declared' if options.peak_tflops else 'measured'} peak of {peak:.3g} TFLOP/s a rank")
    tracker = mfud.Tracker(
        model,
        log_every=options.log_every,
        precision="fp32" if device.type == "cpu" else "bf16",
        device={"peak_tflops": peak} if peak else None,
    )

    losses, paused, began = [], 0.0, time.monotonic()  # the script's own stopwatch, to compare with mfud's
    for index, batch in enumerate(tracker.iterate(batches(options.steps * options.grad_accum, seed=rank)), 1):
        step, micro_batch = divmod(index, options.grad_accum)
        tracker.add(batch)
        with model.no_sync() if micro_batch and not options.fsdp else contextlib.nullcontext():
            with tracker.forward():
                loss = loss_of(model, batch, device)
            (loss / options.grad_accum).backward()
        if micro_batch:
            continue
        optimizer.step()
        optimizer.zero_grad()
        tracker.step()

        losses.append(loss.item())
        if step % options.log_every == 0:
            window = tracker.latest  # mostly the one before, since the tracker never waits for a reply
            mfu = f", MFU {window['mfu']:.1%} at step {window['step']}" if window and window["mfu"] else ""
            say(f"step {step}: loss {losses[-1]:.3f}{mfu}")
        if step % options.eval_every == 0:
            stopped = time.monotonic()
            with tracker.pause("eval"):
                say(f"step {step}: evaluation loss {evaluate(model, device):.3f}")
            with tracker.pause("checkpoint"):
                save(model, folder)
            paused += time.monotonic() - stopped

    seconds = time.monotonic() - began - paused
    tracker.close()
    say(f"{seconds:.2f} s of training, {paused:.2f} s of evaluation and saving")
    record = {"losses": losses, "training_seconds": seconds, "paused_seconds": paused}
    (folder / f"rank{rank}.json").write_text(json.dumps(record))


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--grad-accum", type=int, default=4)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--eval-every", type=int, default=40, help="steps between evaluations and checkpoints")
    parser.add_argument("--fsdp", action="store_true", help="FSDP2 in place of DDP")
    parser.add_argument("--cuda", action="store_true", help="a GPU for each rank, in place of the CPU")
    parser.add_argument("--peak-tflops", type=float, help="default: measured on a CPU, the datasheet's on a GPU")
    parser.add_argument("--output", type=Path, help="keep the checkpoint, losses and times in this folder")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if options.cuda else torch.device("cpu")
    if options.cuda:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if options.cuda else "gloo")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        train(options, device, folder)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
