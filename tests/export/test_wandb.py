"""The daemon's own W&B run, against a stand-in server on loopback."""

import base64
import socket
import sys

import pytest
from pytest import approx

from support.hardware import Nvml, gpu_uuid
from support.otlp import Receiver
from support.process import eventually, mfud
from support.wandb_server import ENTITY, KEY, Fault, Run, WandbServer

SOON = {"Retry-After": "0"}


@pytest.fixture
def server():
    with WandbServer() as server:
        yield server


@pytest.fixture
def start(server, serve, tmp_path):
    def start(*flags, flush="100ms", **env):
        return serve("--wandb-project", "p", "--wandb-flush-every", flush, *flags, env=server.env(tmp_path) | env)

    return start


def column(server, key="mfud/step"):
    run = server.run()
    return [row.get(key) for row in run.rows] if run else []


def until_steps(server, steps):
    eventually(lambda: column(server) == list(steps), what=lambda: f"{list(steps)}, not {column(server)}")


def until_ended(server):
    eventually(lambda: server.run() and server.run().exitcode is not None)
    return server.run()


def test_a_job_becomes_one_finished_run_in_the_trainers_group(server, start, tmp_path):
    daemon = start("--sample-every", "100ms", **Nvml(tmp_path, gpus=1).env)
    daemon.until("mfud_device_power_watts")
    ranks = [
        daemon.rank(run="a/b: ü?", group="sweep", rank=n, world_size=16, device={"uuid": gpu_uuid(0)} | peak)
        for n, peak in enumerate([{"peak_tflops": 1000}] * 2)
    ]
    for rank in ranks:
        rank.steady(range(2))
    daemon.until("mfud_steps_total", 1, rank=1)
    energy = daemon.scrape().get("mfud_device_energy_joules_total")
    eventually(lambda: daemon.scrape().get("mfud_device_energy_joules_total") > energy + 300)
    for rank, tokens in zip(ranks, (8000, 4000)):
        for step in (10, 20, 25):
            rank.report(step, step, 8000 + (step - 1) * tokens)
    for rank in ranks:
        rank.bye()

    run = until_ended(server)
    assert (run.exitcode, run.entity, run.project) == (0, ENTITY, "p")
    assert (run.fields["groupName"], run.fields["jobType"], run.fields["host"]) == (
        "sweep",
        "mfud",
        socket.gethostname(),
    )
    assert run.fields["displayName"] == "a/b: ü? (mfud, node of rank 0)"
    assert {"mfud_run": "a/b: ü?", "scope": "node", "world_size": 16}.items() <= run.config.items()
    assert [(row["_step"], row["mfud/step"], row["mfud/ranks"]) for row in run.rows] == [
        (0, 10, 2),
        (1, 20, 2),
        (2, 25, 2),
    ]
    assert column(server, "mfud/mfu") == approx([0.3] * 3)
    assert column(server, "mfud/tokens_per_second_per_device") == approx([6000] * 3)
    assert run.rows[0]["mfud/power_watts"] == approx(daemon.scrape().get("mfud_device_power_watts"), rel=0.1)
    assert run.rows[0]["mfud/peak_memory_bytes"] == daemon.scrape().get("mfud_device_memory_used_bytes")
    assert run.summary["mfud/step"] == 25


def test_an_unknown_figure_is_absent_from_the_row(server, start):
    start().rank(device=None).steady(range(11))
    until_steps(server, [10])
    assert "mfud/mfu" not in server.run().rows[0] and column(server, "mfud/step_seconds") == [1]


def test_only_the_node_of_rank_0_writes(server, start):
    daemon = start()
    daemon.rank(rank=8, world_size=16).steady(range(11))
    daemon.until("mfud_step", 10)
    daemon.stop()
    assert not server.runs


