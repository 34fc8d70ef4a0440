"""What mfud reads from AMD GPUs. Their sysfs is a folder that the test writes; the daemon is real."""

import json
import shutil
import time

import pytest
from pytest import approx

from support.hardware import GIB, Nvml, Sysfs
from support.process import eventually, mfud

FIRST, SECOND = "0000:05:00.0", "0000:c6:00.0"


@pytest.fixture
def sysfs(tmp_path):
    return Sysfs(tmp_path)


@pytest.fixture
def start(serve, sysfs):
    return lambda **env: serve("--sample-every", "100ms", "--sysfs", sysfs.root, env=env)


def figures(scrape, address):
    samples = [sample for sample in scrape.samples if sample.labels.get("uuid") == address]
    return {sample.name.removeprefix("mfud_device_"): sample.value for sample in samples}


def test_an_mi300x_gives_its_figures_in_base_units_and_no_ofu(sysfs, start):
    sysfs.amd_gpu(9, FIRST)
    sysfs.amd_gpu(1, SECOND)
    sysfs.write("class/drm/card2/device", {"uevent": "MODALIAS=platform:amdgpu_xcp_0"})
    sysfs.write("class/drm/card0/device", {"uevent": "DRIVER=ast\nPCI_ID=1A03:2000\nPCI_SLOT_NAME=0000:02:00.0"})
    sysfs.write("module/amdgpu", {"version": "6.12.12"})
    scrape = start().until("mfud_source_up", 1, source="amdgpu")
    assert [(info.labels["device"], info.labels["uuid"]) for info in scrape.all("mfud_device_info")] == [
        ("0", FIRST),
        ("1", SECOND),
    ]
    assert scrape.get("mfud_device_info", device=0, device_name="AMD Instinct MI300X", vendor="amd", driver="6.12.12")
    assert figures(scrape, FIRST) == {
        "info": 1,
        "up": 1,
        "utilization_ratio": 0.97,
        "memory_used_bytes": 144 * GIB,
        "memory_free_bytes": 48 * GIB,
        "memory_total_bytes": 192 * GIB,
        "memory_used_ratio": 0.75,
        "power_watts": 700,
        "power_limit_watts": 750,
        "temperature_celsius": 71,
        "memory_temperature_celsius": 58,
        "clock_hertz": 1.9e9,
        "memory_clock_hertz": 1.3e9,
    }


def test_what_a_gpu_does_not_tell_is_absent_and_a_sleeping_one_is_not_asked(sysfs, start):
    sysfs.amd_gpu(0, FIRST, changes={"gpu_busy_percent": 65535, "hwmon/hwmon4/power1_input": None})
    sysfs.amd_gpu(1, SECOND, changes={"power/runtime_status": "suspended"})
    scrape = start().until("mfud_source_up", 1, source="amdgpu")
    assert not figures(scrape, FIRST).keys() & {"utilization_ratio", "power_watts"}
    assert figures(scrape, FIRST)["temperature_celsius"] == 71
    assert {name for name in figures(scrape, SECOND) if not name.endswith(("bytes", "ratio"))} == {"info", "up"}


def test_a_rank_is_joined_by_pci_address(sysfs, start):
    sysfs.amd_gpu(0, FIRST)
    sysfs.amd_gpu(1, SECOND, "75B0", {"hwmon/hwmon4/power1_input": 400_000_000, "mem_info_vram_total": 288 * GIB})
    daemon = start()
    daemon.until("mfud_source_up", 1, source="amdgpu")
    rank = daemon.rank(device={"uuid": SECOND}, flops_per_token=1150e12 / 8000, replies=True)
    rank.steady(range(2))
    for step in range(10, 600, 10):
        time.sleep(0.3)
        rank.steady([step])
        if (window := rank.reply())["joules_per_token"]:
            break
    assert (window["mfu"], window["joules_per_token"], window["ofu"]) == (approx(0.5), approx(400 / 8000), None)
    assert daemon.scrape().get("mfud_rank_info", device=1, uuid=SECOND) == 1


@pytest.mark.parametrize(
    ("pci_id", "changes"),
    [
        ("74A1", {"current_compute_partition": "CPX"}),
        ("74B5", {"current_compute_partition": None, "mem_info_vram_total": 24 * GIB}),
    ],
)
def test_a_partitioned_gpu_gives_no_rank_its_peak(sysfs, start, pci_id, changes):
    sysfs.amd_gpu(0, FIRST, pci_id, changes)
    daemon = start()
    daemon.until("mfud_source_up", 1, source="amdgpu")
    for run, device in {"unnamed": None, "joined": {"uuid": FIRST}}.items():
        daemon.rank(run=run, device=device).steady(range(11))
        assert not daemon.until("mfud_mfu_unavailable", 1, run=run, reason="unknown_device").all("mfud_mfu_ratio")


def test_a_driver_may_come_late_and_a_gpu_may_go_and_return(sysfs, start):
    daemon = start()
    eventually(lambda: not daemon.scrape().all("mfud_source_up", source="amdgpu"))
    sysfs.amd_gpu(0, FIRST)
    sysfs.amd_gpu(1, SECOND)
    daemon.until("mfud_device_up", 1, uuid=SECOND)
    shutil.rmtree(sysfs.root / "class/drm/card0")
    scrape = daemon.until("mfud_device_up", 0, uuid=FIRST)
    assert (figures(scrape, FIRST), scrape.get("mfud_source_up", source="amdgpu")) == ({"info": 1, "up": 0}, 0)
    sysfs.amd_gpu(2, FIRST)
    daemon.until("mfud_device_up", 1, device=0, uuid=FIRST)


def test_a_gpu_that_only_drives_a_screen_is_left_out(sysfs, tmp_path):
    def detected(**env):
        listing = json.loads(mfud("devices", "--json", env={**sysfs.env, **env}).stdout)
        return [kind["name"] for kind in listing["detected"]]

    sysfs.amd_gpu(0, FIRST, "164E", {"hwmon/hwmon4/freq2_input": None})
    sysfs.amd_gpu(1, SECOND, "744C")
    assert detected(**Nvml(tmp_path, installed=False).env) == ["AMD GPU 744C"]
    sysfs.write("bus/pci/drivers/nvidia", {"bind": ""})
    assert detected(**Nvml(tmp_path).env) == ["NVIDIA H100 80GB HBM3"]


def test_the_doctor_explains_partitions_and_the_lack_of_ofu(sysfs, daemon):
    sysfs.amd_gpu(0, FIRST, changes={"current_compute_partition": "DPX"})
    text = mfud("doctor", "--socket", daemon.socket, "--listen", daemon.address, env=sysfs.env).stdout
    for words in (
        "ok amdgpu",
        "1 x AMD Instinct MI300X partitioned",
        "share of the compute units",
        "only to a profiler",
    ):
        assert words in " ".join(text.split())
