"""How a run's end is told, by real Python processes that end in each way, and by journals."""

import json
import os
import subprocess
import sys

import pytest
from pytest import approx

from support.journal import Recording, only_run, report
from support.process import ROOT, eventually, mfud

SCRIPT = """
import multiprocessing, sys, time, mfud

def train(error=None, cost=1e3):
    tracker = mfud.Tracker(run="r", flops_per_token=cost, device={"peak_tflops": 1000}, log_every=1)
    for _ in range(5):
        tracker.add(tokens=10)
        tracker.step()
    if error:
        raise error
    return tracker

def as_hydra_does(*_):
    try:
        train(ValueError("no file at https://me:QQQ@host.invalid/a?sig=QQQ\\nsecond line"))
    except Exception:
        sys.exit(1)

def in_a_child(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join()

if __name__ == "__main__":
"""
RAISED = {"exception": "ValueError", "location": "train.py:10 in train"}
ENDINGS = {
    "train()": None,
    "train(); sys.exit(0)": None,
    "train()\n    try: sys.exit(2)\n    except SystemExit: pass": None,
    "in_a_child('fork', train)": None,
    "sys.exit(train() and 3)": {"exit_code": 3, "exception": None},
    "train(); exit('no data')": {"exit_code": 1},
    "train(ValueError('x'))": {**RAISED, "summary": "rank 0 raised ValueError at train.py:10 in train: x"},
    "as_hydra_does()": {**RAISED, "message": "no file at https://[redacted]@host.invalid/a?[redacted]"},
    "in_a_child('spawn', as_hydra_does)": {**RAISED, "exit_code": 1},
    "in_a_child('fork', as_hydra_does)": {**RAISED, "exit_code": 1},
    "tracker = train()\n    try: 1 / 0\n    finally: tracker.close()": {"exception": "ZeroDivisionError"},
}


def script(folder, ending):
    (folder / "train.py").write_text(f"{SCRIPT}    {ending}\n")
    return [sys.executable, folder / "train.py"]


def run_beside(daemon, command):
    env = {**os.environ, "MFUD_SOCKET": str(daemon.socket), "PYTHONPATH": str(ROOT / "python")}
    subprocess.run(command, env=env, capture_output=True, check=False)
    return eventually(lambda: (run := daemon.runs().get("r")) and run["ended"] and run)


@pytest.mark.parametrize(("ending", "failure"), ENDINGS.items())
def test_only_a_clean_exit_is_a_finish(daemon, tmp_path, ending, failure):
    run = run_beside(daemon, script(tmp_path, ending))
    assert run["ranks"][0]["state"] == ("lost" if failure else "finished")
    assert (run["failure"] and {key: run["failure"][key] for key in failure}) == failure
    labels = [sample.labels for sample in daemon.scrape().all("mfud_first_failure_time_seconds")]
    assert [it.get("exception") or None for it in labels] == ([failure.get("exception")] if failure else [])


def test_the_hang_before_an_exception_counts_against_goodput(daemon, tmp_path):
    run = run_beside(daemon, script(tmp_path, "train(); time.sleep(1); raise TimeoutError"))
    assert run["ranks"][0]["seconds"]["train"] / run["total"]["goodput"] > 0.5


def test_mfud_run_knows_the_exit_code_whatever_the_ranks_said(tmp_path):
    done = mfud("run", "--", *script(tmp_path, "train(SystemExit(4))"), cwd=tmp_path, check=False)
    assert (done.returncode, "rank 0 exited with code 4" in done.stderr) == (4, True)
    run = only_run(tmp_path / ".mfud")
    assert (run["state"], run["failure"]["exit_code"]) == ("lost", 4)


def test_a_sweep_that_closes_no_tracker_still_has_a_run_for_each_model(tmp_path):
    mfud("run", "--", *script(tmp_path, "[train(cost=cost) for cost in (1e3, 2e3)]"), cwd=tmp_path)
    assert [(it["state"], it["model_flops"]) for it in report(tmp_path)["runs"]] == [
        ("finished", 4e4),
        ("finished", 8e4),
    ]