def test_a_node_that_loses_rank_0_to_another_stops_writing(server, start):
    daemon = start()
    first, second = (daemon.rank(rank=n, world_size=4) for n in (0, 1))
    for rank in (first, second):
        rank.steady(range(11))
    until_steps(server, [10])
    first.close()
    daemon.until("mfud_rank_state", 1, rank=0, state="lost")
    newcomer = daemon.rank(rank=2, world_size=4)
    daemon.until("mfud_rank_state", rank=2)
    second.close()
    newcomer.steady(range(21))
    daemon.until("mfud_step", 20)
    daemon.stop()
    assert (column(server), server.run().exitcode) == ([10], None)


def test_every_window_arrives_once_and_in_order_through_faults_and_a_restart(server, start):
    server.fail("Viewer", Fault(500, SOON))
    server.fail("RunResumeStatus", Fault(429, SOON))
    server.fail("UpsertBucket", Fault(409, SOON), Fault(502, SOON, stored=True))
    proxy = Fault(404, SOON | {"X-Wandb-Server": None})
    server.fail("file_stream", Fault(429, SOON), Fault(stored=True), Fault(500, SOON, stored=True), proxy)
    daemon = start()
    rank = daemon.rank(attempt="a", log_every=1, warmup_steps=0)
    rank.steady(range(6))
    eventually(lambda: server.sent("file_stream"))
    rank.steady(range(6, 21))
    until_steps(server, range(1, 21))

    # The restart comes while rows are waiting for a server that fails.
    server.fail("file_stream", Fault(500), Fault())
    failures = daemon.scrape().get("mfud_export_failures_total", sink="wandb")
    rank.steady(range(21, 31))
    eventually(lambda: daemon.scrape().get("mfud_export_failures_total", sink="wandb") > failures)
    assert daemon.stop() == 0
    assert (failures, column(server), server.run().exitcode) == (8, list(range(1, 31)), None)

    rank = daemon.start().rank(attempt="a", log_every=1, warmup_steps=0)
    rank.steady(range(30, 41))
    rank.bye()
    run = until_ended(server)
    assert (column(server), column(server, "_step")) == (list(range(1, 41)), list(range(40)))
    assert (run.exitcode, run.overwritten, set(column(server, "mfud/attempt"))) == (0, [], {1})
    assert column(server, "_runtime") == sorted(column(server, "_runtime"))


def test_a_killed_daemon_resumes_the_same_run(server, start):
    daemon = start()
    daemon.rank(attempt="a").steady(range(21))
    until_steps(server, [10, 20])
    daemon.kill()
    daemon.start().rank(attempt="b", first_step=20).steady(range(20, 31))
    until_steps(server, [10, 20, 30])
    assert column(server, "mfud/attempt") == [1, 1, 2]


def test_a_followed_log_is_not_written_twice_after_a_restart(server, start, tmp_path):
    def lines(steps, milliseconds):
        line = (
            " iteration {}/ 900 | consumed samples: {} | elapsed time per iteration (ms): {} | global batch size: 8 |\n"
        )
        return "".join(line.format(step, 8 * step, milliseconds) for step in steps)

    log = tmp_path / "train.log"
    log.write_text(lines(range(10, 41, 10), 1000.0))
    daemon = start("--follow", log, "--seq-len", 1000, "--devices", 1)
    until_steps(server, [20, 30, 40])
    daemon.stop()
    log.write_text(lines(range(10, 61, 10), 1000.0))
    daemon.start()
    until_steps(server, [20, 30, 40, 50, 60])
    daemon.stop()
    log.write_text(lines(range(10, 31, 10), 1250.0))  # another job's
    daemon.start()
    until_steps(server, [20, 30, 40, 50, 60, 20, 30])
    assert column(server, "mfud/attempt") == [1] * 5 + [2] * 2


def test_a_trainer_that_rewinds_loses_no_rows(server, start):
    daemon = start()
    crashed = daemon.rank(attempt="a", first_step=100)
    crashed.steady(range(100, 151))
    crashed.close()
    daemon.until("mfud_rank_state", 1, state="lost")
    resumed = daemon.rank(attempt="b", first_step=100)
    resumed.steady(range(100, 161))
    resumed.bye()
    assert until_ended(server).exitcode == 0
    assert column(server) == [110, 120, 130, 140, 150, 110, 120, 130, 140, 150, 160]
    assert (column(server, "_step"), column(server, "mfud/attempt")) == (list(range(11)), [1] * 5 + [2] * 6)
    assert column(server, "mfud/mfu") == approx([0.4] * 11)


