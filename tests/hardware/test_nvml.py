"""What mfud reads from NVIDIA GPUs. The library is a double; nvml-wrapper and the daemon are real."""

import subprocess
from pathlib import Path

import pytest
from pytest import approx

from support import hardware
from support.hardware import A100, MIB, Nvml, gpu_uuid
from support.process import BINARY, eventually
from support.prometheus import promtool


@pytest.fixture
def sample(serve, tmp_path):
    def start(*args, every="200ms", **options):
        nvml = Nvml(tmp_path, *args, **options)
        return nvml, serve("--sample-every", every, env=nvml.env)

    return start


def device_metrics(scrape):
    return {sample.name for sample in scrape.samples if sample.name.startswith("mfud_device_")}


def near(daemon, name, expected, rel=0.02, **labels):
    """Waits for a rate, which a round on a busy machine can get wrong."""
    eventually(
        lambda: daemon.scrape().get(name, **labels) == approx(expected, rel=rel), what=lambda: daemon.get("/metrics")
    )


def test_eight_h100s_give_every_figure_in_base_units(sample):
    nvml, daemon = sample(gpus=8)
    nvml.set(
        3, celsius=80, ecc_corrected=5, ecc_uncorrected=1, remapped_corrected=2, remapped_uncorrected=3, remap_pending=1
    )
    daemon.until("mfud_device_ofu_ratio", device=7)
    scrape = daemon.until("mfud_device_temperature_celsius", 80)

    def third(name, **labels):
        return scrape.get(f"mfud_device_{name}", device=3, uuid=gpu_uuid(3), **labels)

    assert scrape.get("mfud_source_up", source="nvml") == 1
    assert [scrape.get("mfud_device_temperature_celsius", device=i) for i in range(8)] == [61] * 3 + [80] + [61] * 4
    assert third("info", device_name="NVIDIA H100 80GB HBM3", vendor="nvidia", driver="580.178.04") == 1
    expected = {
        "up": 1,
        "utilization_ratio": 0.99,
        "idle_ratio": 0.01,
        "processes": 1,
        "tensor_active_ratio": 0.6,
        "sm_active_ratio": 0.9,
        "memory_active_ratio": 0.25,
        "ofu_ratio": 0.6 * 1525 / 1830,
        "memory_used_bytes": 60000 * MIB,
        "memory_free_bytes": (81559 - 480 - 60000) * MIB,
        "memory_total_bytes": 81559 * MIB,
        "memory_used_ratio": 60480 / 81559,
        "power_watts": 690,
        "power_limit_watts": 700,
        "memory_temperature_celsius": 70,
        "clock_hertz": 1525e6,
        "max_clock_hertz": 1980e6,
        "memory_clock_hertz": 2619e6,
        "row_remap_pending": 1,
        "row_remap_failed": 0,
        "xid_events_total": 0,
    }
    assert {name: third(name) for name in expected} == approx(expected)
    assert 5e6 < third("energy_joules_total") < 5e6 + 690 * 60
    assert [third("ecc_errors_total", kind=kind) for kind in ("corrected", "uncorrected")] == [5, 1]
    assert [third("remapped_rows", kind=kind) for kind in ("corrected", "uncorrected")] == [2, 3]
    links = [(link, way) for link in ("pcie", "nvlink") for way in ("transmit", "receive")]
    traffic = [third("link_bytes_per_second", link=link, direction=way) for link, way in links]
    assert traffic == approx([2e9, 20e9, 100e9, 50e9])
    assert [s.labels["reason"] for s in scrape.all("mfud_device_throttled", device=3) if s.value] == ["power_cap"]
    assert [s.labels["reason"] for s in scrape.all("mfud_device_throttled_seconds_total", device=3) if s.value] == [
        "power_cap"
    ]
    subprocess.run([promtool(), "check", "metrics"], input=scrape.text, text=True, check=True)


def test_ofu_uses_the_mean_of_a_swinging_clock(sample):
    """One look at the clock would give 40% or 60%."""
    _, daemon = sample({**hardware.H100, "clock_swing": 305}, every="1s")
    near(daemon, "mfud_device_ofu_ratio", 0.5, rel=0.07)


def test_idle_time_is_the_mean_of_a_period(sample):
    """One look at utilization would give 10% or 70%."""
    _, daemon = sample({**A100, "utilization": 60, "utilization_swing": 30}, every="800ms")
    near(daemon, "mfud_device_idle_ratio", 0.4, rel=0.2)


