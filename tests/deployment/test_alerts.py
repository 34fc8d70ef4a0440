"""Each alert firing and staying quiet, by promtool. Every test also checks that no other alert ever fired."""

import re
from pathlib import Path

import pytest

from support.history import History, change
from support.process import ROOT
from support.rules import rule_groups

pytestmark = pytest.mark.slow

RUN = {"run": "llama"}
DEVICE = {"job": "mfud", "instance": "node-1", "device": "1", **RUN}  # that of rank 3


@pytest.fixture
def history():
    return History()


@pytest.fixture
def job(history):
    """Three nodes with ranks 0 to 5, which have trained for a while."""
    nodes = history.job()
    history.wait(6)
    return nodes


def regress(nodes, cause="unknown", value=1, **labels):
    for node in nodes:
        node.set_for_run("mfud_regression", value, cause=cause, **labels)


def fail(node, rank, when, exception=""):
    change([node], state="lost")
    node.set_for_run("mfud_first_failure_time_seconds", when, rank=rank, exception=exception)


def vanish(nodes, up=None):
    for node in nodes:
        node.up = up


def test_a_whole_healthy_life_is_quiet(history, tmp_path):
    job = history.job(nodes=2)
    for node in job:
        node.set("mfud_device_up", 1, device=0)
        node.set("mfud_device_throttled", 1, device=0, reason="power_cap")
        node.set("mfud_device_throttled", 0, device=0, reason="sw_thermal")
        node.set("mfud_device_memory_used_ratio", 0.9, device=0)
        node.set("mfud_device_xid_events_total", 0, device=0)
        node.set("mfud_device_ecc_errors_total", 2, device=0, kind="uncorrected")  # from before the job
        node.set("mfud_disk_free_bytes", 20, folder="/cache")
        node.set("mfud_disk_size_bytes", 100, folder="/cache")
        node.set("mfud_source_up", 1, source="nvml")
        node.set("mfud_sink_up", 1, sink="otlp")
        node.set_for_run("mfud_mfu_implausible", 0)
        node.set_for_run("mfud_mfu_exceeds_ofu", 0)
    change(job, phase="warmup")
    job[1].up = None  # it takes long to load the model
    history.wait(8)
    job[1].up = 1
    history.wait(17)
    for phase, minutes in [("train", 30), ("eval", 15), ("train", 15), ("checkpoint", 6), ("train", 3)]:
        change(job, phase=phase, state="training" if phase == "train" else "paused")
        history.wait(minutes)
    change(job, state="finished")
    history.wait(1)
    vanish(job, up=0)
    history.wait(8)
    history.check(tmp_path)


def test_one_rank_may_save_long_after_the_other_nodes_have_gone(history, job, tmp_path):
    change(job, state="finished")
    job[0].ranks[0].state, job[0].ranks[0].phase = "paused", "checkpoint"
    history.wait(1)
    vanish(job[1:])
    history.wait(15)
    history.expect("run:mfud_coverage:ratio", (RUN, 1))
    history.check(tmp_path)


def test_a_regression_is_one_alert_that_learns_its_cause(history, job, tmp_path):
    regress([job[0], job[2]])
    history.wait(3)
    history.expect_alert("MfudRegression", "warning", "MFU of run llama has fallen to 40%. Cause: unknown.", **RUN)
    regress(job[1:2], "data_wait", rank=3)
    history.wait(1)
    summary = "MFU of run llama has fallen to 40%. Cause: data_wait, rank 3 on node-1."
    history.expect_alert("MfudRegression", "warning", summary, **RUN)
    regress(job[2:], value=None)
    regress(job[2:], "data_wait", rank=4)
    history.wait(1)
    summary = "MFU of run llama has fallen to 40%. Cause: data_wait, on 2 nodes."
    history.expect_alert("MfudRegression", "warning", summary, **RUN)
    history.check(tmp_path)


def test_nodes_that_only_wait_do_not_hide_the_one_that_knows(history, job, tmp_path):
    regress([job[0], job[2]], "backward")
    regress(job[1:2], "between_steps", rank=3)
    history.wait(4)
    summary = "MFU of run llama has fallen to 40%. Cause: between_steps, rank 3 on node-1."
    history.expect_alert("MfudRegression", "warning", summary, **RUN)
    history.check(tmp_path)


def test_a_regression_that_no_node_explains_names_the_slowest_rank(history, job, tmp_path):
    job[2].ranks[1].forward = 0.5
    regress(job)
    history.wait(6)
    summary = (
        "MFU of run llama has fallen to 40%. Cause: unknown. "
        "The slowest is rank 5 on node-2, whose forward time is 20% of a step above its peers'."
    )
    history.expect_alert("MfudRegression", "warning", summary, **RUN)
    history.check(tmp_path)


