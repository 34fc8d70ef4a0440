"""Ways of writing a loop that fool or crash hooks. Each is a run of its own, named after its function.

Unless it says otherwise, each makes STEPS steps of two micro-batches of TOKENS tokens.
"""

import gc
from pathlib import Path

import torch
from torch import nn

from frameworks import parts

STEPS, TOKENS = 4, 3 * 8
IDS = torch.arange(TOKENS).reshape(3, 8) + 1
EXAMPLES = Path(__file__).parents[3] / "examples"
traps = []


def trap(function):
    traps.append(function)
    return function


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(32, 8), nn.Linear(8, 8), nn.Linear(8, 32)

    def forward(self, idx):
        return self.head(self.mix(self.embed(idx))).square().mean()


class Broken(Tiny):
    def forward(self, idx):
        hidden = self.embed(idx)
        torch._dynamo.graph_break()
        return self.head(hidden).square().mean()


def train(model, loss=None, optimizers=None, steps=STEPS):
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), lr=0.01)]
    for _ in range(steps):
        for _ in range(2):
            (loss() if loss else model(IDS)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train_llama(model, call=None):
    train(model, lambda: (call or model)(input_ids=IDS, labels=IDS).loss)


def llama_with_lora():
    import peft

    return peft.get_peft_model(parts.llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))


class Graphs:
    """A backend for torch.compile that counts what it is given."""

    def __init__(self):
        torch._dynamo.reset()
        gc.collect()  # the models of earlier traps, which share this one's class
        self.count = 0

    def __call__(self, graph, inputs):
        self.count += 1
        return graph.forward
