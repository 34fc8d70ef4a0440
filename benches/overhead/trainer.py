"""A small transformer in a plain PyTorch loop that does not import mfud.

Each line of its input has a sequence length and a digit for each step to train: 1 for a step through PyTorch as
`mfud run` has made it, and 0 for one through PyTorch as it was imported. It answers with each step's seconds.
"""

import os
import sys
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

VOCABULARY, WIDTH, MICRO_BATCH_SIZE, MOST_SEQ_LEN, MOST_STEPS = 512, 128, 3, 256, 1 << 30
CALL_SLOT = "_compiled_call_impl"
UPDATE_HOOKS = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks


def entry_points() -> tuple[Any, dict[int, Any]]:
    return _BaseDataLoaderIter.__next__, dict(UPDATE_HOOKS)


def step(seq_len: int, hooked: bool) -> float:
    usual = entry_points()
    fetch, on_update = usual if hooked else as_imported
    # mfud sees calls through a slot on the class, which a module's own hides.
    hidden = [] if hooked else [vars(module) for module in model.modules() if CALL_SLOT not in vars(module)]
    for attributes in hidden:
        attributes[CALL_SLOT] = None
    UPDATE_HOOKS.clear()
    UPDATE_HOOKS.update(on_update)
    began = time.perf_counter()
    ids = fetch(batches)[:, : seq_len + 1]
    nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    seconds = time.perf_counter() - began
    UPDATE_HOOKS.update(usual[1])
    for attributes in hidden:
        del attributes[CALL_SLOT]
    return seconds


as_imported = entry_points()
torch.set_num_threads(1)
torch.manual_seed(0)
layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(2))
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
optimizer = torch.optim.AdamW(model.parameters())
rows = torch.randint(VOCABULARY, (1000, MOST_SEQ_LEN + 1))
batches = iter(DataLoader(rows, MICRO_BATCH_SIZE, sampler=(row % len(rows) for row in range(MOST_STEPS))))
# Both trainers of a pair get the same core, since two cores are rarely equally fast.
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

for line in sys.stdin:
    seq_len, kinds = line.split()
    print(*[step(int(seq_len), kind == "1") for kind in kinds], flush=True)
