"""Which device the client says it is on. GPUs are a double of NVML here; tests/gpu/client_check.py has a real one."""

import pytest
from training.wire import python

from support.hardware import A100, H100, Nvml, gpu_uuid

pytest_plugins = ["training.fixtures"]
CPU = {"name": "cpu"}


def h100(index):
    return {"name": H100["name"], "uuid": gpu_uuid(index)}


@pytest.fixture
def node(tmp_path):
    return Nvml(tmp_path, gpus=4)


@pytest.fixture
def device(recorder):
    def reported(declared=None, **env):
        python(f"import mfud; mfud.Tracker(device={declared!r})", flags=["-S"], MFUD_SOCKET=recorder.path, **env)
        return recorder.messages()[0]["device"]

    return reported


@pytest.mark.parametrize(
    ("visible", "local_rank", "expected"),
    [
        (None, 2, h100(2)),
        ("3,1", 1, h100(1)),
        ("3", 1, h100(3)),  # a launcher that gives each rank its own list
        (f"{gpu_uuid(2)},{gpu_uuid(0)}", 0, h100(2)),
        ("1,9,2", None, h100(1)),  # an invalid entry ends the list
        ("MIG-1234", 0, {"name": "MIG instance", "uuid": "MIG-1234"}),
        (None, None, {}),
        ("0,1", 2, {}),
        ("", 0, CPU),
        ("-1", 0, CPU),
    ],
)
def test_the_gpu_follows_from_visible_devices_and_local_rank(device, node, visible, local_rank, expected):
    env = {"CUDA_VISIBLE_DEVICES": visible, "LOCAL_RANK": local_rank}
    assert device(**node.env, **{name: value for name, value in env.items() if value is not None}) == expected


def test_among_unequal_gpus_an_index_means_nothing_unless_cuda_goes_by_bus(device, node):
    node.set(gpu=1, name=A100["name"])
    assert device(**node.env, LOCAL_RANK=1) == {}
    assert device(**node.env, LOCAL_RANK=1, CUDA_DEVICE_ORDER="PCI_BUS_ID")["name"] == A100["name"]


def test_a_gpu_cut_into_instances_does_not_go_by_its_own_name(device, node):
    node.set(mig=1)
    assert device(**node.env, LOCAL_RANK=0) == {"name": "MIG instance"}


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("cuda:3", h100(3)),
        ("cuda", h100(1)),
        ("cpu", CPU),
        ("h100-pcie", {**h100(1), "name": "h100-pcie"}),
        ({"peak_tflops": 500}, {**h100(1), "peak_tflops": 500}),
        ({"uuid": "GPU-1"}, {"uuid": "GPU-1"}),
    ],
)
def test_what_the_script_declares_wins(device, node, declared, expected):
    assert device(declared, **node.env, LOCAL_RANK=1) == expected


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"NEURON_RT_VISIBLE_CORES": "4-7"}, {"index": 4, "count": 4}),
        ({"NEURON_RT_VISIBLE_CORES": "5", "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 8}, {"index": 5, "count": 1}),
        ({"NEURON_RT_VISIBLE_CORES": "2,4-6", "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}, {"index": 4, "count": 1}),
        ({"PJRT_DEVICE": "NEURON", "LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 32}, {"index": 3, "count": 1}),
        ({"NEURON_RT_NUM_CORES": 2}, {"count": 2}),
    ],
)
def test_a_neuron_rank_names_its_logical_cores(device, env, expected):
    assert device(**env) == expected


@pytest.mark.torch
@pytest.mark.parametrize("framework", ["import torch", "import jax.numpy; jax.numpy.ones(1)"])
def test_a_run_on_the_cpu_does_not_get_the_peak_of_a_gpu_beside_it(serve, node, framework):
    script = f"""
import mfud
tracker = mfud.Tracker(flops_per_token=1e9, warmup_steps=0)
{framework}
for _ in range(10):
    tracker.add(tokens=8)
    tracker.step()
"""
    daemon = serve(env=node.env)
    python(script, **node.env, LOCAL_RANK=0, JAX_PLATFORMS="cpu", MFUD_SOCKET=daemon.socket)
    scrape = daemon.until("mfud_rank_state", 1, state="finished")
    assert scrape.get("mfud_mfu_unavailable", reason="unknown_device") == 1
    assert (scrape.sum("mfud_peak_flops_total"), scrape.get("mfud_tokens_total")) == (0, 80)


def test_a_rank_gets_the_peak_of_its_own_card(daemon, node):
    node.set(gpu=1, name=A100["name"])
    script = "import mfud; t = mfud.Tracker(flops_per_token=1e3, warmup_steps=0); t.add(tokens=8); t.step()"
    python(script, **node.env, CUDA_VISIBLE_DEVICES=gpu_uuid(1), MFUD_SOCKET=daemon.socket)
    scrape = daemon.until("mfud_rank_state", 1, state="finished")
    seconds = scrape.get("mfud_time_seconds_total", phase="train")
    assert scrape.get("mfud_peak_flops_total") / seconds == pytest.approx(312e12)
    assert scrape.get("mfud_rank_info", uuid=gpu_uuid(1)) == 1
