"""The recording rules, by promtool over made-up series."""

import re
import subprocess

import pytest

from support.history import History, change
from support.process import ROOT
from support.prometheus import promtool
from support.rules import RULE_FILES, rule_groups, shard_relabeling

pytestmark = pytest.mark.slow

RUN = {"run": "llama"}
MFU, WALL_CLOCK_MFU = "run:mfud_mfu:ratio_rate5m", "run:mfud_wall_clock_mfu:ratio_rate5m"
GOODPUT, COVERAGE = "run:mfud_goodput:ratio_rate5m", "run:mfud_coverage:ratio"


@pytest.fixture
def history():
    return History()


def test_a_job_has_one_figure_over_its_nodes_and_namespaces_stay_apart(history, tmp_path):
    first, second = history.job(namespace="a"), history.job(nodes=1, namespace="b")
    change(first[:1], mfu=0.25)
    change(second, mfu=0.5)
    history.wait(10)
    a, b = {**RUN, "namespace": "a"}, {**RUN, "namespace": "b"}
    history.expect(MFU, (a, 0.35), (b, 0.5))
    history.expect(WALL_CLOCK_MFU, (a, 0.35), (b, 0.5))
    history.expect(GOODPUT, (a, 1), (b, 1))
    history.expect(COVERAGE, (a, 1), (b, 1))
    history.expect("run:mfud_tokens:rate5m", (a, 6000), (b, 2000))
    history.expect("run:mfud_lost_devices:rate5m", (a, 6 * 0.65), (b, 2 * 0.5))
    history.expect("run:mfud_step_duration_seconds:rate5m", (a, 1), (b, 1))
    history.check(tmp_path)


def test_wall_clock_figures_wait_for_a_whole_range_and_fall_in_a_hang(history, tmp_path):
    job = history.job()
    history.wait(3)
    history.expect(MFU, (RUN, 0.4))
    history.expect(f"{WALL_CLOCK_MFU} or {GOODPUT}")
    history.wait(7)
    change(job, state="stalled")
    history.wait(2)
    history.expect(MFU, (RUN, 0.4))
    # Prometheus 2 has both ends of a range in it, and 3 only one: two minutes of five, or of four, are lost.
    history.expect(f"abs({GOODPUT} - 0.55) < bool 0.051", (RUN, 1))
    history.expect(f"{WALL_CLOCK_MFU} / {GOODPUT}", (RUN, 0.4))
    history.wait(4)
    history.expect(MFU)
    for figure in (WALL_CLOCK_MFU, GOODPUT, "run:mfud_tokens:rate5m"):
        history.expect(figure, (RUN, 0))
    history.expect("run:mfud_lost_devices:rate5m", (RUN, 6))
    history.expect_alert("MfudStalled", "critical", "Run llama is stalled. Silent ranks: 6 of 6.", **RUN)
    history.check(tmp_path)


def test_a_log_that_counts_pauses_as_training_has_no_goodput(history, tmp_path):
    (node,) = history.job(nodes=1)
    node.set_for_run("mfud_goodput_unavailable", 1, reason="pauses_between_steps")
    history.wait(8)
    history.expect(GOODPUT, (RUN, 1))
    node.set_for_run("mfud_goodput_unavailable", 1, reason="pauses_in_steps")
    history.wait(1)
    history.expect(GOODPUT)
    history.expect(WALL_CLOCK_MFU, (RUN, 0.4))
    history.check(tmp_path)


def test_losing_a_slow_node_withholds_the_figures_that_it_would_raise(history, tmp_path):
    job = history.job(nodes=4)
    change(job[:1], mfu=0.2)
    history.wait(8)
    history.expect(MFU, (RUN, 0.35))
    job[0].up = None
    history.wait(3)
    history.expect(COVERAGE, (RUN, 0.75))
    history.expect("run:mfud_devices:sum", (RUN, 8))
    history.expect(f"{MFU} or {WALL_CLOCK_MFU} or {GOODPUT}")
    history.check(tmp_path)


def test_a_slow_node_keeps_its_weight_through_its_daemons_restart(history, tmp_path):
    job = history.job()
    change(job[:1], mfu=0.25)
    history.wait(8)
    job[0].up = 0
    history.wait(2)
    job[0].up = 1
    for rank in job[0].ranks:
        rank.counters.clear()
    for _ in range(6):
        history.wait(1)
        history.expect(MFU, (RUN, 0.35))
    history.check(tmp_path)


def test_mfu_waits_for_a_node_that_has_been_scraped_only_once(history, tmp_path):
    job = history.job()
    change(job[:1], mfu=0.25)
    job[0].up = None
    history.wait(3)
    job[0].up = 1
    history.wait(1)
    history.expect(COVERAGE, (RUN, 1))
    history.expect(MFU)
    history.wait(1)
    history.expect(MFU, (RUN, 0.35))
    history.check(tmp_path)


