"""A small transformer in a plain PyTorch loop that knows nothing of mfud.

Each line of its input is a number of steps to train. It answers with their seconds on the wall clock and on the CPU.
"""

import os
import sys
import time

import torch
from torch import nn

VOCABULARY, WIDTH, MICRO_BATCH_SIZE, SEQ_LEN = 512, 128, 3, 64

torch.set_num_threads(1)
torch.manual_seed(0)
layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(2))
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
optimizer = torch.optim.AdamW(model.parameters())
batches = iter(torch.utils.data.DataLoader(torch.randint(VOCABULARY, (20_000, SEQ_LEN + 1)), MICRO_BATCH_SIZE))
# Both trainers of a pair get the same core, since two cores are rarely equally fast.
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

for line in sys.stdin:
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(int(line)):
        ids = next(batches)
        nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(time.perf_counter() - wall, time.process_time() - cpu, flush=True)
