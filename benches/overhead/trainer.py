"""A small transformer in a plain PyTorch loop that does not import mfud. With the argument `mask`, batches have one.

Each line of its input has a sequence length and a digit for each step to train: 1 for a step through PyTorch as
`mfud run` has made it, and 0 for one through PyTorch as it was imported. It answers with each step's seconds or, after
the word `count`, with the number of operators that each step called.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

VOCABULARY, WIDTH, MICRO_BATCH_SIZE, MOST_SEQ_LEN, MOST_STEPS = 512, 128, 3, 256, 1 << 30
CALL_SLOT = "_compiled_call_impl"
UPDATE_HOOKS = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
HAS_MASK = sys.argv[1:] == ["mask"]


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))

    def forward(self, input_ids: Any, attention_mask: Any = None) -> Any:
        return self.layers(input_ids)


def entry_points() -> tuple[Any, Any, Any, dict[int, Any]]:
    run_backward, after_update = vars(torch.autograd)["_engine_run_backward"], type(optimizer)._optimizer_step_code
    return _BaseDataLoaderIter.__next__, run_backward, after_update, dict(UPDATE_HOOKS)


@contextlib.contextmanager
def pytorch(hooked: bool) -> Iterator[Any]:
    """Gives the loader's `__next__`. No class is changed, since that would empty the interpreter's caches."""
    usual = entry_points()
    fetch, run_backward, after_update, on_update = usual if hooked else as_imported
    # mfud sees calls through a slot on the class, which a module's own hides.
    hidden = [] if hooked else [vars(module) for module in model.modules() if CALL_SLOT not in vars(module)]
    for attributes in hidden:
        attributes[CALL_SLOT] = None
    vars(torch.autograd)["_engine_run_backward"] = run_backward
    vars(optimizer)["_optimizer_step_code"] = after_update.__get__(optimizer)
    UPDATE_HOOKS.clear()
    UPDATE_HOOKS.update(on_update)
    yield fetch
    if not hooked:
        UPDATE_HOOKS.update(usual[3])
        vars(torch.autograd)["_engine_run_backward"] = usual[1]
    for attributes in hidden:
        del attributes[CALL_SLOT]


def step(seq_len: int, hooked: bool) -> float:
    with pytorch(hooked) as fetch:
        began = time.perf_counter()
        ids = fetch(batches)[:, : seq_len + 1]
        # The id 0 stands for padding.
        logits = model(input_ids=ids[:, :-1], attention_mask=ids[:, :-1].sign() if HAS_MASK else None)
        nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began


def operators(seq_len: int, hooked: bool) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(seq_len, hooked)
    names = ((event.name, event.cpu_parent.name if event.cpu_parent else "") for event in profile.events())
    return sum(name.startswith("aten::") and not parent.startswith("aten::") for name, parent in names)


torch.set_num_threads(1)
torch.manual_seed(0)
model = Model()
updates_as_imported = dict(UPDATE_HOOKS)
# The weights stay as they are, since the time of a step depends on them.
optimizer = torch.optim.AdamW(model.parameters(), lr=0)
as_imported = (*entry_points()[:3], updates_as_imported)
rows = torch.randint(1, VOCABULARY, (1000, MOST_SEQ_LEN + 1))
rows[::MICRO_BATCH_SIZE, 1] = 0
sampler = (row % (len(rows) - 1) for row in range(MOST_STEPS))
batches = iter(DataLoader(rows, MICRO_BATCH_SIZE, sampler=sampler))
# Both trainers of a pair get the same core, since two cores are rarely equally fast.
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

for line in sys.stdin:
    *count, seq_len, kinds = line.split()
    print(*[(operators if count else step)(int(seq_len), kind == "1") for kind in kinds], flush=True)
