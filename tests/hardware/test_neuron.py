"""Neuron devices. neuron-monitor is always a program that replays reports; the daemon is real."""

import copy
import json
import random
import signal
import subprocess
from pathlib import Path

import pytest
from pytest import approx

from support.hardware import GIB, NEURON_DATA, NeuronMonitor, Nvml, neuron_captures, neuron_report
from support.process import eventually
from support.prometheus import promtool


@pytest.fixture
def env(tmp_path):
    """No GPUs, and a place for the config file that a killed daemon leaves behind."""
    return {**Nvml(tmp_path, installed=False).env, "TMPDIR": tmp_path}


@pytest.fixture
def replay(serve, tmp_path, env):
    def start(*reports, **options):
        monitor = NeuronMonitor(tmp_path, *reports, **options)
        return monitor, serve("--neuron-monitor", monitor.program, "--sample-every", "500ms", env=env)

    return start


def by_core(scrape, name, **labels):
    return {int(series.labels["device"]): series.value for series in scrape.all(f"mfud_device_{name}", **labels)}


def process(cores, core, utilization, flops, tensors, models=0, per_chip=8):
    """A runtime that uses one of `cores` logical cores, and lists them all."""
    runtime = neuron_report("inf2-2026")["neuron_runtime_data"][0]
    counters = {str(i): {"neuroncore_utilization": 0, "effective_flops": 0} for i in range(cores)}
    counters[str(core)] = {"neuroncore_utilization": utilization, "effective_flops": flops}
    runtime["report"]["neuroncore_counters"]["neuroncores_in_use"] = counters
    memory = runtime["report"]["memory_used"]
    usage = {str(i): {"tensors": tensors * (i == core), "model_code": 0} for i in range(cores)}
    memory["neuron_runtime_used_bytes"] = {
        "neuron_device": tensors,
        "usage_breakdown": {"neuroncore_memory_usage": usage},
    }
    place = {"neuron_device_index": core // per_chip, "neuroncore_index": core % per_chip}
    memory["loaded_models"] = [{"name": "/home/someone/" + "x" * 400, "subgraphs": {"sg_00": place}}] * models
    return runtime


def trn2_lnc1(chips, *processes):
    report = neuron_report("trn2-lnc2")
    report["neuron_hardware_info"].update(
        neuron_device_count=chips, neuroncore_per_device_count=8, logical_neuroncore_config=1
    )
    return {**report, "neuron_runtime_data": list(processes)}


@pytest.mark.parametrize("path", [*sorted(NEURON_DATA.glob("*.jsonl")), *neuron_captures()], ids=lambda path: path.stem)
def test_each_capture_adds_up_as_its_json_says(replay, path):
    reports = [json.loads(line) for line in path.read_text().splitlines()]
    _, daemon = replay(path.read_bytes(), mode="once")
    runtimes = [runtime["report"] for report in reports for runtime in report["neuron_runtime_data"]]
    completed = sum(runtime["execution_stats"]["execution_summary"]["completed"] for runtime in runtimes)
    scrape = daemon.until("mfud_neuron_executions_total", completed, outcome="completed")

    last = [runtime["report"] for runtime in reports[-1]["neuron_runtime_data"]]
    busy = {}
    for runtime in last:
        for core, counters in runtime["neuroncore_counters"]["neuroncores_in_use"].items():
            busy[int(core)] = busy.get(int(core), 0) + counters["neuroncore_utilization"] / 100
    assert by_core(scrape, "utilization_ratio") == approx(busy)
    used = sum(runtime["memory_used"]["neuron_runtime_used_bytes"]["neuron_device"] for runtime in last)
    assert scrape.sum("mfud_device_memory_used_bytes") == approx(used, rel=1e-6)
    assert scrape.sum("mfud_device_loaded_models") == sum(
        len(runtime["memory_used"]["loaded_models"]) for runtime in last
    )
    assert scrape.get("mfud_source_up", source="neuron") == 1
    if path.name.startswith("trn1"):
        assert set(by_core(scrape, "memory_total_bytes").values()) == {16 * GIB}
        assert {series.labels["device_name"] for series in scrape.all("mfud_device_info")} == {"Trainium1 core"}
        assert not scrape.all("mfud_device_ofu_ratio"), "these have no FLOP rate, or one over a few milliseconds"

    labels = {value for series in scrape.samples for value in series.labels.values()}
    pids = {str(runtime["pid"]) for report in reports for runtime in report["neuron_runtime_data"]}
    assert not labels & pids
    assert not [value for value in labels if "/" in value or value.startswith(("i-", "ami-", "subnet-"))]
    subprocess.run([promtool(), "check", "metrics"], input=scrape.text, text=True, check=True)


def test_inferentia2(replay):
    report = neuron_report("inf2-2026")
    report["system_data"]["neuron_hw_counters"]["neuron_devices"][0].update(mem_ecc_corrected=2, sram_ecc_uncorrected=1)
    report["neuron_runtime_data"][0]["report"]["execution_stats"]["error_summary"].update(numerical=4, generic=23000)
    monitor, daemon = replay(report, report, mode="once")
    scrape = daemon.until("mfud_neuron_executions_total", 20, outcome="completed")
    assert by_core(scrape, "flops_per_second") == {0: 45e12, 1: 0}
    assert by_core(scrape, "ofu_ratio") == approx({0: 45 / 95, 1: 0})
    assert by_core(scrape, "memory_category_bytes", category="tensors") == {0: 8e9, 1: 0}
    assert by_core(scrape, "memory_category_bytes", category="other") == {0: 10e6, 1: 0}
    assert by_core(scrape, "memory_used_ratio") == approx({0: 9_310_100_000 / (16 * GIB), 1: 0})
    assert (
        scrape.sum("mfud_neuron_execution_errors_total")
        == scrape.get("mfud_neuron_execution_errors_total", kind="numerical")
        == 8
    )
    assert scrape.get("mfud_neuron_execution_latency_seconds", scope="device", percentile=99) == 0.405
    assert scrape.get("mfud_neuron_ecc_errors_total", chip=0, memory="hbm", kind="corrected") == 4
    assert scrape.get("mfud_neuron_ecc_errors_total", chip=0, memory="sram", kind="uncorrected") == 2
    assert not scrape.all("mfud_device_power_watts") + scrape.all("mfud_device_temperature_celsius")

    [start] = monitor.starts
    assert start["config"]["period"] == "1s", "anything but whole seconds silently becomes 5 s"


def test_trainium2_at_lnc_2_and_a_rank_on_one_of_its_cores(replay):
    _, daemon = replay(neuron_report("trn2-lnc2"))
    scrape = daemon.until("mfud_device_ofu_ratio")
    assert by_core(scrape, "ofu_ratio") == approx({0: 79 / (667 / 4), 1: 0, 2: 0, 3: 0})
    assert by_core(scrape, "memory_total_bytes") == dict.fromkeys(range(4), 24 * GIB)
    daemon.rank(device={"index": 2}, flops_per_token=5e9).steady(range(11))
    scrape = daemon.until("mfud_mfu_ratio")
    assert scrape.get("mfud_mfu_ratio") == approx(40 / (667 / 4))
    assert scrape.get("mfud_rank_info", device=2) == 1


def test_at_lnc_1_two_cores_share_a_bank(replay):
    _, daemon = replay(trn2_lnc1(1, process(8, 2, 90, 40e12, 14 * GIB), process(8, 3, 50, 20e12, 9 * GIB)))
    scrape = daemon.until("mfud_device_ofu_ratio")
    idle = dict.fromkeys(range(8), 0)
    assert by_core(scrape, "ofu_ratio") == approx({**idle, 2: 40 / (667 / 8), 3: 20 / (667 / 8)})
    assert by_core(scrape, "memory_used_bytes") == {**idle, 2: 14 * GIB, 3: 9 * GIB}
    assert by_core(scrape, "memory_free_bytes") == {**dict.fromkeys(range(8), 24 * GIB), 2: GIB, 3: GIB}
    assert by_core(scrape, "memory_used_ratio") == approx({**idle, 2: 23 / 24, 3: 23 / 24})


def test_128_processes_in_one_line_of_several_megabytes(replay):
    report = trn2_lnc1(16, *(process(128, core, core / 2, 1e12, GIB, models=30) for core in range(128)))
    assert len(json.dumps(report)) > 3e6
    _, daemon = replay(report, mode="once")
    scrape = daemon.until("mfud_device_utilization_ratio")
    assert by_core(scrape, "utilization_ratio") == approx({core: core / 200 for core in range(128)})
    assert by_core(scrape, "loaded_models") == dict.fromkeys(range(128), 30)


def test_effective_flops_win_and_a_rate_over_milliseconds_is_left_out(replay):
    report = neuron_report("trn2-lnc2")
    counters = report["neuron_runtime_data"][0]["report"]["neuroncore_counters"]
    counters["neuroncores_in_use"]["0"]["effective_flops"] = 60e12
    monitor, daemon = replay(report)
    daemon.until("mfud_device_flops_per_second", 60e12, device=0)
    counters["period"] = 0.004
    monitor.play(report)
    eventually(lambda: not daemon.scrape().all("mfud_device_flops_per_second"))


def test_zeros_in_a_failed_block_are_not_measurements(replay):
    healthy, failed_groups, failed_whole = (process(8, core, 70, 30e12, GIB) for core in (0, 2, 4))
    for group in failed_groups["report"].values():
        group["error"] = "timed out"
    failed_whole.update(error="no such process", report=None)
    _, daemon = replay(trn2_lnc1(1, healthy, failed_groups, failed_whole), mode="once")
    scrape = daemon.until("mfud_device_up")
    assert by_core(scrape, "utilization_ratio") == {0: 0.7}
    assert by_core(scrape, "memory_used_bytes") == {0: GIB}
    assert scrape.get("mfud_neuron_executions_total", outcome="completed") == 10


def test_an_unknown_chip_has_activity_and_no_ofu(replay):
    report = neuron_report("trn2-lnc2")
    report["neuron_hardware_info"]["neuron_device_type"] = "trainium9"
    report["instance_info"]["instance_type"] = "trn9.large"
    scrape = replay(report)[1].until("mfud_device_flops_per_second", 79e12)
    assert not scrape.all("mfud_device_ofu_ratio") + scrape.all("mfud_device_memory_total_bytes")


def mutations(report, count):
    """Copies of a report, each with one value anywhere in it replaced by something odd."""
    rng = random.Random(4)
    for _ in range(count):
        node = mutant = copy.deepcopy(report)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], (dict, list)) or not node[key] or rng.random() < 0.15:
                break
            node = node[key]
        node[key] = rng.choice([None, 0, 3, -1, 2**32 - 1, 1e308, "", "x", [], {}, [[]], {"4294967295": {}}, True])
        yield mutant