def test_an_alert_names_the_machine_and_minds_namespaces_and_odd_names(history, tmp_path):
    run = 'a "b" \\ {c}'
    history.job(run=run, namespace="quiet")
    job = history.job(run=run, namespace="slow", node="gpu-17")
    regress(job[:1], "padding")
    history.wait(4)
    summary = f"MFU of run {run} has fallen to 40%. Cause: padding, on gpu-17."
    history.expect_alert("MfudRegression", "warning", summary, run=run, namespace="slow")
    history.check(tmp_path)


def test_brief_trouble_is_quiet(history, job, tmp_path):
    def trouble(value):
        regress(job, value=value)
        job[0].set("mfud_sink_up", value and 0, sink="wandb")
        job[0].set("mfud_device_throttled", value or 0, device=0, reason="sw_thermal")
        job[0].set("mfud_device_memory_used_ratio", value, device=0)
        job[0].set_for_run("mfud_mfu_implausible", value)
        job[1].up = int(not value)

    trouble(None)
    history.wait(5)
    trouble(1)
    history.wait(1)
    trouble(None)
    history.wait(11)
    history.check(tmp_path)


def test_low_mfu(history, tmp_path):
    job = history.job()
    change(job, mfu=0.06)
    for node in job:
        for share, value in {"model": 0.06, "padding": 0.1, "data_wait": 0.3, "remainder": 0.54}.items():
            node.set_for_run("mfud_breakdown_ratio", value, share=share)
    history.wait(18)
    summary = "MFU of run llama is 6%, under the floor. The largest measured loss is data_wait, at 30% of the peak."
    history.expect_alert("MfudLowMfu", "warning", summary, **RUN)
    history.check(tmp_path)


def test_a_stalled_rank_is_named_while_others_report(history, job, tmp_path):
    job[1].ranks[1].state = "stalled"
    history.wait(3)
    summary = "Run llama is stalled. Silent ranks: 1 of 6, such as rank 3 on node-1."
    history.expect_alert("MfudStalled", "critical", summary, **RUN)
    history.check(tmp_path)


def test_a_dead_node_that_hangs_the_job_is_one_alert(history, job, tmp_path):
    job[2].up = 0
    change(job, phase=None)
    history.wait(1)
    change(job, state="stalled")
    history.wait(8)
    summary = "Run llama is stalled. Silent ranks: 4 of 6. Nothing is heard from node-2."
    history.expect_alert("MfudStalled", "critical", summary, **RUN)
    history.expect("run:mfud_goodput:ratio_rate5m", (RUN, 0))
    history.check(tmp_path)


def test_a_lost_rank_that_hangs_the_job_is_one_alert(history, job, tmp_path):
    change(job, state="stalled")
    job[1].ranks[1].state = "lost"
    job[1].set_for_run("mfud_first_failure_time_seconds", 330, rank=3)
    history.wait(8)
    summary = "Run llama has lost ranks that did not finish: 1. The first was rank 3 on node-1."
    history.expect_alert("MfudRankLost", "critical", summary, **RUN)
    history.check(tmp_path)


def test_a_crash_that_only_the_last_scrape_saw_is_reported(history, job, tmp_path):
    for node, rank, when in zip(job, (0, 3, 4), (347, 330, 347)):
        fail(node, rank, when, "ValueError" if rank == 3 else "DistBackendError")
    history.wait(1)
    vanish(job)
    summary = "Run llama has lost ranks that did not finish: 6. The first was rank 3 on node-1, with ValueError."
    for minutes in (2, 30):
        history.wait(minutes)
        history.expect_alert("MfudRankLost", "critical", summary, **RUN)
    history.wait(35)
    history.expect("ALERTS")
    history.check(tmp_path)


def test_a_killed_job_pages_only_if_it_stays_away(history, job, tmp_path):
    for rank, node in enumerate(job):
        fail(node, 2 * rank, 330 + rank)
    history.wait(1)
    vanish(job)
    history.wait(8)
    history.expect("ALERTS")
    history.wait(4)
    summary = "Run llama has lost ranks that did not finish: 6. The first was rank 0 on node-0."
    history.expect_alert("MfudRankLost", "critical", summary, **RUN)
    history.check(tmp_path)


