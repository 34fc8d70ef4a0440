"""`python -m mfud.bench`: its arithmetic and its errors. How fast this machine is, no test asks."""

import json
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from training.wire import CLIENT_ENV, torchrun

from mfud import _bench_peak, bench
from support.process import free_port

pytestmark = pytest.mark.torch


def test_the_peak_is_flops_done_over_seconds_taken(monkeypatch, capsys):
    with FlopCounterMode(display=False) as counter:
        # A clock on which this machine does exactly 2 GFLOP a second.
        monkeypatch.setattr(_bench_peak, "perf_counter", lambda: counter.get_total_flops() / 2e9)
        bench._main(["peak", "--device=cpu", "--seconds=1", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["device"], result["precision"], result["peak_tflops"]) == ("cpu", "fp32", pytest.approx(0.002))
    assert [row["size"] for row in result["sizes"]] == [256, 512]  # a third would take longer than its share


def test_measuring_the_peak_leaves_the_random_state_and_says_how_to_use_it(capsys):
    state = torch.get_rng_state()
    bench._main(["peak", "--device=cpu", "--precision=bf16", "--size=64", "--seconds=0.05"])
    assert "mfud serve --peak-tflops " in capsys.readouterr().out
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["peak", "--device=cuda:99"], "there is no cuda:99"),
        (["peak", "--device=cpu", "--precision=fp8"], "cannot measure fp8 on cpu"),
        (["peak", "--device=meta"], "cannot time work on meta"),
        (["bandwidth"], "under torchrun"),
    ],
)
def test_what_cannot_be_measured_is_refused_with_the_reason(arguments, message):
    with pytest.raises(SystemExit, match=message):
        bench._main(arguments)


@pytest.mark.parametrize("ranks", [3, pytest.param(2, marks=pytest.mark.heavy)])
def test_bandwidth_is_what_a_ring_sends_over_the_seconds_taken(ranks):
    done = torchrun(ranks, "-m", "mfud.bench", "bandwidth", "--backend=gloo", "--megabytes=0.6", "--rounds=2", "--json")
    result = json.loads(done.stdout)
    assert (result["world_size"], result["buffer_bytes"]) == (ranks, 600_000)
    others = {2: 300_000, 3: 400_000}[ranks]
    expected = {"all_reduce": 2 * others, "all_gather": others, "reduce_scatter": others, "point_to_point": 600_000}
    moved = {name: row["bytes_per_second"] * row["seconds"] for name, row in result["operations"].items()}
    assert moved == pytest.approx(expected)


def first_rank_of(world_size, *flags):
    env = {"RANK": "0", "WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "mfud.bench", "bandwidth", "--backend=gloo", *flags]
    return subprocess.run(command, env={**CLIENT_ENV, **env}, capture_output=True, text=True, timeout=300)


def test_one_rank_says_that_there_is_nothing_to_measure():
    done = first_rank_of(1)
    assert (done.returncode, "no bandwidth to measure" in done.stdout) == (0, True), done.stderr


def test_a_missing_rank_is_an_error_and_no_hang():
    done = first_rank_of(2, "--timeout=1")
    assert done.returncode == 1
    assert "joining the other ranks" in done.stderr and "every rank was started" in done.stderr
