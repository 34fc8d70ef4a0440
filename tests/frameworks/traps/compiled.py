"""Loops under torch.compile. Each returns how many graphs were compiled."""

import json
import os

import torch

from frameworks.traps import IDS, STEPS, TOKENS, Broken, Graphs, Tiny, train, trap


@trap
def compiled_wrapper():
    graphs = Graphs()
    train(torch.compile(Tiny(), backend=graphs, fullgraph=True))
    return graphs.count


@trap
def compiled_after_the_optimizer():
    graphs, model = Graphs(), Tiny()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01)]
    train(torch.compile(model, backend=graphs, fullgraph=True), optimizers=optimizers)
    return graphs.count


@trap
def compiled_in_place():
    graphs, model = Graphs(), Tiny()
    model.compile(backend=graphs, fullgraph=True)
    train(model)
    return graphs.count


@trap
def compiled_halfway():
    graphs, model = Graphs(), Tiny()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01)]
    train(model, optimizers=optimizers, steps=STEPS // 2)
    train(torch.compile(model, backend=graphs, fullgraph=True), optimizers=optimizers, steps=STEPS // 2)
    return graphs.count


@trap
def compiled_with_a_graph_break():
    """Two graphs, one on each side."""
    graphs, model = Graphs(), Broken()
    train(model, torch.compile(lambda: model(IDS), backend=graphs))
    return graphs.count


@trap
def compiled_function():
    graphs, model = Graphs(), Tiny()
    train(model, torch.compile(lambda: model(IDS), backend=graphs, fullgraph=True))
    return graphs.count


@trap
def compiled_function_declared():
    os.environ["MFUD_DECLARE"] = json.dumps({"tokens_per_step": 2 * TOKENS, "flops_per_token": 1000})
    return compiled_function()


@trap
def compiled_teacher_first():
    graphs, model = Graphs(), Tiny()
    teacher = torch.no_grad()(torch.compile(Tiny(), backend=graphs, fullgraph=True))
    train(model, lambda: -teacher(IDS) + model(IDS))
    return graphs.count


@trap
def compiled_function_over_hooks():
    """Tracing takes its long way through a module that has hooks."""
    graphs, model = Graphs(), Tiny()
    model.mix.register_forward_hook(lambda module, inputs, output: output * 2)
    train(model, torch.compile(lambda: model(IDS), backend=graphs, fullgraph=True))
    return graphs.count


@trap
def compiled_function_halfway():
    """Two steps in sight and twelve out of it."""
    graphs, model = Graphs(), Tiny()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01)]
    train(model, optimizers=optimizers, steps=2)
    train(model, torch.compile(lambda: model(IDS), backend=graphs, fullgraph=True), optimizers, steps=12)
    return graphs.count


@trap
def compiled_optimizer():
    """Its warning comes when the next run begins, or at exit."""
    graphs, model = Graphs(), Tiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.step = torch.compile(optimizer.step, backend=graphs)
    train(model, optimizers=[optimizer])
    return graphs.count
