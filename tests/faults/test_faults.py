"""Faults in a seeded order. The trainers' results never change, and after each fault every figure is exact.

`MFUD_TEST_SEED` chooses another order and other sizes.
"""

import contextlib
import fcntl
import json
import os
import random
import re
import resource
import shutil
import subprocess
import threading
import time

import pytest
from pytest import approx
from training.wire import python

from faults.job import Job
from faults.strain import limited, request_for, scrapers
from support.daemon import Daemon
from support.journal import report
from support.otlp import Receiver
from support.process import BINARY, eventually, free_port
from support.tools import debian
from support.wandb_server import WandbServer

SEED = int(os.environ.get("MFUD_TEST_SEED", "1"))


def restart_job(job, draw):
    """Every rank is killed in the middle of a line, and the job resumes from a checkpoint with another world size."""
    sizes = {1, 2, 3} - {len(job.trainers)}
    job.tell("die", draw.randrange(1, 50))
    job.end()
    job.start(draw.choice(sorted(sizes)), first_step=job.step - draw.randrange(20))
    job.train(draw.randrange(1, 30))


def elastic_restart(job, draw):
    job.train(draw.randrange(30))
    restart_job(job, draw)


def daemon_killed(job, draw):
    job.daemon.kill()
    job.train(draw.randrange(30))
    job.daemon.start()
    job.forget()


def daemon_frozen(job, draw):
    job.daemon.freeze()
    job.train(draw.randrange(1500, 2000))  # more reports than the socket and the client hold
    job.daemon.thaw()


def job_restarted_beside_a_frozen_daemon(job, draw):
    job.daemon.freeze()
    job.train(draw.randrange(180, 220))  # fewer than the socket holds, so the killed ranks have lost none
    restart_job(job, draw)
    job.daemon.thaw()


def socket_deleted(job, draw):
    job.daemon.socket.unlink()
    eventually(job.daemon.socket.exists)
    elastic_restart(job, draw)


def socket_folder_deleted(job, draw):
    shutil.rmtree(job.daemon.folder)
    job.train(draw.randrange(30))
    eventually(job.daemon.socket.exists)
    (job.daemon.folder / "log").touch()
    restart_job(job, draw)


def daemon_out_of_files(job, draw):
    with limited(job.daemon, resource.RLIMIT_NOFILE, 3):
        elastic_restart(job, draw)


def trainers_out_of_files(job, draw):
    job.tell("starve", 1)
    daemon_killed(job, draw)
    job.train(draw.randrange(1, 30))
    job.forget()
    job.tell("starve", 0)


def disk_full(job, _):
    """No file of the daemon's can grow: neither its journal nor its log."""
    failures = job.daemon.scrape().get("mfud_export_failures_total", sink="journal")
    with limited(job.daemon, resource.RLIMIT_FSIZE, 0):
        job.check()
        eventually(lambda: job.daemon.scrape().get("mfud_export_failures_total", sink="journal") > failures)


def scrapers_stuck(job, draw):
    whole = request_for("/metrics")
    requests = [draw.choice([whole * 5, whole[: draw.randrange(1, len(whole))]]) for _ in range(70)]
    with scrapers(job.daemon, requests):
        job.check()


def client_floods(job, draw):
    flooder, enough = job.daemon.rank(run="flood", replies=True, log_every=1), threading.Event()
    noise = draw.randbytes(2000).replace(b"\n", b"") + b"\n"

    def flood():
        step = 0
        while not enough.is_set():
            flooder.steady([step := step + 1])
            flooder.send(noise * 10)

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        job.daemon.until("mfud_step", run="flood")
        job.check()
    finally:
        enough.set()
        thread.join()
        flooder.close()


FAULTS = [
    elastic_restart,
    daemon_killed,
    daemon_frozen,
    job_restarted_beside_a_frozen_daemon,
    socket_deleted,
    socket_folder_deleted,
    daemon_out_of_files,
    trainers_out_of_files,
    disk_full,
    scrapers_stuck,
    client_floods,
]


@pytest.mark.parametrize("seed", [SEED, *(pytest.param(SEED + more, marks=pytest.mark.heavy) for more in (1, 2))])
@pytest.mark.slow
def test_every_fault_in_turn_while_both_sinks_hang(serve, tmp_path, seed):
    draw, journal = random.Random(seed), tmp_path / "journal"
    with WandbServer() as wandb, Receiver("http/protobuf") as otlp:
        wandb.answering.clear()
        otlp.answering.clear()
        daemon = serve("--journal", journal, "--wandb-project", "p", env=wandb.env(tmp_path) | otlp.env())
        job = Job(daemon, seed)
        try:
            job.check()
            eventually(lambda: wandb.requests and otlp.attempts)
            for fault in draw.sample(FAULTS, len(FAULTS)):
                print(fault.__name__)
                fault(job, draw)
                job.check()
        finally:
            statuses = job.end()
        assert set(statuses) == {0}
        assert daemon.stop() == 0
    # Kills and the full disk leave gaps in the journal, but it never holds a token twice.
    assert 0 < sum(run["tokens"] for run in report(journal)["runs"] if run["run"] == "r") <= job.tokens_trained


