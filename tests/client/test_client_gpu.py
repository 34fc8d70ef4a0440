"""Counts and parts on a GPU, which is a double. The figures are those of a Llama of 0.4 billion weights on an H200."""

import json

import pytest
import torch
from doubles.gpu import Gpu

pytest_plugins = ["training.fixtures"]
pytestmark = pytest.mark.torch
PARTS = ("data_wait", "forward", "backward", "optimizer", "between_steps")
IDS = torch.zeros(2, 8, dtype=torch.long)


@pytest.fixture
def gpu(clock, monkeypatch, said):
    yield Gpu(clock, monkeypatch)
    assert said() == []


def train(recorder, gpu, steps, load=lambda _: 0, forward=(12, 29), log=lambda _: 0, speed=1):
    """Milliseconds a step in each part, and in all. A healthy step takes the device 83 and the host 35."""
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: gpu.launch(20 / speed, 49 / speed))

    class Optimizer(torch.optim.Optimizer):
        def step(self):
            gpu.launch(3 / speed, 5 / speed)

    def batches():
        for step in range(steps):
            gpu.sleep(load(step))
            yield step

    optimizer = Optimizer([weight], {})
    with recorder.tracker(log_every=100) as tracker:
        for step in tracker.iterate(batches()):
            with tracker.forward():
                gpu.launch(*(ms / speed for ms in forward))
            weight.sum().backward()
            optimizer.step()
            if log(step):
                gpu.synchronize()
                gpu.sleep(log(step))
            tracker.step()
        gpu.synchronize()
    last = recorder.messages()[-2]
    return {part: last.get(part, 0) * 1000 / steps for part in (*PARTS, "t")}


HEALTHY = {"data_wait": 0, "forward": 29, "backward": 49, "optimizer": 5, "between_steps": 0}


@pytest.mark.parametrize(
    ("planted", "changed"),
    [
        ({}, {}),
        ({"load": lambda _: 15}, {}),  # which queued work hides
        ({"load": lambda _: 101}, {"data_wait": 53}),  # the step then takes the host's 136
        ({"load": lambda step: 2200 * (step % 30 == 29)}, {"data_wait": 2000 / 30}),
        ({"log": lambda _: 25}, {"between_steps": 25}),
        ({"forward": (12, 87)}, {"forward": 87}),
    ],
    ids=["healthy", "hidden wait", "slow loader", "rare long wait", "logging", "slow attention"],
)
def test_parts_go_by_the_devices_clock(recorder, gpu, planted, changed):
    found, expected = train(recorder, gpu, 600, **planted), HEALTHY | changed
    whole = sum(expected.values())
    assert {part: found[part] for part in PARTS} == pytest.approx(expected, abs=0.03 * whole)
    assert sum(found[part] for part in PARTS) == pytest.approx(found["t"], rel=0.03)


def test_a_sample_of_short_steps_does_not_fall_in_step_with_periodic_logging(recorder, gpu):
    found = train(recorder, gpu, 10_000, log=lambda step: 50 * (step % 10 == 0), speed=4)
    assert found["between_steps"] / found["t"] == pytest.approx(5 / (83 / 4 + 5), abs=0.05)


def test_short_steps_spend_few_events_and_use_them_again(recorder, gpu):
    found = train(recorder, gpu, 2000, speed=4)
    assert found["forward"] == pytest.approx(29 / 4, rel=0.03)
    assert gpu.events_recorded < 1.5 * 2000 and gpu.events_made < 150


def test_the_allocators_calls_are_counted_outside_pauses(recorder, gpu):
    with recorder.tracker(log_every=5) as tracker:
        for step in range(21):
            gpu.sleep(100)
            gpu.mallocs += 3 * (step > 0)
            tracker.step()
        with tracker.pause("eval"):
            gpu.mallocs += 1000
    assert recorder.messages()[-2]["allocator_calls"] == 20 * 2 * 3


def test_a_report_waits_for_the_gpu_and_holds_exactly_its_steps(recorder, gpu):
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [1] * 8])
    with recorder.tracker(log_every=2, warmup_steps=0, seq_len=8) as tracker, recorder.accept() as connection:
        gpu.launch(0, 150)
        for _ in range(5):
            refilled = mask.clone()
            tracker.add({"input_ids": IDS, "attention_mask": refilled})
            refilled.zero_()
            tracker.add(IDS)
            tracker.add(tokens=torch.tensor(4), length_squares=16)
            tracker.step()
        assert connection.recv(1 << 16).count(b"\n") == 2  # the hello and the baseline
        gpu.synchronize()
        tracker.step()
        reports = [json.loads(line) for line in connection.recv(1 << 16).splitlines()]
    totals = [[it[name] for name in ("step", "tokens", "slots", "length_squares")] for it in reports]
    each = [13 + 16 + 4, 16 + 16 + 4, 25 + 64 + 128 + 16]
    assert totals == [[step, *(amount * min(step, 5) for amount in each)] for step in (2, 4, 6)]


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0])
def test_a_bad_number_on_the_gpu_costs_a_warning_and_no_later_report(recorder, clock, monkeypatch, said, bad):
    Gpu(clock, monkeypatch)
    with recorder.tracker(log_every=1) as tracker:
        for flops in (3.0, bad, 4.0):
            tracker.add(flops=torch.tensor(flops))
            tracker.step()
    assert recorder.messages()[-2]["flops"] == 7
    (warning,) = said()
    assert f"flops cannot be {bad}" in warning