def test_a_finished_job_that_comes_back_goes_on_in_its_run(server, start):
    daemon = start()
    for first in (0, 10):
        rank = daemon.rank(first_step=first)
        rank.steady(range(first, first + 11))
        rank.bye()
        until_steps(server, range(10, first + 11, 10))
        assert until_ended(server).exitcode == 0


@pytest.mark.heavy
def test_a_job_that_dies_and_stays_away_is_marked_as_failed(server, start):
    rank = start().rank()
    rank.steady(range(11))
    rank.close()
    assert (until_ended(server).exitcode, column(server)) == (1, [10])


@pytest.mark.parametrize(("dies", "exitcode"), [(True, 1), (False, None)])
def test_a_daemon_that_stops_fails_only_a_job_that_died_before(server, start, dies, exitcode):
    daemon = start()
    rank = daemon.rank()
    rank.steady(range(11))
    daemon.until("mfud_step", 10)
    if dies:
        rank.close()
        daemon.until("mfud_rank_state", 1, state="lost")
    assert daemon.stop() == 0
    assert (server.run().exitcode, column(server)) == (exitcode, [10])


CRASH = """
import os, mfud
tracker = mfud.Tracker(run="r", flops_per_token=1e6, device={"peak_tflops": 1})
while tracker.latest is None:
    tracker.add(tokens=100)
    tracker.step()
os._exit(3)
"""


def test_a_crash_under_mfud_run_is_marked_as_failed(server, tmp_path):
    flags = ["--listen", "127.0.0.1:0", "--journal", tmp_path / "journal", "--wandb-project", "p"]
    done = mfud("run", *flags, "--", sys.executable, "-c", CRASH, env=server.env(tmp_path), check=False)
    assert (done.returncode, server.run().exitcode) == (3, 1), done.stderr


def test_rows_are_gathered_between_flushes_and_leave_at_the_end(server, start):
    daemon = start(flush="1h")
    rank = daemon.rank()
    rank.steady(range(11))
    until_steps(server, [10])
    rank.steady(range(11, 51))
    daemon.until("mfud_step", 50)
    daemon.stop()
    assert [(r.history["offset"], len(r.history["content"])) for r in server.sent("file_stream")] == [(0, 1), (1, 4)]


def test_a_quiet_run_sends_heartbeats(server, start):
    start().rank()
    eventually(lambda: len(server.sent("file_stream")) >= 2)
    assert all(request.body == {} for request in server.sent("file_stream"))


@pytest.mark.heavy
def test_it_waits_as_long_as_the_server_asks_and_else_backs_off(server, start):
    server.fail("file_stream", Fault(500), Fault(429, {"Retry-After": "1"}))
    rank = start(flush="1h").rank()
    rank.steady(range(11))
    until_steps(server, [10])
    first, second, third = server.sent("file_stream")
    assert second.time - first.time >= 2 and third.time - second.time >= 1
    assert first.body == second.body == third.body


@pytest.mark.slow
def test_a_full_queue_loses_its_oldest_rows_and_counts_them(server, start):
    server.answering.clear()
    daemon = start()
    daemon.rank(log_every=1, warmup_steps=0).steady(range(16_384 + 101))
    assert daemon.until("mfud_step", 16_484).get("mfud_export_dropped_total", sink="wandb") == 100
    server.answering.set()
    eventually(lambda: server.run() and len(server.run().lines) == 16_384, 120)
    assert column(server) == list(range(101, 16_485))


def test_a_server_that_hangs_holds_up_neither_another_sink_nor_the_end(server, start):
    with Receiver("http/protobuf") as receiver:
        daemon = start(**receiver.env())
        rank = daemon.rank()
        eventually(server.run)
        server.answering.clear()
        rank.steady(range(31))
        receiver.until(lambda export: [point.as_double for point in export.points("mfud_step")] == [30])
        assert daemon.stop() == 0
    assert "3 rows were not delivered in time" in daemon.log