def test_a_dead_node_comes_before_the_ranks_that_fail_on_it(history, job, tmp_path):
    job[2].up = 0
    for rank, node in enumerate(job[:2]):
        fail(node, 2 * rank, 330, "DistBackendError")
    history.wait(1)
    vanish(job[:2])
    history.wait(20)
    summary = "Run llama has lost ranks that did not finish: 4. Before that, node-2 fell silent."
    history.expect_alert("MfudRankLost", "critical", summary, **RUN)
    history.check(tmp_path)


def test_a_hang_keeps_its_alert_and_its_culprit_through_the_time_out(history, job, tmp_path):
    change(job, state="stalled")
    job[0].set_for_run("mfud_stall_culprit", 2, rank=1)
    job[2].set_for_run("mfud_stall_culprit", 5, rank=4, part="data")
    history.wait(4)
    culprit = "6 of 6. The culprit is rank 4 on node-2, in data."
    history.expect_alert("MfudStalled", "critical", f"Run llama is stalled. Silent ranks: {culprit}", **RUN)
    for rank, node in enumerate(job):
        fail(node, 2 * rank, 570 + rank, "DistBackendError")
    history.wait(1)
    vanish(job)
    history.wait(15)
    history.expect_alert("MfudStalled", "critical", f"Run llama stalled, and then lost ranks: {culprit}", **RUN)
    history.check(tmp_path)


@pytest.mark.parametrize("last_group", [None, "mfud.nodes.rules"])
@pytest.mark.parametrize("ending", ["lost", "training"])
def test_a_culprit_outlasts_a_time_out_but_not_a_recovery(history, job, tmp_path, ending, last_group):
    change(job, state="stalled")
    job[2].set_for_run("mfud_stall_culprit", 5, rank=4)
    history.wait(5)
    summary = "Run llama is stalled. Silent ranks: 6 of 6. The culprit is rank 4 on node-2."
    history.expect_alert("MfudStalled", "critical", summary, **RUN)
    change(job, state=ending)
    job[2].set_for_run("mfud_stall_culprit", None, rank=4)
    history.wait(3)
    history.expect("group by (rank) (run:mfud_stall_culprit:info)", *([({"rank": 4}, 1)] if ending == "lost" else []))
    history.check(tmp_path, last_group)


@pytest.mark.parametrize("mfu", [0.39, 0.28])
def test_a_job_that_resumes_elsewhere_is_judged_by_its_old_baseline(history, job, tmp_path, mfu):
    for node in job:
        node.set_for_run("mfud_mfu_baseline_ratio", 0.4)
    history.wait(2)
    change(job, state="lost")
    history.wait(1)
    vanish(job)
    history.wait(7)
    for node in history.job(prefix="spare"):
        change([node], mfu=mfu)
        node.set_for_run("mfud_mfu_baseline_ratio", mfu)
    history.wait(4)
    history.expect("count by (run) (run:mfud_wall_clock_mfu:ratio_rate5m)", (RUN, 1))
    history.wait(4)
    if mfu == 0.28:
        summary = "MFU of run llama has fallen from 40% to 28%. Cause: restart."
        history.expect_alert("MfudRegression", "warning", summary, **RUN)
    history.check(tmp_path)


def test_an_accepted_regression_does_not_come_back_as_a_slower_restart(history, job, tmp_path):
    def settle(mfu):
        for node in job:
            node.set_for_run("mfud_mfu_baseline_ratio", mfu)

    settle(0.4)
    history.wait(2)
    change(job, state="lost")
    history.wait(1)
    change(job, state="training", mfu=0.28)
    regress(job)
    for node in job:
        node.set_for_run("mfud_regressions_total", 1, cause="unknown")
    history.wait(6)
    summary = "MFU of run llama has fallen from 40% to 28%. Cause: unknown."
    history.expect_alert("MfudRegression", "warning", summary, **RUN)
    regress(job, value=None)
    settle(0.28)
    history.wait(1)
    history.expect("ALERTS")
    history.check(tmp_path)


def test_a_fault_of_a_gpu_without_a_rank_is_one_alert_for_the_node(history, tmp_path):
    tenants = [history.job(nodes=1, namespace=name, node="gpu-9")[0] for name in "abc"]
    for errors in (0, 1):
        for node in tenants:
            node.set("mfud_device_ecc_errors_total", errors, device=7, uuid="GPU-7", kind="uncorrected")
        history.wait(2)
    summary = "Device 7 on gpu-9 has uncorrected ECC errors."
    history.expect_alert("MfudUncorrectedEcc", "critical", summary, node="gpu-9", device="7", uuid="GPU-7")
    history.check(tmp_path)


