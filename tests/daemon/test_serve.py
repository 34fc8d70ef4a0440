"""The daemon's life: its socket, its start and its end."""

import contextlib
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import urllib.error
import urllib.request

import pytest

from support.process import BINARY, eventually, mfud
from support.prometheus import promtool


def refused(*flags):
    done = mfud("serve", "--listen", "127.0.0.1:0", *flags, check=False, timeout=60)
    assert done.returncode != 0
    return done.stderr


def test_a_window_is_logged_served_and_sent_back(daemon):
    rank = daemon.rank(replies=True)
    rank.steady([0, 1, 10])
    reply = rank.reply()
    assert (reply["type"], reply["step"], reply["mfu"]) == ("window", 10, pytest.approx(0.4))
    assert daemon.runs()["r"]["window"]["mfu"] == pytest.approx(0.4)
    assert daemon.scrape().get("mfud_mfu_ratio", run="r") == pytest.approx(0.4)
    assert "r: step 10, MFU 40%, 400.0 TFLOP/s per device, 8,000 tokens/s per device, 1.000 s per step" in daemon.log
    assert daemon.get("/healthz") == "ok\n"


def test_the_routes_are_read_only(daemon):
    with pytest.raises(urllib.error.HTTPError, match="405"):
        urllib.request.urlopen(f"{daemon.url}/api/v1/runs", data=b"{}")


def test_promtool_accepts_the_metrics_and_names_stay_text(daemon):
    name = 'a"b\\c\n\x1b[31m<é>'
    rank = daemon.rank(run=name, model="llama-3.1-8b", flops_per_token=None, seq_len=8000, device={"name": name})
    rank.steady([0, 1])
    rank.report(10, 12, 80_000, paused={name: 2}, data_wait=1, forward=3)
    daemon.rank().steady([0, 1, 10])
    daemon.until("mfud_step", 10, run="r")
    scrape = daemon.until("mfud_step", 10, run=name)
    assert scrape.get("mfud_time_seconds_total", run=name, phase=name) == 2
    assert "\x1b" not in daemon.log
    assert all(line[:4].isdigit() for line in daemon.log.splitlines())
    checked = subprocess.run([promtool(), "check", "metrics"], input=scrape.text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, "", "")


def test_many_ranks_of_many_runs_report_at_once(daemon):
    ranks = {
        (run, rank): daemon.rank(run=f"run{run}", rank=rank, world_size=16)
        for run in range(1, 21)
        for rank in range(16)
    }
    eventually(lambda: len(daemon.scrape().all("mfud_rank_info")) == len(ranks))
    for step in (0, 1, 10, 20):
        for (run, _), rank in ranks.items():
            rank.steady([step], tokens_per_step=400 * run)
    scrape = eventually(lambda: (scrape := daemon.scrape()).sum("mfud_step") == 20 * 20 and scrape)
    for run in range(1, 21):
        assert scrape.get("mfud_mfu_ratio", run=f"run{run}") == pytest.approx(0.02 * run)
        assert scrape.sum("mfud_tokens_total", run=f"run{run}") == 16 * 20 * 400 * run


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_what_was_sent_and_exits_0(daemon, how):
    daemon.freeze()
    rank = daemon.rank()  # not even accepted yet
    rank.steady([0, 1, *range(10, 101, 10)])
    daemon.process.send_signal(how)
    daemon.thaw()
    assert daemon.process.wait(30) == 0
    assert daemon.log.count("MFU 40%") == 10
    assert not daemon.socket.exists()


def test_drain_waits_for_one_last_scrape(serve):
    daemon = serve("--drain", "5m")
    rank = daemon.rank()
    rank.steady([0, 1, 7])
    rank.bye()
    daemon.process.terminate()
    daemon.until_logged("last scrape")
    daemon.until_logged("finished")
    assert daemon.get("/healthz") == "ok\n"
    assert daemon.scrape().get("mfud_rank_state", state="finished") == 1
    assert daemon.process.wait(30) == 0


def test_another_scraper_does_not_end_the_drain(serve):
    daemon = serve("--drain", "5m")
    daemon.scrape()
    daemon.process.terminate()
    daemon.until_logged("last scrape")
    for _ in range(20):
        urllib.request.urlopen(urllib.request.Request(f"{daemon.url}/metrics", headers={"User-Agent": "curl"})).read()
    assert daemon.scrape().get("mfud_build_info") == 1
    assert daemon.process.wait(30) == 0


def test_drain_ends_without_a_scrape_too(serve):
    assert serve("--drain", "300ms").stop() == 0


def test_a_leftover_socket_is_replaced(daemon):
    daemon.kill()
    assert daemon.socket.exists()
    daemon.start().rank().steady([0, 1, 10])
    daemon.until("mfud_step", 10)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_live_daemons_socket_is_left_alone(daemon, frozen):
    if frozen:
        daemon.freeze()
    assert "already running" in refused("--socket", daemon.socket)
    daemon.thaw()
    daemon.rank().steady([0, 1, 10])
    daemon.until("mfud_step", 10)


def test_another_file_is_never_replaced(daemon):
    notes = daemon.folder / "notes"
    notes.write_text("mine")
    assert "not a socket" in refused("--socket", notes)
    assert notes.read_text() == "mine"