def test_garbage_between_reports_changes_nothing(replay):
    garbage = [b"starting...\n", b"\xff\xfe\x00\n", b"{}\n", b"[[], {}, {}, {}]\n", b'{"neuron_runtime_data":[{"pid"\n']
    garbage += [b"[" * 100_000 + b"\n", b"x" * (33 << 20) + b"\n"]
    odd = mutations(neuron_report("trn2-lnc2"), 1000)
    monitor, daemon = replay(
        *odd, neuron_report("inf2-2026"), *garbage, trn2_lnc1(2, process(16, 9, 50, 0, 0)), *garbage[:5], mode="once"
    )
    scrape = daemon.until("mfud_device_utilization_ratio", 0.5, device=9)
    assert scrape.get("mfud_source_up", source="neuron") == 1
    assert len(monitor.starts) == 1


@pytest.mark.heavy
def test_a_monitor_that_dies_is_restarted_ever_more_slowly_and_counters_go_on(replay):
    report = neuron_report("inf2-2026")
    monitor, daemon = replay(report, mode="once")
    daemon.until("mfud_neuron_executions_total", 10, outcome="completed")
    monitor.play(mode="die")
    daemon.until("mfud_source_up", 0, source="neuron")
    daemon.until_logged(r"ended with status 3: cannot open /dev/neuron0: \u{1b}[31mpermission denied")
    eventually(lambda: len(monitor.starts) >= 3)
    assert monitor.starts[2]["time"] - monitor.starts[1]["time"] >= 1
    monitor.play(report, mode="once")
    daemon.until("mfud_neuron_executions_total", 20, outcome="completed")