@pytest.mark.parametrize("answer", [None, Fault(200, body={"data": {"viewer": None}})], ids=["401", "no viewer"])
def test_a_wrong_key_gives_one_clear_message(server, start, answer, tmp_path):
    wrong = "f" * 40
    server.fail("Viewer", *[answer] * 9 if answer else [])
    daemon = start("--log-level", "debug", "--journal", tmp_path / "journal", WANDB_API_KEY=wrong)
    daemon.until("mfud_sink_up", 0, sink="wandb")
    for run in "ab":
        daemon.rank(run=run).steady(range(21))
    daemon.until("mfud_export_dropped_total", 4, sink="wandb")
    shown = [daemon.get(path) for path in ("/metrics", "/api/v1/runs", "/")]
    daemon.stop()
    (complaint,) = [line for line in daemon.log.splitlines() if "wandb" in line and "INFO" not in line]
    assert f"{server.url} does not accept the key in WANDB_API_KEY" in complaint
    journal = [file.read_text() for file in (tmp_path / "journal").rglob("*") if file.is_file()]
    assert not any(wrong in text for text in [daemon.log, *shown, *journal])


@pytest.mark.parametrize("status", [200, 403])
def test_a_refused_run_is_not_retried_and_an_echoed_key_is_not_logged(server, start, status):
    credentials = base64.b64encode(f"api:{KEY}".encode()).decode()
    server.fail("UpsertBucket", Fault(status, body={"errors": [{"message": f"no access for {KEY} {credentials}"}]}))
    daemon = start()
    daemon.rank().steady(range(11))
    daemon.until("mfud_export_dropped_total", 1, sink="wandb")
    assert "no access for [key] [key]" in daemon.log and len(server.sent("UpsertBucket")) == 1
    daemon.rank(run="another").steady(range(11))
    until_steps(server, [10])


def test_it_never_writes_into_a_run_that_it_did_not_create(server, start):
    daemon = start(WANDB_RUN_ID="the-trainers")
    daemon.rank().bye()
    ours = until_ended(server)
    assert ours.id != "the-trainers"
    theirs = Run(ours.id, "p", ENTITY, {"config": '{"lr": {"value": 0.1}}'})
    server.runs[ENTITY, "p", ours.id] = theirs
    daemon.rank().steady(range(11))
    daemon.until("mfud_export_dropped_total", 1, sink="wandb")
    assert "mfud did not create it" in daemon.log
    assert (theirs.config, theirs.lines) == ({"lr": 0.1}, {})


def test_netrc_entity_and_group_come_from_the_sdks_places(server, start, tmp_path):
    (tmp_path / "netrc").write_text(f"machine {server.url[7:]}\r\n  login user\r\n  password {KEY}\r\n")
    start(WANDB_API_KEY="", WANDB_ENTITY="a lab", WANDB_RUN_GROUP="g").rank().steady(range(11))
    until_steps(server, [10])
    assert (server.run().entity, server.run().fields["groupName"]) == ("a lab", "g")


def test_without_a_key_the_check_fails_and_the_daemon_goes_on(server, start, tmp_path):
    env = server.env(tmp_path) | {"WANDB_API_KEY": ""}
    checked = mfud("serve", "--check", "--wandb-project", "p", env=env, check=False)
    assert checked.returncode == 2 and "no API key: set WANDB_API_KEY" in checked.stderr
    daemon = start(WANDB_API_KEY="")
    daemon.rank().steady(range(11))
    assert daemon.until("mfud_step", 10).get("mfud_sink_up", sink="wandb") == 0
    assert daemon.log.count("no API key") == 1 and not server.requests


def test_nothing_is_sent_without_the_flag_or_when_offline(server, serve, start, tmp_path):
    for daemon in (serve(env=server.env(tmp_path) | {"WANDB_PROJECT": "p"}), start(WANDB_MODE="offline")):
        daemon.rank().steady(range(11))
        daemon.until("mfud_step", 10)
        daemon.stop()
    assert not server.requests