def test_a_quick_restart_on_fewer_nodes_is_quiet(history, job, tmp_path):
    change(job, state="lost")
    history.wait(1)
    change(job[:2], state="training")
    job[0].world_size = job[1].world_size = 4
    history.wait(1)
    job[2].ranks = []
    history.wait(8)
    history.expect("run:mfud_coverage:ratio", (RUN, 1))
    history.check(tmp_path)


def test_incomplete_coverage(history, job, tmp_path):
    vanish(job[1:2])
    history.wait(7)
    summary = "Only 66.67% of the ranks of run llama report, so its MFU is withheld. Nothing is heard from node-1."
    history.expect_alert("MfudCoverageIncomplete", "warning", summary, **RUN)
    history.check(tmp_path)


def test_low_goodput(history, tmp_path):
    job = history.job(nodes=1)
    for _ in range(16):
        change(job, phase="checkpoint", state="paused")
        history.wait(4)
        change(job, phase="train", state="training")
        history.wait(1)
    summary = "Run llama trained for 20% of the last hour. The longest other phase is checkpoint."
    history.expect_alert("MfudLowGoodput", "warning", summary, **RUN)
    history.check(tmp_path)


@pytest.mark.parametrize(
    ("metric", "bound"),
    [("mfud_mfu_implausible", "100%"), ("mfud_mfu_exceeds_ofu", "what the devices' counters allow")],
)
def test_implausible_mfu(history, tmp_path, metric, bound):
    for node in history.job():
        node.set_for_run(metric, 1)
    history.wait(7)
    summary = f"MFU of run llama is above {bound}, so the FLOP count, the token count or the peak is wrong."
    history.expect_alert("MfudImplausibleMfu", "warning", summary, **RUN)
    history.check(tmp_path)


@pytest.mark.parametrize(("reason", "where"), [("unknown_device", " on node-0"), ("no_tokens", "")])
def test_unavailable_mfu(history, tmp_path, reason, where):
    job = history.job(nodes=2)
    change(job, mfu=None)
    for node in job:
        node.set_for_run("mfud_mfu_unavailable", 1, reason=reason)
    history.wait(12)
    history.expect_alert("MfudMfuUnavailable", "info", f"Run llama has no MFU{where}. Cause: {reason}.", **RUN)
    history.check(tmp_path)


def test_daemons_down_under_a_job(history, job, tmp_path):
    vanish(job[1:], up=0)
    history.wait(8)
    summary = "Daemons that do not answer for run llama: 2, such as the one on node-1."
    history.expect_alert("MfudDaemonDown", "warning", summary, **RUN)
    history.check(tmp_path)


def test_an_idle_nodes_own_daemon_down(history, tmp_path):
    vanish(history.job(nodes=1, lifetime="node"), up=0)
    history.wait(7)
    history.expect_alert("MfudDaemonDown", "warning", "Daemons that do not answer: 1, such as the one on node-0.")
    history.check(tmp_path)


def test_throttling(history, job, tmp_path):
    for reason in ("power_cap", "hw_slowdown", "hw_thermal"):
        job[1].set("mfud_device_throttled", 1, device=1, reason=reason)
    history.wait(7)
    summary = "Device 1 on node-1 (run llama, rank 3) is throttled 100% of the time. Cause: hw_slowdown hw_thermal."
    history.expect_alert("MfudDeviceThrottled", "warning", summary, **DEVICE)
    history.check(tmp_path)


def test_full_memory_is_one_alert_about_the_jobs_own_devices(history, job, tmp_path):
    for node, used in zip(job, (0.96, 0.98, 0.97)):
        node.set("mfud_device_memory_used_ratio", used, device=1)
        node.set("mfud_device_memory_used_ratio", 0.99, device=7)
    history.wait(12)
    summary = "Device memory of run llama is 98% full on device 1 of node-1."
    history.expect_alert("MfudDeviceMemoryNearlyFull", "warning", summary, **RUN)
    history.check(tmp_path)


def test_full_memory_under_a_trainer_that_reports_nothing(history, tmp_path):
    (node,) = history.job(nodes=1)
    node.ranks = []
    node.set("mfud_device_memory_used_ratio", 0.97, device=3)
    history.wait(12)
    history.expect_alert("MfudDeviceMemoryNearlyFull", "warning", "Device memory is 97% full on device 3 of node-0.")
    history.check(tmp_path)


