"""Trains with the injected client beside daemons that come and go, and writes what they knew to standard output."""

import contextlib
import json
import os
import resource
import sys
import tempfile
import time

import peft
import torch

import mfud
from mfud import _rank, inject
from mfud.integrations import observer
from support.daemon import Daemon
from support.process import eventually
from workloads import ids, train, truth
from workloads.libraries import adapted, language, llama
from workloads.own_models import Gpt, mlp

daemon, results = Daemon("--peak-tflops", "1"), {}
os.environ["MFUD_SOCKET"] = str(daemon.socket)


def recordings_open():
    return sum("mfud-operators" in os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))


def note(name, action):
    os.environ["MFUD_RUN"] = name
    torch.manual_seed(0)
    results[name] = {"result": action()}
    _rank.stop_plain_loop()
    eventually(lambda: not recordings_open())
    if daemon.process:
        results[name]["run"] = eventually(lambda: (run := daemon.runs().get(name)) and run["ended"] and run)


def perceptron(before=lambda step: None, steps=20):
    model = mlp(20, 50, 5)
    return train(model, lambda step: (before(step), model(torch.randn(6, 20)).square().mean())[1], steps=steps)


def daemon_starts_late(step):
    if step == 12:
        daemon.start()


def restart():
    """Trains until a first daemon has FLOPs, and for twenty steps under a second. Returns the recordings under each."""
    model, seen = mlp(20, 50, 5), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        model(torch.randn(6, 20)).square().mean().backward()
        seen[-1] += observer._latest[0] is not before
        optimizer.step()

    def is_priced():
        return any(rank["model_flops"] for rank in daemon.runs().get("restart", {}).get("ranks", []))

    before = observer._latest[0]
    seen.append(0)
    eventually(lambda: step() or time.sleep(0.3) or is_priced())
    daemon.kill()
    before = observer._latest[0]
    seen.append(0)
    daemon.start()
    for _ in range(20):
        step()
    return seen


def read_only_folder():
    os.environ["TMPDIR"] = tempfile.tempdir = sys.argv[1]
    return perceptron()


def no_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        return perceptron()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def endless_call():
    """Returns the bytes that a recording has taken, once it is past its cap and no call of a model has ended."""
    model, most = mlp(20, 50, 5), observer._MOST_BYTES

    def has_stopped_growing(size):
        for _ in range(200):
            torch.ones(3).sum()
        return observer._latest[0].size == size > 0

    def before(step):
        loss = model(torch.randn(6, 20)).square().mean()
        if not step:
            observer._MOST_BYTES = 100_000
            eventually(lambda: has_stopped_growing(observer._latest[0].size), timeout=10)
            observer._MOST_BYTES = most
        return loss

    return train(model, before)


class Engine:
    """Updates one group of weights at a time, as DeepSpeed's does."""

    def __init__(self, model):
        self.optimizer = torch.optim.SGD([{"params": [each]} for each in model.parameters()], lr=1e-3)
        self.zero_grad = self.optimizer.zero_grad

    def step(self):
        groups = self.optimizer.param_groups
        for self.optimizer.param_groups in ([group] for group in groups * 3):
            self.optimizer.step()
        self.optimizer.param_groups = groups


def once_for_each_group():
    inject.attach("deepspeed.runtime.engine", type("Module", (), {"DeepSpeedEngine": Engine}))
    model = mlp(20, 50, 5)
    return train(model, lambda _: model(torch.randn(6, 20)).square().mean(), [Engine(model)], steps=20)


def measured():
    model = Gpt()
    train(model, lambda _: model(ids(3, 20)))
    _rank.stop_plain_loop()
    return mfud.measure(model, ids(3, 20)).flops


def frozen_layers():
    model = llama()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    model.model.layers[1].input_layernorm.requires_grad_(False)  # a config's count knows only of matrices
    return model


def second_adapter():
    model = adapted(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.add_adapter("second", peft.LoraConfig(r=16, target_modules="all-linear"))
    model.set_adapter("second")
    return model


def tracked(model):
    """Returns the independent count of four steps."""
    with mfud.Tracker(model, log_every=1) as tracker:
        for _ in range(5):
            tracker.add(ids(3, 20))
            tracker.step()
        flops = truth.count(lambda: language(model))
    return flops


with contextlib.closing(daemon):
    note("dead", perceptron)
    note("late", lambda: perceptron(daemon_starts_late, steps=40))
    note("restart", restart)
    for each in (read_only_folder, no_room, endless_call, once_for_each_group, measured):
        note(each.__name__, each)
    for each in (frozen_layers, second_adapter):
        note(each.__name__, lambda: tracked(each()))  # noqa: B023
    os.environ["MFUD_DISABLE"] = "1"
    torch.manual_seed(0)
    results["alone"] = perceptron()
print(json.dumps(results))