def test_processes_are_counted_unless_the_driver_hides_them(sample):
    nvml, daemon = sample(gpus=3)
    nvml.set(0, processes=0)
    nvml.set(1, processes=0, utilization=0)
    nvml.set(2, processes=3)
    eventually(lambda: [daemon.scrape().get("mfud_device_processes", device=gpu) for gpu in range(3)] == [None, 0, 3])


def test_an_a100_has_no_ofu_and_takes_its_traffic_from_counters(sample):
    _, daemon = sample(A100)
    # 20 GB/s wraps the 32-bit PCIe counter in a quarter of the glances, and NVLink has twelve links to add up.
    near(daemon, "mfud_device_link_bytes_per_second", 20e9, link="pcie", direction="receive")
    near(daemon, "mfud_device_link_bytes_per_second", 100e9, link="nvlink", direction="transmit")
    scrape = daemon.scrape()
    assert scrape.get("mfud_device_power_watts") == 690
    assert scrape.get("mfud_source_up", source="nvml") == 1
    assert not device_metrics(scrape) & {"mfud_device_ofu_ratio", "mfud_device_tensor_active_ratio"}


def test_a_gpu_without_a_known_clock_has_tensor_activity_and_no_ofu(sample):
    _, daemon = sample({**hardware.H100, "name": "NVIDIA H100"})
    assert daemon.until("mfud_device_tensor_active_ratio").get("mfud_device_ofu_ratio") is None


@pytest.mark.parametrize(
    ("driver", "reason"), [("580.178.04", "sw_thermal"), ("575.57.08", "sw_thermal"), ("535.183.01", "thermal")]
)
def test_thermal_time_is_found_under_each_drivers_field_numbers(sample, driver, reason):
    _, daemon = sample({**hardware.H100, "driver": driver, "reasons": hardware.SW_THERMAL})
    eventually(lambda: daemon.scrape().get("mfud_device_throttled_seconds_total", reason=reason))
    counted = daemon.scrape().all("mfud_device_throttled_seconds_total")
    assert [series.labels["reason"] for series in counted if series.value] == [reason]


def test_a_missing_or_unsupported_call_removes_only_its_own_metric(sample, serve, tmp_path):
    whole = device_metrics(sample()[1].until("mfud_device_ofu_ratio"))
    (tmp_path / "old").mkdir()
    old = Nvml(tmp_path / "old", without=["nvmlDeviceGetTotalEnergyConsumption", "nvmlEventSetWait_v2"])
    old.fail(hardware.NOT_SUPPORTED, "nvmlDeviceGetTemperature")
    old.fail(hardware.UNKNOWN, "nvmlDeviceGetEnforcedPowerLimit")
    scrape = serve("--sample-every", "200ms", env=old.env).until("mfud_device_ofu_ratio")
    gone = ["energy_joules_total", "xid_events_total", "temperature_celsius", "power_limit_watts"]
    assert whole - device_metrics(scrape) == {f"mfud_device_{name}" for name in gone}
    assert scrape.get("mfud_source_up", source="nvml") == 1


def test_gpm_can_vanish_and_return(sample):
    nvml, daemon = sample()
    daemon.until("mfud_device_ofu_ratio")
    nvml.fail(hardware.NO_PERMISSION, "nvmlGpmSampleGet")
    eventually(lambda: daemon.scrape().get("mfud_device_ofu_ratio") is None)
    assert daemon.scrape().get("mfud_device_power_watts") == 690
    nvml.fail(None, "nvmlGpmSampleGet")
    assert daemon.until("mfud_device_ofu_ratio").get("mfud_device_ofu_ratio") == approx(0.5)


def test_a_period_too_short_for_gpm_still_gives_ofu(sample):
    _, daemon = sample(every="20ms")
    near(daemon, "mfud_device_ofu_ratio", 0.5)


def test_every_xid_is_counted_also_a_repeated_one(sample):
    nvml, daemon = sample(gpus=2)
    daemon.until("mfud_device_xid_events_total", 0, device=1)
    nvml.set(1, xids="31 31 48")
    scrape = daemon.until("mfud_device_xid_events_total", 3, device=1)
    counts = {(s.labels["device"], s.labels["xid"]): s.value for s in scrape.all("mfud_device_xid_errors_total")}
    assert counts == {("1", "31"): 2, ("1", "48"): 1}
    daemon.until_logged("Xid 48")