def test_an_xid_is_named_by_its_own_code_after_the_sidecar_has_gone(history, job, tmp_path):
    job[1].set("mfud_device_xid_events_total", 1, device=1)
    job[1].set("mfud_device_xid_errors_total", 1, device=1, xid=13)
    history.wait(17)
    job[1].set("mfud_device_xid_events_total", 2, device=1)
    job[1].set("mfud_device_xid_errors_total", 1, device=1, xid=79)
    change(job, state="finished")
    history.wait(1)
    vanish(job)
    history.wait(2)
    history.expect_alert("MfudXid", "critical", "Device 1 on node-1 (run llama, rank 3) has reported Xid 79.", **DEVICE)
    history.check(tmp_path)


@pytest.mark.parametrize("minutes_away", [1, 4])
def test_a_crash_with_an_xid_is_one_alert_however_soon_the_job_is_back(history, job, tmp_path, minutes_away):
    job[1].set("mfud_device_xid_events_total", 0, device=1)
    history.wait(1)
    job[1].set("mfud_device_xid_events_total", 1, device=1)
    job[1].set("mfud_device_xid_errors_total", 1, device=1, xid=79)
    fail(job[1], 3, 400)
    history.wait(minutes_away)
    if minutes_away == 4:
        summary = (
            "Run llama has lost ranks that did not finish: 2. The first was rank 3 on node-1. "
            "Device 1 on node-1 has reported Xid 79."
        )
        history.expect_alert("MfudRankLost", "critical", summary, **RUN)
    change(job, state="training")
    history.wait(4)
    if minutes_away == 1:
        summary = "Device 1 on node-1 (run llama, rank 3) has reported Xid 79."
        history.expect_alert("MfudXid", "critical", summary, **DEVICE)
    history.wait(17)
    history.check(tmp_path)


@pytest.mark.parametrize(
    ("metric", "labels", "culprit"),
    [
        ("mfud_device_ecc_errors_total", {"device": "1"}, "Device 1"),
        ("mfud_neuron_ecc_errors_total", {"chip": "2"}, "Neuron chip 2"),
    ],
)
def test_only_uncorrected_ecc_errors_count(history, job, tmp_path, metric, labels, culprit):
    for errors in (0, 1):
        job[0].set(metric, errors, kind="corrected", **labels)
        job[1].set(metric, errors, kind="uncorrected", **labels)
        if "device" in labels:
            job[1].set("mfud_device_xid_events_total", errors, **labels)
        history.wait(2)
    summary = f"{culprit} on node-1 (run llama) has uncorrected ECC errors."
    owner = RUN if "device" in labels else {}
    history.expect_alert("MfudUncorrectedEcc", "critical", summary, job="mfud", instance="node-1", **labels, **owner)
    history.check(tmp_path)


def test_a_lost_device_is_not_also_a_source_that_is_down(history, job, tmp_path):
    job[1].set("mfud_device_up", 0, device=1)
    job[1].set("mfud_source_up", 0, source="nvml")
    history.wait(7)
    summary = "Device 1 on node-1 (run llama, rank 3) no longer answers."
    history.expect_alert("MfudDeviceLost", "critical", summary, **DEVICE)
    history.check(tmp_path)


def test_a_nearly_full_disk(history, job, tmp_path):
    for node, free in zip(job, (4, 2, 50)):
        node.set("mfud_disk_free_bytes", free, folder="/cache")
        node.set("mfud_disk_size_bytes", 100, folder="/cache")
    history.wait(7)
    summary = "The disk of /cache has 2% left on node-1 (run llama)."
    history.expect_alert("MfudDiskNearlyFull", "warning", summary, folder="/cache")
    history.check(tmp_path)


def test_a_source_that_is_down_but_not_one_that_is_absent(history, job, tmp_path):
    for node in job:
        for source, absent in [("nvml", 1), ("neuron", 0)]:
            node.set("mfud_source_up", 0, source=source)
            node.set("mfud_source_absent", absent, source=source)
    history.wait(7)
    summary = "Nodes that cannot read neuron: 3, such as node-0 (run llama)."
    history.expect_alert("MfudSourceDown", "warning", summary, source="neuron")
    history.check(tmp_path)


def test_a_sink_that_is_down(history, job, tmp_path):
    for node in job[1:]:
        node.set("mfud_sink_up", 0, sink="wandb")
    history.wait(12)
    summary = "Nodes that cannot export to wandb: 2, such as node-1 (run llama)."
    history.expect_alert("MfudSinkDown", "warning", summary, sink="wandb")
    history.check(tmp_path)


def test_every_alert_has_a_runbook_entry_and_a_test():
    alerts = {rule["alert"] for group in rule_groups() for rule in group["rules"] if "alert" in rule}
    assert set(re.findall(r"^## (Mfud\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)) == alerts
    assert set(re.findall(r'expect_alert\("(Mfud\w+)"', Path(__file__).read_text())) == alerts