def test_a_monitor_that_hangs_or_prints_only_garbage_is_replaced(serve, tmp_path, env):
    report = neuron_report("inf2-2026")
    started = []
    for name in ("hang", "garbage"):
        (tmp_path / name).mkdir()
        monitor = NeuronMonitor(tmp_path / name, report, wrapped=True)
        started.append((monitor, serve("--neuron-monitor", monitor.program, "--sample-every", "1s", env=env)))
        started[-1][1].until("mfud_device_utilization_ratio")
    started[0][0].play(mode="hang")
    started[1][0].play(b"not json\n")
    for monitor, daemon in started:
        daemon.until("mfud_source_up", 0, source="neuron")
        assert not daemon.scrape().all("mfud_device_utilization_ratio")
        monitor.play(report)
    for monitor, daemon in started:
        daemon.until("mfud_device_utilization_ratio")
        assert monitor.starts[0]["pid"] not in monitor.running()
        assert daemon.stop() == 0
        eventually(lambda monitor=monitor: not monitor.running())


def test_the_monitor_does_not_outlive_a_killed_daemon(replay):
    monitor, daemon = replay(mode="hang")
    eventually(monitor.running)
    daemon.stop(signal.SIGKILL)
    eventually(lambda: not monitor.running())


def test_a_program_that_does_not_exist_is_named_and_the_daemon_goes_on(serve, env):
    daemon = serve("--neuron-monitor", "/nowhere/monitor", env=env)
    daemon.until_logged("cannot start /nowhere/monitor: No such file")
    assert daemon.scrape().get("mfud_source_up", source="neuron") == 0


def test_a_monitor_on_the_path_is_started_only_where_there_is_a_device(serve, tmp_path):
    monitor = NeuronMonitor(tmp_path, neuron_report("inf2-2026"))
    assert not list(Path("/dev").glob("neuron[0-9]*")), "these tests are for a machine without Neuron devices"
    daemon = serve(env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert daemon.until("mfud_source_up", source="nvml").get("mfud_source_up", source="neuron") is None
    assert not monitor.starts