@pytest.mark.heavy
def test_a_wall_clock_that_jumps_enters_no_figure(serve, tmp_path):
    offset = tmp_path / "offset"
    offset.write_text("+0")
    prefix = debian("faketime", "faketime", "libfaketime").parents[1]
    library = next(prefix.glob("lib*/**/faketime/libfaketimeMT.so.1"))
    faked = {
        "LD_PRELOAD": library,
        "FAKETIME_TIMESTAMP_FILE": offset,
        "FAKETIME_NO_CACHE": 1,
        "FAKETIME_DONT_FAKE_MONOTONIC": 1,
    }
    daemon = serve("--linger", "1h", "--stall-after", "10m", env=faked)
    script = """
import os, pathlib, select, time, mfud
offset = pathlib.Path(os.environ["FAKETIME_TIMESTAMP_FILE"])
for attempt in range(2):
    with mfud.Tracker(run="r", first_step=20 * attempt, flops_per_token=1e6, device={"peak_tflops": 1}) as tracker:
        for jump, steps in (("+400d", 10), ("-400d", 20)):
            offset.with_suffix(".new").write_text(jump)
            offset.with_suffix(".new").replace(offset)
            print(time.time())
            for _ in range(10):
                tracker.add(tokens=100)
                tracker.step()
            while (tracker.latest or {}).get("step") != 20 * attempt + steps:
                select.select([], [], [], 0.01)
"""
    began = time.monotonic()
    ahead, behind, *_ = map(float, python(script, MFUD_SOCKET=daemon.socket, **faked).stdout.split())
    scrape = daemon.until("mfud_rank_state", 1, state="finished")
    elapsed = time.monotonic() - began

    assert ahead - behind == approx(800 * 86_400, rel=1e-3)
    assert len({line[:4] for line in daemon.log.splitlines()}) == 3, "the log shows that the daemon's clock jumped"
    assert all(0 < sample.value < elapsed for sample in scrape.all("mfud_time_seconds_total"))
    assert (scrape.get("mfud_tokens_total"), scrape.get("mfud_model_flops_total")) == (4000, 3800e6)
    assert scrape.get("mfud_peak_flops_total") == approx(1e12 * scrape.get("mfud_time_seconds_total", phase="train"))
    assert "stalled" not in daemon.log


@contextlib.contextmanager
def launched(*wrapper, **options):
    """A daemon whose process the test sets up itself."""
    daemon = Daemon()
    daemon.address = f"127.0.0.1:{free_port()}"
    command = [*wrapper, BINARY, "serve", "--socket", daemon.socket, "--listen", daemon.address]
    try:
        daemon.process = subprocess.Popen(command, **options)
        eventually(lambda: daemon.get("/healthz"))
        yield daemon
    finally:
        daemon.close()


def test_a_log_that_nobody_reads_holds_nothing_up_and_says_what_it_dropped():
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 16 << 10)
    with open(reader, "rb", buffering=0) as log, open(writer, "wb") as stderr, launched(stderr=stderr) as daemon:
        rank = daemon.rank(log_every=1, warmup_steps=0)
        rank.steady(range(501))
        daemon.until("mfud_step", 500)
        text = log.read(1 << 20).decode()
        rank.steady([501])
        daemon.until("mfud_step", 501)
        text += log.read(1 << 20).decode()
        assert text.count("MFU 40%") + int(re.search(r"lines dropped: (\d+)", text)[1]) == 501
        assert daemon.stop() == 0


def test_ranks_leave_files_for_a_scrape_under_a_low_hard_limit():
    with launched("sh", "-c", 'ulimit -n 100 && exec "$@"', "sh", stderr=subprocess.DEVNULL) as daemon:
        ranks = [daemon.connect() for _ in range(120)]
        assert "limit on open files" in ranks[-1].reply()["message"]
        assert daemon.scrape().get("mfud_rejected_messages_total", reason="limit") == 70


@pytest.mark.parametrize("hello_bytes", [0, 10_000, 20_000])
def test_attempts_that_waited_together_are_each_read_to_the_end_and_in_order(daemon, hello_bytes):
    daemon.freeze()
    for first in range(0, 4000, 1000):
        rank = daemon.rank(first_step=first, log_every=1000, note="x" * hello_bytes)
        reports = ({"type": "step", "step": step, "t": step, "tokens": step} for step in range(first, first + 1001))
        rank.send("".join(json.dumps(report) + "\n" for report in reports).encode())
    daemon.thaw()
    assert daemon.until("mfud_step", 4000).get("mfud_tokens_total") == 4000
