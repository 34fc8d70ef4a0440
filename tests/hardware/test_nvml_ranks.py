"""Ranks joined to the GPUs of the NVML double: their peaks, and the counters' figures beside their MFU."""

import itertools
import subprocess
import sys
import time

import pytest
from pytest import approx

from support import hardware
from support.hardware import A100, H100, MIB, Nvml, gpu_uuid
from support.process import ROOT, eventually

H100_PEAK = 989.4e12


@pytest.fixture
def node(serve, tmp_path):
    def start(model=H100, gpus=2, second=None):
        nvml = Nvml(tmp_path, model, gpus)
        nvml.set(1, **second or {})
        daemon = serve("--sample-every", "150ms", env=nvml.env)
        daemon.until("mfud_device_power_watts", device=gpus - 1)
        return nvml, daemon

    return start


def mfu_at(daemon, run, device, flops_per_second):
    daemon.rank(run=run, device=device, flops_per_token=flops_per_second / 8000).steady(range(11))
    return daemon.until("mfud_mfu_ratio", run=run)


def test_the_peak_is_that_of_the_ranks_own_gpu(node):
    _, daemon = node(A100, second={"name": "NVIDIA H100 NVL"})
    scrape = mfu_at(daemon, "a", {"uuid": gpu_uuid(0)}, 156e12)
    assert scrape.get("mfud_mfu_ratio", run="a") == approx(0.5)
    assert scrape.get("mfud_rank_info", run="a", device=0, uuid=gpu_uuid(0)) == 1
    assert mfu_at(daemon, "b", {"uuid": gpu_uuid(1)}, 156e12).get("mfud_mfu_ratio", run="b") == approx(156 / 835.5)

    daemon.rank(run="c", device=None).steady(range(11))
    assert (
        daemon.until("mfud_mfu_unavailable", 1, run="c", reason="unknown_device").get("mfud_mfu_ratio", run="c") is None
    )


def test_a_rank_that_names_no_device_gets_the_peak_of_a_uniform_node(node):
    _, daemon = node()
    assert mfu_at(daemon, "r", None, 400e12).get("mfud_mfu_ratio") == approx(400e12 / H100_PEAK)


def test_a_mig_slice_gets_no_peak_and_its_gpu_no_ofu(node):
    nvml, daemon = node({**H100, "mig": 1, "fail.nvmlDeviceGetUtilizationRates": hardware.NOT_SUPPORTED})
    devices = {
        "none": None,
        "slice": {"uuid": "MIG-11111111-2222-3333-4444-555555555555"},
        "parent": {"uuid": gpu_uuid(0)},
        "name": {"name": "NVIDIA H100 80GB HBM3 MIG 1g.10gb"},
    }
    for run, device in devices.items():
        daemon.rank(run=run, device=device).steady(range(11))
        scrape = daemon.until("mfud_mfu_unavailable", 1, run=run, reason="unknown_device")
    nvml.set(power_mw=1000)
    scrape = daemon.until("mfud_device_power_watts", 1)
    assert (
        not scrape.all("mfud_mfu_ratio")
        + scrape.all("mfud_device_ofu_ratio")
        + scrape.all("mfud_device_utilization_ratio")
    )


def test_two_ranks_on_one_gpu_are_flagged(node):
    _, daemon = node()
    for rank, gpu in enumerate((0, 0, 1)):
        daemon.rank(rank=rank, world_size=3, device={"uuid": gpu_uuid(gpu)}).steady(range(2))
    daemon.until("mfud_steps_total", 1, rank=2)
    scrape = daemon.until("mfud_rank_shares_device", 1, rank=1)
    assert {series.labels["rank"] for series in scrape.all("mfud_rank_shares_device") if series.value} == {"0", "1"}