def test_a_daemon_that_stops_does_not_make_its_ranks_fail(serve, tmp_path):
    daemon = serve("--journal", tmp_path)
    daemon.rank().steady([0, 1, 10])
    daemon.until("mfud_step", 10)
    daemon.stop()
    run = only_run(tmp_path)
    assert (run["state"], run["failure"]) == ("open", None)


def fail(node, rank, **failure):
    last = next(it for it in reversed(node.records) if it["type"] == "step" and it["connection"] == rank)
    node.add("step", connection=rank, report={**last["report"], "failure": failure})
    node.add("disconnect", connection=rank)
    node.now += 1


def test_the_rank_that_felled_its_peers_is_the_first_to_fail(tmp_path):
    node = Recording().start([0, 1, 2], world_size=3).train([1] * 5)
    fail(node, 0, exception="RuntimeError", message="Connection closed by peer")
    fail(node, 2, exception="OutOfMemoryError")
    fail(node, 1, exception="KeyboardInterrupt")
    assert only_run(node.write(tmp_path))["failure"]["summary"] == "rank 2 raised OutOfMemoryError"


def test_a_hang_before_a_kill_is_a_stall_and_costs_goodput_and_the_comparison(tmp_path):
    Recording().start().train([1] * 80).leave().write(tmp_path / "before")
    node = Recording().start().train([1] * 80)
    node.now += 900
    run = only_run(node.leave("disconnect").write(tmp_path / "after"))
    assert (run["state"], run["goodput"]) == ("lost", approx(80 / (20 + 80 + 900)))
    assert [(it["step"], it["seconds"], it["rank"]) for it in run["stalls"]] == [(81, 900, 0)]
    done = mfud("compare", tmp_path / "before", tmp_path / "after", "--fail-below", "5%", "--json", check=False)
    assert (done.returncode, json.loads(done.stdout)["check"]["died"]) == (1, True)


@pytest.mark.parametrize("same_daemon", [True, False])
def test_effective_goodput_leaves_out_the_very_steps_that_were_undone(tmp_path, same_daemon):
    node = Recording("a").start(attempt="a").train([1] * 499 + [3] * 50).leave("disconnect")
    node.write(tmp_path)
    node = node if same_daemon else Recording("b", start=1000)
    run = only_run(node.start(attempt="b", first_step=500).train([1] * 99).leave().write(tmp_path))
    whole = 20 + 499 + 150 + 20 + 99
    assert (run["goodput"], run["effective_goodput"]) == approx(((499 + 150 + 99) / whole, (499 + 99) / whole))
    assert run["redone_steps"] == 50


def test_each_model_of_a_sweep_is_a_run(serve, tmp_path):
    daemon = serve("--journal", tmp_path)
    for cost, end in [(50e9, "bye"), (50e9, "close"), (25e9, "bye")]:
        rank = daemon.rank(flops_per_token=cost)
        rank.steady([0, 1, 10])
        daemon.until("mfud_rank_state", 1, state="training")
        getattr(rank, end)()
        daemon.until("mfud_rank_state", 0, state="training")
    assert daemon.runs()["r"]["total"]["tokens"] == 80_000
    daemon.stop()
    runs = report(tmp_path)["runs"]
    assert [(it["state"], it["mfu"]) for it in runs] == [("finished", 0.4), ("lost", 0.4), ("finished", 0.2)]


def test_a_rank_may_begin_the_next_run_before_its_peer_has_finished(tmp_path):
    node = Recording().start([0, 1], world_size=2).train([1] * 5)
    node.add("bye", connection=0)
    late = Recording(start=25).start([0, 1], world_size=2).train([2] * 5).leave()
    records = [{**it, "connection": it["connection"] + 2} for it in late.records[2:]]
    node.records += [*records[:2], {**node.records[-1], "connection": 1}, *records[2:]]
    answer = report(node.write(tmp_path))
    assert [(it["state"], it["mfu"], it["devices"]) for it in answer["runs"]] == [
        ("finished", 0.4, 2),
        ("finished", 0.2, 2),
    ]
    assert answer["warnings"] == []


def test_nodes_of_launches_hours_apart_are_not_joined(tmp_path):
    for rank, start in [(0, 0), (1, 7200)]:
        Recording(f"n{rank}", start).start([rank], world_size=2).train([1] * 9).leave().write(tmp_path)
    assert [run["nodes"] for run in report(tmp_path)["runs"]] == [1, 1]
