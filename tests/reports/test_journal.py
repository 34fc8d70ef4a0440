"""The real daemon's journal: a report of it equals what was exported, whatever happens to the daemon or the disk."""

import json
import os
import random
import resource
import shutil

import pytest
from pytest import approx

from support.hardware import MIB, Nvml, gpu_uuid
from support.journal import only_run, report, segments, until_written
from support.process import eventually, mfud

WINDOW_KEYS = ["step", "time", "step_seconds", "mfu", "mfu_full_attention", "tokens_per_second_per_device"]


def train(daemon, ranks, steps, **pace):
    """Keeps the ranks in step, in stretches that the socket's buffer holds."""
    for at in range(0, len(steps), 50):
        for rank in ranks:
            rank.steady(steps[at : at + 50], **pace)
    eventually(lambda: all(rank["step"] == steps[-1] for rank in daemon.runs()["r"]["ranks"]))


def assert_totals_equal(run, live):
    assert {key: run[key] for key in live["total"]} == live["total"]
    assert run["regressions"] == live["regressions"]


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_report_equals_what_was_exported(serve, tmp_path, end):
    journal = tmp_path / "journal"
    flags = ["--journal", journal, "--journal-size", "1MB", "--sample-every", "20ms", "--model", "llama-3.1-8b"]
    daemon = serve(*flags, env=Nvml(tmp_path, gpus=2).env)
    daemon.until("mfud_device_power_watts")
    hello = {"world_size": 2, "flops_per_token": None, "seq_len": 4096, "log_every": 5, "replies": True}
    ranks = [daemon.rank(rank=number, device={"uuid": gpu_uuid(number)}, **hello) for number in range(2)]
    eventually(lambda: len(daemon.runs().get("r", {}).get("ranks", [])) == 2)
    noise, t, waited, windows = random.Random(1), 0.0, 0.0, []
    for step in range(401):
        wait = 0.4 if 250 <= step < 330 else 0.0
        t, waited = t + noise.gauss(1, 0.005) + wait + 30 * (step == 100), waited + wait
        for number, rank in enumerate(ranks):
            paused = {"eval": 30} if step == 100 else None  # Said once, and so only carried from segment to segment.
            rank.report(step, t, 8000 * step, slots=8192 * step, data_wait=waited * number, paused=paused)
        if step and step % 5 == 0:
            windows.append(ranks[0].reply())
            assert ranks[1].reply() == windows[-1]
        if step == 200:
            until_written(journal, '"power_watts":690')
    live, scrape = daemon.runs()["r"], daemon.scrape()
    if end == "kill":
        until_written(journal, f'"step":400,"t":{t},"tokens":3200000.0,"slots":3276800.0,"data_wait":{waited}')
    getattr(daemon, end)()

    answer = report(journal)
    (run,) = answer["runs"]
    assert len(segments(journal)) > 1
    assert (run["notes"], run["steps"], run["tokens"]) == ([], 400, 2 * 400 * 8000)
    assert_totals_equal(run, live)
    assert run["mfu"] == approx(scrape.sum("mfud_model_flops_total") / scrape.sum("mfud_peak_flops_total"), rel=1e-12)
    assert [[it[key] for key in WINDOW_KEYS] for it in run["windows"]] == [
        [it[key] for key in WINDOW_KEYS] for it in windows
    ]
    # The first window in which every step waits.
    assert [(it["step"], it["cause"], it["rank"]) for it in run["regressions"]] == [(255, "data_wait", 1)]
    assert (run["peak_memory_bytes"], run["seconds"]["eval"]) == (60000 * MIB, 30)


