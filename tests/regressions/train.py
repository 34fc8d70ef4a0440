"""Real DDP training on two CPU ranks. Each run is healthy at first, and then has the fault it is named after."""

import time

import torch
from torch import distributed, nn

import mfud

HEALTHY_STEPS, SLOW_STEPS, LOG_EVERY = 120, 21, 3
# Padding makes no step longer, and the detector wants some seconds of evidence.
PADDED_STEPS = 120
LENGTH, WIDTH, VOCABULARY = 40, 16, 64
# Most of a step is a fixed wait, as for a device. A shared CPU's own speed can swing more than any fault here.
DEVICE_SECONDS = 0.06
SLOWDOWN = 9


def train(fault, rank):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), layer, nn.Linear(WIDTH, VOCABULARY))
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    began, delay = time.monotonic(), 0.0

    def batches():
        for _ in range(HEALTHY_STEPS + (PADDED_STEPS if fault == "padding" else SLOW_STEPS)):
            if fault == "data_wait" and rank == 1:
                time.sleep(delay)
            real = LENGTH // (SLOWDOWN + 1) if fault == "padding" and delay else LENGTH
            mask = (torch.arange(LENGTH) < real).expand(4, -1)
            yield {"input_ids": torch.randint(VOCABULARY, (4, LENGTH)), "attention_mask": mask}

    layer.register_forward_pre_hook(lambda *_: time.sleep(DEVICE_SECONDS))
    if fault == "straggler" and rank == 0:
        layer.register_forward_pre_hook(lambda *_: time.sleep(delay))
    with mfud.Tracker(run=fault, flops_per_token=1e6, log_every=LOG_EVERY, device={"peak_tflops": 10}) as tracker:
        for step, batch in enumerate(tracker.iterate(batches()), 1):
            tracker.add(batch)
            with tracker.forward():
                logits = parallel(batch["input_ids"])
            nn.functional.cross_entropy(logits.flatten(0, 1), batch["input_ids"].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            tracker.step()
            if step == HEALTHY_STEPS:
                delay = SLOWDOWN * (time.monotonic() - began) / HEALTHY_STEPS


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for fault in ("data_wait", "straggler", "padding"):
        train(fault, distributed.get_rank())
    distributed.destroy_process_group()