def test_a_path_too_long_for_a_socket_is_named(tmp_path):
    assert "too long" in refused("--socket", tmp_path / ("x" * 108))


def test_a_port_in_use_is_named_and_leaves_no_socket(daemon):
    done = mfud("serve", "--socket", daemon.folder / "second", "--listen", daemon.address, check=False, timeout=60)
    assert done.returncode != 0
    assert daemon.address in done.stderr
    assert not (daemon.folder / "second").exists()


@pytest.mark.parametrize(("flags", "mode"), [([], 0o660), (["--socket-mode", "0666"], 0o666)])
def test_the_sockets_mode(serve, flags, mode):
    assert stat.S_IMODE(serve(*flags).socket.stat().st_mode) == mode


def test_a_deleted_socket_folder_is_made_again(daemon):
    shutil.rmtree(daemon.folder)
    eventually(daemon.socket.exists)
    (daemon.folder / "log").touch()
    daemon.rank().steady([0, 1, 10])
    daemon.until("mfud_step", 10)


def test_scrapers_that_never_finish_lock_nobody_out(daemon):
    host, port = daemon.address.split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection((host, int(port)))).sendall(b"GET /metrics HTTP/1.1\r\nHo")
        assert daemon.scrape().get("mfud_build_info") == 1
        assert daemon.stop() == 0


def test_the_demo_shows_a_simulated_job_of_eight_ranks(serve):
    demo = serve(command="demo")
    scrape = demo.until("mfud_mfu_ratio")
    (run,) = demo.runs().values()
    assert "simulated" in run["run"]
    assert (run["simulated"], len(run["ranks"]), scrape.get("mfud_run_simulated")) == (True, 8, 1)
    assert 0.35 < scrape.get("mfud_mfu_ratio") < 0.45
    # The first MFU is due within five seconds on the job's own clock, however loaded this machine is.
    first = next(line for line in demo.log.splitlines() if "MFU" in line)
    assert "step 3," in first
    assert (
        scrape.get("mfud_time_seconds_total", rank=0, phase="warmup") + 2 * scrape.get("mfud_step_duration_seconds") < 5
    )
    assert demo.stop() == 0
    assert "finished" in demo.log


def test_completions_know_the_daemons_flags():
    assert "--stall-after" in mfud("completions", "bash").stdout


def test_a_regression_that_a_further_drop_replaces_is_logged_as_over(serve):
    daemon = serve()
    rank = daemon.rank(log_every=1, warmup_steps=0)
    t = wait = 0.0
    rank.report(0, t, 0, data_wait=wait)
    for step, (seconds, waited) in enumerate([(1, 0)] * 20 + [(1.2, 0)] * 10 + [(2, 0.8)] * 10, 1):
        t, wait = t + seconds, wait + waited
        rank.report(step, t, 8000 * step, data_wait=wait)
    daemon.until_logged("at step 31: rank 0 waits")
    assert "the regression of step 21 is over at step 31" in daemon.log.split("at step 31: rank 0 waits")[0]


def test_a_rank_that_a_restart_has_moved_away_is_no_longer_lost(serve, tmp_path):
    daemon = serve("--stall-after", "1ms", "--journal", tmp_path)
    stays, moves = (daemon.rank(rank=n, world_size=2, attempt="a") for n in (0, 1))
    moves.steady(range(11))
    moves.close()
    daemon.until("mfud_rank_state", 1, rank=1, state="lost")
    stays.steady(range(21))
    assert daemon.until("mfud_step", 20).get("mfud_rank_state", rank=1, state="lost") == 1

    stays.close()
    again = daemon.rank(rank=0, world_size=2, attempt="b", first_step=20, warmup_steps=0)
    again.steady([20])
    daemon.until("mfud_rank_state", 1, rank=0, state="stalled")  # so `--stall-after` has passed
    again.steady([30])
    scrape = daemon.until("mfud_step", 30)
    assert (scrape.all("mfud_rank_state", rank=1), scrape.get("mfud_tokens_total", rank=1)) == ([], 80_000)
    again.bye()
    daemon.until_logged("r: finished")
    daemon.stop()
    [run] = json.loads(mfud("report", tmp_path, "--json").stdout)["runs"]
    assert run["state"] == "finished" and "cover 1 of 2 ranks" in run["notes"][0]


def test_a_closed_pipe_is_no_panic():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([BINARY, "devices"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


@pytest.mark.parametrize("where", ["between_steps", "in_steps"])
def test_a_rank_that_cannot_time_its_pauses_has_mfu_and_no_goodput(serve, tmp_path, where):
    daemon = serve("--journal", tmp_path)
    rank = daemon.rank()
    rank.steady([0, 1])
    rank.report(10, 10, 80_000, hidden_pauses=where)
    scrape = daemon.until("mfud_goodput_unavailable", 1, reason=f"pauses_{where}")
    assert scrape.get("mfud_mfu_ratio") == pytest.approx(0.4)
    live = daemon.runs()["r"]["total"]
    daemon.stop()
    (replayed,) = json.loads(mfud("report", "--json", tmp_path).stdout)["runs"]
    for figures in (live, replayed):
        assert (figures["goodput"], figures["goodput_unavailable"]["reason"]) == (None, f"pauses_{where}")
