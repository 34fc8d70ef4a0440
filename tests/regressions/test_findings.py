"""The parts of a step, findings and causes through the real binary, with the NVML double and the figures of an H200."""

import itertools
import json
import time

from pytest import approx

from support.hardware import H100, Nvml, gpu_uuid
from support.journal import Recording, only_run, until_written
from support.process import ROOT, eventually, mfud

# Seconds of a step of 0.1 s.
STARVED = {"data_wait": 0.031, "forward": 0.022, "backward": 0.042, "optimizer": 0.004, "between_steps": 0.001}
HEALTHY = {"data_wait": 0, "forward": 0.035, "backward": 0.058, "optimizer": 0.006, "between_steps": 0.001}


def totals(step, each):
    return {name: step * amount for name, amount in each.items()}


def starved_run(serve, folder):
    daemon = serve("--journal", folder)
    rank = daemon.rank(flops_per_token=None)
    for step in range(41):
        rank.report(step, step / 10, step * 600, **totals(step, {**STARVED, "slots": 800, "overhead": 0.0002}))
    daemon.until("mfud_step", 40)
    return daemon, rank


def test_a_run_without_an_mfu_shows_its_parts_and_findings_everywhere(serve, tmp_path):
    daemon, rank = starved_run(serve, tmp_path)
    (live,) = daemon.runs().values()
    parts = {"data": 0.31, "forward": 0.22, "backward": 0.42, "optimizer": 0.04, "generation": 0, "between_steps": 0.01}
    assert live["mfu"] is None
    assert live["step_parts"] == live["ranks"][0]["step_parts"] == approx(parts)
    shares = {"data_wait": 0.31, "padding": 0.25 * 0.64}
    assert [finding["kind"] for finding in live["findings"]] == list(shares)

    scrape = daemon.scrape()
    assert {sample.labels["part"]: sample.value for sample in scrape.all("mfud_step_part_ratio")} == approx(parts)
    assert {sample.labels["kind"]: sample.value for sample in scrape.all("mfud_finding_ratio")} == approx(shares)
    assert scrape.get("mfud_client_overhead_ratio") == approx(0.002)
    status = mfud("status", "--listen", daemon.address).stdout
    assert "Where the step went" in status
    assert "  Padding (16%): 25% of each batch is padding.\n    Pack the sequences" in status

    rank.bye()
    until_written(tmp_path, '"bye"')
    recorded = only_run(tmp_path)
    assert recorded["step_parts"] == recorded["ranks"][0]["step_parts"] == approx(parts)
    assert {finding["kind"]: finding["share"] for finding in recorded["findings"]} == approx(shares)
    example = (ROOT / "docs/slow.md").read_text().split("```\n")[1]
    assert example in mfud("report", tmp_path).stdout


def test_steps_that_go_out_of_sight_have_no_parts_but_their_wait_for_data(daemon):
    # Three eager steps, and then the replays of a CUDA graph.
    rank = daemon.rank()
    for step in range(101):
        rank.report(step, step / 10, step * 600, **{**totals(min(step, 3), HEALTHY), "data_wait": step * 0.002})
    daemon.until("mfud_step", 100)
    (run,) = daemon.runs().values()
    assert run["step_parts"] == approx({"data": 0.02})
    assert run["findings"] == []


def test_idle_time_and_another_process_come_from_nvml_and_replay_the_same(serve, tmp_path):
    nvml = Nvml(tmp_path, {**H100, "tensor": 34}, gpus=3)
    nvml.set(1, utilization=59)
    nvml.set(2, processes=2, tensor=56)  # an OFU of 47%
    daemon = serve("--sample-every", "150ms", "--journal", tmp_path / "journal", env=nvml.env)
    daemon.until("mfud_device_ofu_ratio", device=2)
    expected = {"healthy": [], "idle": ["launch_bound"], "shared": ["shared_device"]}
    hello = {"flops_per_token": 0.254 * 989.4e12 / 8000, "log_every": 1}
    ranks = [daemon.rank(run=run, device={"uuid": gpu_uuid(index)}, **hello) for index, run in enumerate(expected)]
    steps = itertools.count()

    def kinds(runs):
        return {name: [finding["kind"] for finding in run["findings"]] for name, run in runs.items()}

    def train():
        step = next(steps)
        for rank in ranks:
            rank.report(step, step / 10, step * 800, **totals(step, HEALTHY))
        time.sleep(0.05)
        return kinds(daemon.runs()) == expected

    eventually(train)
    for rank in ranks:
        rank.bye()
    eventually(lambda: all(run["ended"] for run in daemon.runs().values()))
    live = daemon.runs()
    assert live["idle"]["findings"][0]["summary"].startswith("The device idles 40% of the step")
    daemon.stop()
    for name, run in live.items():
        assert only_run(tmp_path / "journal", "--run", name)["findings"] == run["findings"]


def recording(name, ranks, each, **hello):
    """Fifty steps of 0.1 s. `each` gives a rank's parts."""
    journal = Recording(name).start(ranks, **hello)
    for step in range(1, 51):
        journal.now += 0.1
        for rank in ranks:
            report = {"step": 1 + step, "t": 20 + step / 10, "tokens": 8000 + step * 800, **totals(step, each(rank))}
            journal.add("step", connection=rank, report=report)
    return journal.leave()


def test_a_report_names_the_slow_rank_of_another_node_and_not_those_that_wait(tmp_path):
    waiting = {**STARVED, "data_wait": 0, "backward": 0.073}
    for rank in range(2):
        recording(f"node{rank}", [rank], lambda rank: STARVED if rank else waiting, world_size=2).write(tmp_path)
    (finding,) = only_run(tmp_path)["findings"]
    assert finding["summary"] == "On rank 1, 31% of the step goes into waiting for data."


def test_compare_shows_which_part_differs(tmp_path):
    paths = [
        recording(name, [0], lambda _, it=it: it).write(tmp_path / name)
        for name, it in [("a", STARVED), ("b", HEALTHY)]
    ]
    lines = [" ".join(line.split()) for line in mfud("compare", *paths).stdout.splitlines()]
    assert lines[1] == "Data wait: 31% of the step goes into waiting for data."
    assert {"data 31 ms 0 ms", "backward 42 ms 58 ms"} <= set(lines)
    runs = json.loads(mfud("compare", "--json", *paths).stdout)["runs"]
    assert [len(run["findings"]) for run in runs] == [1, 0]


def test_slowdowns_of_a_real_h200_with_healthy_steps_between_them_are_separate_regressions():
    regressions = only_run(ROOT / "tests/data/journal/h200-incidents.jsonl")["regressions"]

    def covering(step):
        (index,) = (i for i, it in enumerate(regressions) if it["step"] <= step < (it["ended_step"] or 1600))
        return index

    # The middle of each planted slowdown, but for that of step 1,088, which has no healthy steps before it.
    planted = [344, 536, 632, 728, 824, 920, 1016, 1208, 1304, 1400, 1496, 1584]
    assert len({covering(step) for step in planted}) == len(planted)
    assert [regressions[covering(step)]["cause"] for step in planted] == ["data_wait"] + ["unknown"] * 11
    assert regressions[covering(1496)]["mfu"] < 0.05  # steps of 699 ms, after a slow host's of 100 ms