def test_a_rank_that_moved_counts_once(history, tmp_path):
    job = history.job()
    history.wait(8)
    job[0].ranks[1].state = "lost"
    (spare,) = history.job(nodes=1, prefix="spare")
    spare.world_size = 6
    del spare.ranks[0]
    history.wait(8)
    history.expect("run:mfud_ranks:count", ({**RUN, "state": "training"}, 6))
    for figure, value in [(COVERAGE, 1), (MFU, 0.4), (WALL_CLOCK_MFU, 0.4), (GOODPUT, 1)]:
        history.expect(figure, (RUN, value))
    history.check(tmp_path)


def test_middle_stages_of_a_pipeline_are_covered_and_left_out_of_mfu(history, tmp_path):
    job = history.job()
    change(job[1:2], mfu=None, stage=1, forward=0.6)
    job[1].set_for_run("mfud_mfu_unavailable", 1, reason="no_tokens")
    job[1].set_for_run("mfud_mfu_unavailable", 1, reason="no_model")
    history.wait(15)
    for figure, value in [(COVERAGE, 1), (MFU, 0.4), (WALL_CLOCK_MFU, 0.4), (GOODPUT, 1)]:
        history.expect(figure, (RUN, value))
    history.expect("run:mfud_slowest_rank_lag:ratio_rate5m > 0.001")
    history.check(tmp_path)


def test_the_slowest_rank_is_found_across_nodes(history, tmp_path):
    job = history.job()
    job[0].ranks[1].data_wait = 0.1
    job[2].ranks[0].forward = 0.55
    history.wait(7)
    slowest = "sum by (run, instance, rank, part) (run:mfud_slowest_rank_lag:ratio_rate5m)"
    history.expect(slowest, ({**RUN, "instance": "node-2", "rank": 4, "part": "forward"}, 0.25))
    job[0].ranks[1].data_wait = 0.4
    history.wait(7)
    history.expect(slowest, ({**RUN, "instance": "node-0", "rank": 1, "part": "data_wait"}, 0.4))
    history.check(tmp_path)


def test_the_breakdown_weighs_nodes_by_their_peak(history, tmp_path):
    job = history.job(nodes=2)
    del job[1].ranks[1]
    for node, model in zip(job, (0.3, 0.6)):
        node.world_size = 3
        node.set_for_run("mfud_breakdown_ratio", model, share="model")
        node.set_for_run("mfud_breakdown_ratio", 1 - model, share="remainder")
    history.wait(2)
    history.expect("run:mfud_breakdown:ratio", ({**RUN, "share": "model"}, 0.4), ({**RUN, "share": "remainder"}, 0.6))
    history.check(tmp_path)


def test_device_time_is_booked_once_from_first_scrape_to_last_and_through_a_restart(history, tmp_path):
    (node,) = history.job(nodes=1, team="a")
    # A checkpoint is silent until it ends. Then the daemon restarts.
    for model, silent, checkpoint in [(40, 0, 0), (80, 100, 0), (80, 0, 130), (10, 0, 0), (50, 5, 0)]:
        for share, seconds in {"model": model, "silent": silent, "checkpoint": checkpoint}.items():
            node.set_for_run("mfud_run_device_seconds", seconds, share=share)
        history.wait(1)
    node.ranks[0].state = node.ranks[1].state = "finished"
    history.wait(1)
    node.up = None
    history.wait(10)
    totals = {"model": 80 + 50, "silent": 5, "checkpoint": 130}
    rows = (({**RUN, "team": "a", "share": share}, seconds) for share, seconds in totals.items())
    history.expect("sum_over_time(run_share:mfud_device_seconds:growth[1h])", *rows)
    history.check(tmp_path)


def test_a_gpu_without_a_rank_counts_once_however_many_see_it(history, tmp_path):
    first, second = (history.job(nodes=1, namespace=name, node="gpu-9")[0] for name in "ab")
    del first.ranks[1], second.ranks[0]
    for node in (first, second):
        node.world_size = 1
        for device, busy in enumerate([1, 0, 0, 0.9]):
            node.set("mfud_device_up", 1, device=device, uuid=f"GPU-{device}")
            node.set("mfud_device_utilization_ratio", busy, device=device, uuid=f"GPU-{device}")
    history.wait(3)
    found = "count by (device, state) (device:mfud_without_rank:info)"
    history.expect(found, ({"device": 2, "state": "idle"}, 1), ({"device": 3, "state": "untracked"}, 1))
    history.check(tmp_path)


def test_promtool_finds_no_fault():
    subprocess.run([promtool(), "check", "rules", "--lint-fatal", *RULE_FILES], check=True)


def metrics_in(groups):
    texts = [rule["expr"] + rule.get("annotations", {}).get("summary", "") for g in groups for rule in g["rules"]]
    return set(re.findall(r"[\w:]*mfud_[\w:]+", " ".join(texts)))


def test_rules_read_only_series_that_exist():
    exported = set(re.findall(r"^\| `(mfud_\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE))
    recorded = {rule["record"] for group in rule_groups() for rule in group["rules"] if "record" in rule}
    assert metrics_in(rule_groups()) <= exported | recorded


def test_rules_about_runs_need_only_what_the_docs_tell_shards_to_forward():
    forwarded = shard_relabeling()[0]["regex"]
    needed = metrics_in(group for group in rule_groups() if group["name"].startswith("mfud.runs."))
    assert {name for name in needed if not name.startswith("run") and not re.fullmatch(forwarded, name)} == set()