def test_gpus_of_other_containers_are_left_out_quietly(serve, tmp_path):
    nvml = Nvml(tmp_path, gpus=3)
    nvml.fail(hardware.NO_PERMISSION, gpu=0)
    scrape = serve(env=nvml.env).until("mfud_source_up", 1, source="nvml")
    assert [series.labels["device"] for series in scrape.all("mfud_device_up")] == ["1", "2"]


def test_a_lost_gpu_is_withdrawn_and_the_others_go_on(sample):
    nvml, daemon = sample(gpus=8)
    daemon.until("mfud_device_power_watts", device=5)
    nvml.set(5, xids="79", fail=hardware.GPU_IS_LOST)
    daemon.until("mfud_device_xid_errors_total", 1, device=5, xid=79)
    scrape = daemon.until("mfud_device_up", 0, device=5)
    assert scrape.get("mfud_source_up", source="nvml") == 0
    assert [series.labels["device"] for series in scrape.all("mfud_device_power_watts")] == list("0123467")
    daemon.until_logged("GPU 5 does not answer")
    nvml.fail(None, gpu=5)
    assert daemon.until("mfud_source_up", 1, source="nvml").get("mfud_device_power_watts", device=5) == 690


@pytest.mark.parametrize("code", [hardware.GPU_IS_LOST, hardware.UNKNOWN, hardware.DRIVER_NOT_LOADED])
def test_a_lost_driver_shows_no_old_values_and_is_loaded_again(sample, code):
    nvml, daemon = sample(gpus=2)
    daemon.until("mfud_device_power_watts", 690)
    nvml.set(1, xids="119")
    daemon.until("mfud_device_xid_events_total", 1)
    nvml.fail(code)
    daemon.until("mfud_source_up", 0, source="nvml")
    eventually(lambda: not daemon.scrape().all("mfud_device_power_watts"))

    # It comes back without its first GPU, so the second has the index 0.
    nvml.set(gpus=1, uuid_shift=1, power_mw=100_000, fail=None)
    scrape = daemon.until("mfud_device_power_watts", 100, device=0, uuid=gpu_uuid(1))
    assert {s.labels["uuid"]: s.value for s in scrape.all("mfud_device_up")} == {gpu_uuid(0): 0, gpu_uuid(1): 1}
    assert scrape.get("mfud_device_xid_errors_total", uuid=gpu_uuid(1), xid=119) == 1


def test_without_a_driver_ranks_are_served_and_a_late_one_is_found(sample):
    nvml, daemon = sample(installed=False)
    daemon.rank().steady(range(11))
    scrape = daemon.until("mfud_mfu_ratio")
    assert scrape.get("mfud_source_up", source="nvml") == 0
    assert not device_metrics(scrape)
    daemon.until("mfud_source_absent", int(not Path("/dev/nvidiactl").exists()), source="nvml")

    nvml.fail(hardware.DRIVER_NOT_LOADED)
    nvml.install()
    daemon.until_logged("cannot reach the NVIDIA kernel driver")
    assert daemon.scrape().get("mfud_source_absent", source="nvml") == 0
    nvml.fail(None)
    assert daemon.until("mfud_source_up", 1, source="nvml").get("mfud_device_power_watts") == 690


def test_a_hung_call_withdraws_the_readings_and_delays_nothing(sample):
    nvml, daemon = sample()
    daemon.until("mfud_device_power_watts")
    nvml.hang("nvmlDeviceGetPowerUsage")
    # The call never returns, so any answer at all is one that did not wait for it.
    assert not device_metrics(daemon.until("mfud_source_up", 0, source="nvml"))
    daemon.rank().steady(range(11))
    daemon.until("mfud_mfu_ratio")
    daemon.until_logged("no answer for more than 1s")

    nvml.hang("nvmlDeviceGetPowerUsage", False)
    daemon.until("mfud_device_ofu_ratio")


@pytest.mark.parametrize("call", ["nvmlInit_v2", "nvmlDeviceGetUtilizationRates"])
def test_sigterm_ends_a_daemon_whose_driver_hangs(serve, tmp_path, call):
    nvml = Nvml(tmp_path)
    nvml.hang(call)
    daemon = serve("--sample-every", "200ms", env=nvml.env)
    daemon.until_logged("no answer")
    assert daemon.stop() == 0


def test_the_double_is_not_in_the_binary():
    assert b"NVML_DOUBLE_STATE" not in BINARY.read_bytes()
