"""Operators as PyTorch's profiler records them on a CPU. No GPU is here, so each product gets a made-up kernel."""

import gc
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support.traces import GEMM, findings, profile

pytestmark = pytest.mark.torch
PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::_convolution", "aten::convolution_backward"}


def record(path, model, loss, steps=2, marks=False, after=lambda: None, **options):
    optimizers = [torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()]
    with torch.profiler.profile(record_shapes=True, **options) as profiler:
        for _ in range(steps):
            loss().backward()
            for optimizer in optimizers:
                optimizer.step()
            after()
            if marks:
                profiler.step()
    profiler.export_chrome_trace(str(path))
    return path


def with_kernels(path):
    """A kernel of 1 µs for each product."""
    trace = json.loads(path.read_text())
    for number, event in enumerate([event for event in trace["traceEvents"] if event["name"] in PRODUCTS]):
        common = {**event, "ts": event["ts"] + 0.01, "args": {"correlation": number}}
        launch = {**common, "cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 0.001}
        trace["traceEvents"] += [launch, {**common, "cat": "kernel", "name": GEMM, "pid": 0, "tid": 7, "dur": 1}]
    path.write_text(json.dumps(trace))
    return path


def microseconds(path, kind):
    """Judged against a step that is all kernels, so that each kind of them is a finding."""
    compute = profile(with_kernels(path))["ranks"][0]["traced_step"]["compute"]
    return round(findings(profile(path, "--step-seconds", compute)).get(kind, {"seconds": 0})["seconds"] * 1e6)


@pytest.mark.parametrize("marks", [False, True])
def test_a_trace_of_the_cpu_has_steps_and_nothing_else(tmp_path, marks):
    model = torch.nn.Linear(8, 8)
    options = {"schedule": lambda step: torch.profiler.ProfilerAction.RECORD} if marks else {}
    path = record(tmp_path / "trace.json.gz", model, lambda: model(torch.ones(4, 8)).sum(), 3, marks, **options)
    (rank,) = profile(path)["ranks"]
    assert (rank["steps"], rank["traced"]) == (3, None) and "no kernels" in rank["unknown"]


def test_the_flops_are_those_that_pytorch_counts(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, (3, 5), stride=(2, 1), padding=(1, 3), dilation=(1, 2)),
        torch.nn.ConvTranspose2d(8, 4, 3, stride=2),
        torch.nn.Flatten(2),
        torch.nn.Conv1d(4, 4, 5, stride=3),
        torch.nn.AdaptiveAvgPool1d(6),
        torch.nn.Linear(6, 7),
    )

    def loss():
        return model(torch.ones(2, 3, 17, 19)).sum()

    with FlopCounterMode(display=False) as counter:
        loss().backward()
    (rank,) = profile(with_kernels(record(tmp_path / "trace.json", model, loss)))["ranks"]
    counted = sum(rate["flops_per_second"] * rate["seconds"] for rate in rank["rates"])
    assert counted == pytest.approx(counter.get_total_flops())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_its_products(tmp_path, reentrant):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8), torch.nn.Tanh())
    inputs = torch.ones(4, 8, requires_grad=True)
    path = record(tmp_path / "trace.json", model, lambda: checkpoint(model, inputs, use_reentrant=reentrant).sum())
    assert microseconds(path, "recomputation") == 2


def test_a_gradient_penalty_recomputes_nothing(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    inputs = torch.ones(4, 8, requires_grad=True)

    def loss():
        return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().sum()

    assert microseconds(record(tmp_path / "trace.json", model, loss), "recomputation") == 0


def test_attention_that_a_model_writes_out_is_found_with_its_gradients(tmp_path):
    model = torch.nn.Linear(8, 24)

    def loss():
        query, key, value = model(torch.ones(2, 5, 8)).chunk(3, -1)
        return ((query @ key.mT / 3).softmax(-1) @ value).sum()

    assert microseconds(record(tmp_path / "trace.json", model, loss), "unfused_attention") == 2 + 4


def test_a_trace_with_stacks_shows_the_collector(tmp_path):
    model = torch.nn.Linear(8, 8)
    path = tmp_path / "trace.json"
    record(path, model, lambda: model(torch.ones(4, 8)).sum(), after=gc.collect, with_stack=True)
    step = profile(with_kernels(path))["ranks"][0]["traced_step"]
    assert "garbage_collection" in findings(profile(path, "--step-seconds", sum(step.values())))
