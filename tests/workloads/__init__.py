"""Small trainings of many kinds. Each function makes its model, and returns what `train` returns."""

import contextlib

import torch

STEPS = 5
cases = {}


class Setting:
    """How the cases are being run. The independent count replaces these."""

    is_counted = False
    twice = False
    """Whether the backward pass under way will itself be differentiated, and so is no recomputation."""
    after_step = staticmethod(lambda: None)
    updating = contextlib.nullcontext


def case(function=None, *, varies=False):
    def register(function):
        function.varies = varies
        cases[function.__name__] = function
        return function

    return register(function) if function else register


def update(optimizer):
    with Setting.updating():
        optimizer.step()
    optimizer.zero_grad()


def train(model, loss_of, optimizers=None, steps=STEPS):
    """`loss_of` takes the number of the step. Returns the losses."""
    optimizers = optimizers or [torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1e-3)]
    losses = []
    for step in range(steps):
        loss = loss_of(step)
        loss.backward()
        for optimizer in optimizers:
            update(optimizer)
        Setting.after_step()
        losses.append(loss.item())
    return losses


def ids(rows, length):
    return torch.randint(3, 128, (rows, length))
