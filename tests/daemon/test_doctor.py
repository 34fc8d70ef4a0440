import json
import socket
import tempfile

import pytest

from support import hardware
from support.hardware import A100, H100, NeuronMonitor, Nvml, neuron_report
from support.process import eventually, free_port, mfud


@pytest.fixture
def doctor():
    """Returns the exit status, and the findings by check. It looks at a socket and a port of the test's own."""
    with tempfile.TemporaryDirectory() as folder:

        def run(*flags, path=f"{folder}/run/mfud.sock", listen="127.0.0.1:0", env=None):
            flags = ["--socket", path, "--listen", listen, "--sample-every", "200ms", *flags]
            done = mfud(
                "doctor", "--json", *flags, env={"KUBERNETES_SERVICE_HOST": "", **(env or {})}, check=False, timeout=60
            )
            return done.returncode, {finding["check"]: finding for finding in json.loads(done.stdout)["findings"]}

        yield run


def test_a_healthy_node_in_words(tmp_path, daemon):
    text = mfud("doctor", "--socket", daemon.socket, "--listen", daemon.address, env=Nvml(tmp_path, gpus=8).env).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {
        "ok nvml NVIDIA driver 580.178.04",
        "ok devices 8 x NVIDIA H100 80GB HBM3",
        "ok peak H100 SXM, dense TFLOP/s: fp32 67, tf32 494.7, bf16 989.4, fp16 989.4, fp8 1978.9",
        "ok ofu GPM gives tensor activity",
        f"ok socket {daemon.socket}: a daemon is listening",
        "- wandb off; --wandb-project turns it on",
    } <= set(lines)
    assert f"metrics {daemon.address}: a daemon serves /metrics" in " ".join(lines)
    assert daemon.scrape().sum("mfud_rejected_messages_total") == 0


@pytest.mark.parametrize(
    ("variable", "fix"),
    [
        ("KUBERNETES_SERVICE_HOST", "runtimeClassName: nvidia"),
        ("APPTAINER_CONTAINER", "--nv"),
        ("ENROOT_PID", "compute,utility"),
    ],
)
def test_the_fix_for_unseen_gpus_fits_the_container(doctor, tmp_path, variable, fix):
    status, found = doctor(env={**Nvml(tmp_path, gpus=0).env, variable: "1"})
    assert (status, found["nvml"]["status"]) == (1, "failed")
    assert fix in found["nvml"]["advice"]


@pytest.mark.parametrize(
    ("state", "cause", "fix"),
    [
        ({"fail": hardware.VERSION_MISMATCH}, "differ in version", "Reboot"),
        ({"fail": hardware.DRIVER_NOT_LOADED}, "cannot reach", "stub"),
        ({"0.fail": hardware.NO_PERMISSION}, "may not use", "/dev/nvidia*"),
        ({"0.fail": hardware.GPU_IS_LOST}, "GPU 0 does not answer", "dmesg"),
        ({"hang.nvmlDeviceGetName": 1}, "no answer", "hangs"),
    ],
)
def test_a_broken_driver_is_explained(doctor, tmp_path, state, cause, fix):
    status, found = doctor(env=Nvml(tmp_path, {**H100, **state}).env)
    assert status == 1
    assert cause in found["nvml"]["found"]
    assert fix in found["nvml"]["advice"]


@pytest.mark.parametrize(
    ("model", "check", "advice"),
    [
        (A100, "ofu", "Hopper and newer"),
        ({**H100, "mig": 1}, "peak", "MIG slice"),
        ({**H100, "name": "NVIDIA X1"}, "peak", "[[peaks]]"),
        ({**H100, "name": "NVIDIA X1"}, "ofu", "ofu_clock_mhz"),
        ({**H100, "remap_pending": 1}, "memory", "Reset the GPU"),
    ],
)
def test_what_a_gpu_lacks_is_no_failure(doctor, tmp_path, model, check, advice):
    status, found = doctor(env=Nvml(tmp_path, model).env)
    assert status == 0
    assert advice in found[check]["advice"]


def test_neuron_cores_and_a_disk(doctor, tmp_path):
    monitor = NeuronMonitor(tmp_path, neuron_report("trn2-lnc2"))
    env = {"NEURON_COMPILE_CACHE_URL": str(tmp_path)}
    status, found = doctor("--neuron-monitor", monitor.program, env=env)
    assert status == 0
    assert found["devices"]["found"] == "4 x Trainium2 core LNC=2"
    assert "bf16 166.75" in found["peak"]["found"]
    assert found["disk"]["found"].startswith(str(tmp_path))
    eventually(lambda: not monitor.running())

    monitor.play(mode="die")
    status, found = doctor("--neuron-monitor", monitor.program, env={"KUBERNETES_SERVICE_HOST": "1"})
    assert status == 1
    assert "permission denied" in found["neuron"]["found"]
    assert "privileged" in found["neuron"]["advice"]
    assert "loopback" in found["metrics"]["advice"]


def test_a_socket_or_port_that_cannot_be_used(doctor, tmp_path):
    assert "too long" in doctor(path="/tmp/" + "x" * 200)[1]["socket"]["found"]
    (tmp_path / "file").touch()
    assert "not a socket" in doctor(path=tmp_path / "file")[1]["socket"]["found"]
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        status, found = doctor(listen=f"127.0.0.1:{other.getsockname()[1]}")
    assert (status, found["metrics"]["advice"]) == (1, "Give another --listen.")


def test_a_running_daemon_tells_of_its_failing_sink(doctor, serve):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}", "OTEL_METRIC_EXPORT_INTERVAL": "100"}
    assert doctor(env=env)[1]["otlp"]["found"].startswith("configured")
    daemon = serve(env=env)
    daemon.until("mfud_sink_up", 0, sink="otlp")
    status, found = doctor(path=daemon.socket, listen=daemon.address)
    assert (status, found["otlp"]["found"]) == (1, "the latest export failed")


def test_sinks_that_cannot_start_are_named_and_a_key_is_never_shown(doctor, tmp_path):
    env = {"HOME": str(tmp_path), "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    (tmp_path / "file").touch()
    status, found = doctor("--wandb-project", "p", "--journal", tmp_path / "file/journal", env=env)
    assert status == 1
    assert "WANDB_API_KEY" in found["wandb"]["found"]
    assert "cannot write" in found["journal"]["found"]

    key = "0123456789" * 4
    status, found = doctor("--wandb-project", "p", "--journal", tmp_path / "new", env={**env, "WANDB_API_KEY": key})
    assert (status, found["wandb"]["status"], found["journal"]["status"]) == (0, "ok", "ok")
    assert key not in json.dumps(found)
    assert not (tmp_path / "new").exists()
