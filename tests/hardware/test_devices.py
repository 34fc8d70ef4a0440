import json

import pytest

from support.hardware import A100, NeuronMonitor, Nvml, neuron_report
from support.process import mfud


def peaks(name, *flags, **options):
    [device] = json.loads(mfud("devices", name, "--json", *flags, **options).stdout)["devices"]
    return device["peak_tflops"]


def test_peaks_are_dense_and_neuron_ones_are_per_logical_core():
    assert peaks("NVIDIA H100 80GB HBM3") == {"fp32": 67, "tf32": 494.7, "bf16": 989.4, "fp16": 989.4, "fp8": 1978.9}
    assert peaks("mi300x")["bf16"] == 1307.4
    assert [peaks(name)["bf16"] for name in ("trn1", "trn2-lnc1", "trn2-lnc2")] == [190 / 2, 667 / 8, 667 / 4]


@pytest.mark.torch
def test_tpus_have_the_names_and_peaks_that_jax_gives_them():
    from jax._src.pallas.mosaic import tpu_info

    # A device is a whole chip of two cores on v4 and v5p, and one core on the others.
    for kind, cores in {"TPU v4": 2, "TPU v5 lite": 1, "TPU v5": 2, "TPU v6 lite": 1, "TPU7x": 1}.items():
        core = tpu_info.get_tpu_info_for_chip(tpu_info.chip_version_from_device_kind(kind), 1)
        assert peaks(kind)["bf16"] == pytest.approx(cores * core.bf16_ops_per_second / 1e12, rel=0.005)


def test_one_device_is_shown_with_its_source_and_what_is_unpublished():
    lines = [" ".join(line.split()) for line in mfud("devices", "a100").stdout.splitlines()]
    assert {"A100 SXM", "bf16 312 TFLOP/s, dense", "fp8 no published figure", "Confidence high"} <= set(lines)
    assert any(line.startswith("Source Lightning") for line in lines)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("h100", "H100 SXM, H100 PCIe, H100 NVL"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "MIG slice"),
        ("tpu", "TPU v4, TPU v5e"),
        ("AMD Instinct MI300X partitioned", "its share"),
        ("acme", "[[peaks]]"),
    ],
)
def test_an_unknown_name_is_an_error_with_a_way_out(name, hint):
    done = mfud("devices", name, check=False)
    assert done.returncode != 0
    assert hint in done.stderr


def test_the_list_says_what_this_node_has(tmp_path):
    nvml = Nvml(tmp_path, A100, gpus=3)
    nvml.set(2, mig=1)
    monitor = NeuronMonitor(tmp_path, neuron_report("trn2-lnc2"))
    listing = json.loads(mfud("devices", "--json", "--neuron-monitor", monitor.program, env=nvml.env).stdout)
    assert {device["vendor"] for device in listing["devices"]} == {"nvidia", "amd", "aws", "google", "intel"}
    assert [(kind["name"], kind["count"], kind["known_as"]) for kind in listing["detected"]] == [
        ("NVIDIA A100-SXM4-80GB", 2, "A100 SXM"),
        ("NVIDIA A100-SXM4-80GB MIG", 1, None),
        ("Trainium2 core LNC=2", 4, "Trainium2 core LNC=2"),
    ]
    text = mfud("devices", env=nvml.env).stdout
    assert "H100 PCIe nvidia 51.2 378 756 756 1513 - high" in " ".join(text.split())
    assert "Detected here: 2 x NVIDIA A100-SXM4-80GB, listed as A100 SXM" in text


def test_a_device_of_the_config_file_serves_the_commands_and_the_daemon(tmp_path, serve):
    config = tmp_path / "mfud.toml"
    config.write_text('[[peaks]]\nname = "Acme X1"\naliases = ["x1"]\npeak_tflops = { bf16 = 800 }\n')
    assert peaks("x1", "--config", config) == peaks("acme-x1", env={"MFUD_CONFIG": str(config)}) == {"bf16": 800}
    daemon = serve("--config", config)
    daemon.rank(device={"name": "Acme X1"}).steady(range(11))
    assert daemon.until("mfud_mfu_ratio").get("mfud_mfu_ratio") == pytest.approx(0.5)

    config.write_text('[[peaks]]\nname = "Acme X1"\npeak_tflops = { bf16 = 800e12 }\n')
    assert "peak_tflops.bf16" in mfud("devices", "--config", config, check=False).stderr


def test_the_list_does_not_wait_for_a_hung_driver(tmp_path):
    nvml = Nvml(tmp_path)
    nvml.hang("nvmlInit_v2")
    assert "Detected here: none" in mfud("devices", env=nvml.env, timeout=60).stdout