def test_restarts_takeovers_and_refused_lines_replay_as_they_happened(serve, tmp_path):
    daemon = serve("--journal", tmp_path, "--journal-size", "100kB")
    first = daemon.rank(attempt="a")
    train(daemon, [first], range(46))
    first.report(3, 0.0, 0)
    assert first.reply()["type"] == "error"
    again = daemon.rank(attempt="a")
    train(daemon, [again], range(50, 96))
    again.close()
    daemon.until("mfud_rank_state", 1, state="lost")
    resumed = daemon.rank(attempt="b", first_step=80)
    train(daemon, [resumed], range(80, 200))
    resumed.bye()
    daemon.until("mfud_rank_state", 1, state="finished")
    live = daemon.runs()["r"]
    daemon.stop()

    answer = report(tmp_path)
    (run,) = answer["runs"]
    assert_totals_equal(run, live)
    assert (answer["warnings"], run["state"], run["steps"], run["redone_steps"]) == ([], "finished", 95 + 119, 15)
    assert run["seconds"]["restart"] > 0
    assert run["cold_start"]["windows"] == 2


def test_the_folder_keeps_to_its_size_and_each_segment_stands_alone(serve, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n')
    daemon = serve("--journal", tmp_path, "--journal-size", "100kB", "--peak-tflops", 1000)
    ranks = [daemon.rank(rank=number, world_size=2, device=None) for number in range(2)]
    for rank in ranks:
        rank.report(0, 0, 0, paused={"eval": 0})
    train(daemon, ranks, range(1, 1201))
    daemon.stop()

    files = [path for path in segments(tmp_path) if path.name != "metrics.jsonl"]
    assert 80_000 < sum(path.stat().st_size for path in files) <= 101_000
    assert (tmp_path / "metrics.jsonl").exists()
    whole, parts = only_run(tmp_path), [only_run(path) for path in files[:-1]]
    assert [run["mfu"] for run in [whole, *parts]] == approx([0.4] * len(files))
    assert whole["tokens"] == sum(run["tokens"] for run in parts) + only_run(files[-1])["tokens"] < 2 * 1200 * 8000
    assert (whole["goodput"], whole["windows"][-1]["step"]) == (1, 1200)
    assert "lacks the start" in whole["notes"][0]

    files[5].unlink()
    bridged = report(tmp_path)
    assert (bridged["runs"][0]["tokens"], bridged["runs"][0]["mfu"]) == (whole["tokens"], approx(0.4))
    assert "input is missing" in bridged["warnings"][0]


def test_a_restarted_daemon_recovers_its_baseline(serve, tmp_path):
    daemon = serve("--journal", tmp_path)
    train(daemon, [daemon.rank(attempt="a", log_every=1)], range(61))
    tokens = daemon.scrape().get("mfud_tokens_total")
    until_written(tmp_path, '"step":60,')
    daemon.kill()
    with segments(tmp_path)[0].open("a") as segment:
        segment.write('{"type":"step","time":17')
    daemon.start().stop()  # A daemon that sees no rank hands the baseline on.
    daemon.start().until_logged("baselines recovered")

    train(daemon, [daemon.rank(attempt="a", log_every=1)], range(70, 81), seconds_per_step=2)
    live, scrape = daemon.runs()["r"], daemon.scrape()
    assert scrape.get("mfud_mfu_baseline_ratio") == approx(0.4)
    assert [(it["baseline"], it["mfu"]) for it in live["regressions"]] == [approx((0.4, 0.2))]
    daemon.stop()

    answer = report(tmp_path)
    (run,) = answer["runs"]
    assert run["tokens"] == tokens + scrape.get("mfud_tokens_total") == 70 * 8000
    assert (run["regressions"], run["seconds"]["restart"]) == (live["regressions"], 0)
    assert "after step 60" in run["notes"][0]
    assert "torn" in answer["warnings"][0]


def test_daemons_share_a_folder_and_their_nodes_merge(serve, tmp_path):
    daemons = [serve("--journal", tmp_path) for _ in range(2)]
    for number, daemon in enumerate(daemons):
        train(daemon, [daemon.rank(rank=number, world_size=2)], range(31), tokens_per_step=8000 - 2000 * number)
    for daemon in daemons:
        daemon.stop()
    run = only_run(tmp_path)
    assert (run["nodes"], run["notes"], run["mfu"]) == (2, [], approx(0.35))
    assert [json.loads(path.read_text().splitlines()[0])["follows"] for path in segments(tmp_path)] == [None, None]


def test_a_config_is_stored_once_and_without_secrets(serve, tmp_path):
    secret = "hf_" + "Q" * 34
    config = {
        **{"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
        **{"intermediate_size": 128, "vocab_size": 100, "pad_token_id": 0, "time_step_limit": [0.0, float("inf")]},
        **{"use_auth_token": "QQQ1", "_name_or_path": "https://me:QQQ2@hub.invalid/m", "note": [secret]},
        "id2label": {str(number): "a label of some length" for number in range(5000)},
    }
    daemon = serve("--journal", tmp_path, env={"WANDB_API_KEY": "QQQ3", "HF_TOKEN": "QQQ4"})
    hello = {"world_size": 16, "model": config, "seq_len": 128, "flops_per_token": None, "api_key": "QQQ5"}
    ranks = [daemon.rank(rank=number, **hello) for number in range(16)]
    eventually(lambda: len(daemon.runs().get("r", {}).get("ranks", [])) == 16)
    train(daemon, ranks, range(11))
    live = daemon.runs()["r"]
    daemon.stop()
    (text,) = [path.read_text() for path in segments(tmp_path)]
    assert (text.count("id2label"), "QQQ" in text) == (1, False)
    assert only_run(tmp_path)["mfu"] == live["total"]["mfu"] > 0


def test_a_full_disk_costs_a_warning_and_no_earlier_data(serve, tmp_path):
    """A limit on the size of files stands in for the disk. It leaves the log, which is shorter, some room."""
    daemon = serve("--journal", tmp_path)
    rank = daemon.rank(log_every=100)
    train(daemon, [rank], range(201))
    until_written(tmp_path, '"step":200,')
    earlier = segments(tmp_path)[0].read_bytes()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (len(earlier) + 150, resource.RLIM_INFINITY))
    train(daemon, [rank], range(201, 301))
    daemon.until_logged("File too large")
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert daemon.scrape().get("mfud_export_failures_total", sink="journal") >= 1
    until_written(tmp_path, '"gap":true')
    train(daemon, [rank], range(301, 401))
    assert daemon.stop() == 0
    assert "written again" in daemon.log
    assert segments(tmp_path)[0].read_bytes().startswith(earlier)
    run = only_run(tmp_path)
    assert (run["tokens"], run["mfu"]) == (400 * 8000, approx(0.4))


def test_a_folder_that_cannot_be_written_costs_a_warning_until_it_can(serve, tmp_path):
    obstacle, journal = tmp_path / "volume", tmp_path / "volume/journal"
    obstacle.touch()  # Permissions would not stop root.
    daemon = serve("--journal", journal)
    rank = daemon.rank()
    train(daemon, [rank], range(21))
    daemon.until_logged(f"the journal in {journal} has a problem")
    assert daemon.scrape().get("mfud_mfu_ratio") == approx(0.4)
    obstacle.unlink()
    until_written(journal, '"step":20,')

    shutil.rmtree(journal)
    train(daemon, [rank], range(21, 31))
    until_written(journal, '"step":30,')
    train(daemon, [rank], range(31, 51))
    assert daemon.stop() == 0
    assert daemon.log.count("has a problem") == 1
    assert only_run(journal)["tokens"] == 20 * 8000


def test_an_idle_node_writes_no_readings(serve, tmp_path):
    daemon = serve("--journal", tmp_path / "journal", "--sample-every", "10ms", env=Nvml(tmp_path).env)
    daemon.until("mfud_device_ofu_ratio")
    daemon.stop()
    assert [len(path.read_text().splitlines()) for path in segments(tmp_path / "journal")] == [2]
    assert "holds no run" in mfud("report", tmp_path / "journal").stdout


def test_a_size_must_be_one():
    refusal = mfud("serve", "--journal", os.devnull, "--journal-size", "12 apples", check=False)
    assert (refusal.returncode, "such as 500MB" in refusal.stderr) == (2, True)