def train(daemon, run, gpu, mfu, until):
    """Reports windows of 10 s on the rank's clock, each over several samples, up to one for which `until` holds."""
    rank = daemon.rank(run=run, device={"uuid": gpu_uuid(gpu)}, flops_per_token=mfu * H100_PEAK / 8000, replies=True)
    rank.steady(range(2))
    for step in range(10, 600, 10):
        time.sleep(0.5)
        rank.steady([step])
        if until(window := rank.reply()):
            return window
    raise AssertionError(window)


def test_a_window_has_the_counters_of_the_ranks_own_gpu(node):
    _, daemon = node(
        second={"tensor": 30, "power_mw": 400_000, "memory_used": 1000 * MIB, "reasons": hardware.HW_THERMAL}
    )

    def settled(joules):
        return lambda window: window["step"] > 10 and window["joules_per_token"] == approx(joules, rel=0.01)

    healthy = train(daemon, "healthy", 0, 0.45, settled(690 / 8000))
    assert healthy["ofu"] == approx(0.5)
    assert healthy["peak_memory_bytes"] == 60000 * MIB
    assert healthy["throttled_seconds"] == 0, "the power cap is no fault"
    assert healthy["mfu_exceeds_ofu"] is False

    hot = train(daemon, "hot", 1, 0.45, settled(400 / 8000))
    assert hot["ofu"] == approx(0.25)
    assert hot["peak_memory_bytes"] == 1000 * MIB
    assert hot["throttled_seconds"] == approx(10, rel=0.05)
    assert daemon.until("mfud_mfu_exceeds_ofu", 1, run="hot").get("mfud_ofu_ratio", run="hot") == approx(0.25)


def test_without_counters_power_and_slowdown_come_from_single_looks(serve, tmp_path):
    model = {**H100, "reasons": hardware.HW_SLOWDOWN}
    nvml = Nvml(tmp_path, model, without=["nvmlDeviceGetTotalEnergyConsumption", "nvmlDeviceGetFieldValues"])
    daemon = serve("--sample-every", "150ms", env=nvml.env)
    window = train(daemon, "r", 0, 0.4, lambda window: window["step"] > 10 and window["joules_per_token"])
    assert (window["joules_per_token"], window["throttled_seconds"]) == approx((690 / 8000, 10))


def test_the_client_finds_its_gpu_and_so_its_peak(node):
    nvml, daemon = node(A100, second={"name": "NVIDIA H100 NVL"})
    script = "import mfud\nt = mfud.Tracker(run='r', flops_per_token=1)\nfor _ in range(11): t.add(tokens=1); t.step()"
    env = {**nvml.env, "CUDA_VISIBLE_DEVICES": gpu_uuid(1), "MFUD_SOCKET": daemon.socket, "PYTHONPATH": ROOT / "python"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    daemon.until("mfud_rank_info", device=1, uuid=gpu_uuid(1))
    daemon.until("mfud_run_info", device_name="NVIDIA H100 NVL")


def test_a_drop_under_thermal_slowdown_is_blamed_on_that_gpus_rank(node):
    nvml, daemon = node()
    ranks = [daemon.rank(rank=gpu, world_size=2, device={"uuid": gpu_uuid(gpu)}) for gpu in range(2)]
    steps, clock = itertools.count(0, 10), 0.0

    def window(seconds):
        nonlocal clock
        step = next(steps)
        clock += seconds
        for rank in ranks:
            rank.report(step, clock, step * 8000)
        time.sleep(0.2)
        return daemon.scrape()

    eventually(lambda: window(10).get("mfud_mfu_baseline_ratio"))
    assert not daemon.scrape().sum("mfud_regression"), "both GPUs have been at the power cap all along"
    nvml.set(1, reasons=hardware.HW_THERMAL, clock=760)
    daemon.until("mfud_device_clock_hertz", 760e6)
    eventually(lambda: window(20).sum("mfud_regression"))
    assert daemon.scrape().get("mfud_regression", cause="throttling", rank=1) == 1
    daemon.until_logged("down from 1,525")
