"""The client beside a daemon that is absent, late, frozen, killed or restarted."""

import json
import os
import signal
import threading

import pytest
from training.wire import BASE, python

import mfud
from support.daemon import Daemon
from support.process import eventually

pytest_plugins = ["training.fixtures"]
pytestmark = pytest.mark.usefixtures("said")


def mfu(scrape):
    return scrape.get("mfud_model_flops_total") / scrape.get("mfud_peak_flops_total")


def test_without_a_daemon_it_warns_once_and_finds_one_that_comes_late(clock, said):
    daemon = Daemon()
    try:
        tracker = mfud.Tracker(**BASE, socket=daemon.socket)
        clock.steps(tracker, 30)
        assert tracker.latest is None
        assert len(said()) == 1 and str(daemon.socket) in said()[0]
        daemon.start()
        clock.steps(tracker, 10)
        assert mfu(daemon.until("mfud_tokens_total", 80_000)) == pytest.approx(0.4)
    finally:
        daemon.close()


def test_a_restarted_daemon_counts_each_step_since_and_none_before(daemon, clock):
    tracker = mfud.Tracker(**BASE, socket=daemon.socket)
    clock.steps(tracker, 30)
    daemon.until("mfud_tokens_total", 240_000)
    daemon.kill()
    daemon.start()
    clock.steps(tracker, 10)
    assert mfu(daemon.until("mfud_tokens_total", 80_000)) == pytest.approx(0.4)


def test_a_frozen_daemon_costs_bounded_memory_and_loses_no_totals(daemon, clock):
    tracker = mfud.Tracker(**BASE, socket=daemon.socket)
    daemon.until("mfud_rank_state")
    daemon.freeze()
    clock.steps(tracker, 20_000)
    assert 0 < len(tracker._recorder.link.backlog) < 100_000
    tracker.close()
    daemon.thaw()
    scrape = daemon.until("mfud_rank_state", 1, state="finished")
    assert (scrape.get("mfud_tokens_total"), mfu(scrape)) == (20_000 * 8000, pytest.approx(0.4))
    assert scrape.sum("mfud_rejected_messages_total") == 0


def test_a_hello_larger_than_the_socket_takes_arrives_whole(recorder, clock):
    config = {"id2label": {str(index): "label" * 10 for index in range(40_000)}}
    tracker = recorder.tracker(config, device="cpu")
    clock.steps(tracker, 3)
    messages = []
    reader = threading.Thread(target=lambda: messages.extend(recorder.messages()))
    reader.start()
    eventually(lambda: tracker.latest or not tracker._recorder.link.backlog)
    tracker.close()
    reader.join()
    assert messages[0]["model"] == config
    assert [message.get("step") for message in messages[1:]] == [0, 1, 2, 3, 3, None]


def test_an_error_reply_appears_once(daemon, clock, said):
    tracker = mfud.Tracker(**BASE, socket=daemon.socket, mode="sideways")
    for _ in range(3):
        clock.steps(tracker, 20)
        eventually(lambda: tracker.latest or said())
    assert sum("sideways" in message for message in said()) == 1
    assert len(said()) == len(set(said())) <= 2  # the other says that reports need a hello


def test_replies_in_pieces_and_garbage_are_survived(recorder, said):
    tracker = recorder.tracker(device="cpu")
    with recorder.accept() as connection:
        for piece in (b"\xff\n[1]\n" + b"[" * 9000 + b'\n{"type":"win', b'dow","step":10}\n{"type":"window"'):
            connection.sendall(piece)
            latest = tracker.latest
        connection.sendall(b',"step":20}\n' + json.dumps({"type": "error", "message": "a\x1b[2J"}).encode() + b"\n")
        assert (latest["step"], tracker.latest["step"]) == (10, 20)
    assert said() == ["mfud: the daemon says: a\\x1b[2J"]


def test_a_tracker_whose_rank_was_taken_over_does_not_fight_back(daemon, clock, said):
    older = mfud.Tracker(**BASE, socket=daemon.socket)
    daemon.until("mfud_rank_state")
    newer = mfud.Tracker(**BASE, socket=daemon.socket)
    eventually(lambda: older.latest or said())
    for tracker in (older, newer):
        clock.steps(tracker, 10)
        tracker.close()
    assert daemon.until("mfud_rank_state", 1, state="finished").get("mfud_tokens_total") == 80_000
    assert len(said()) == 1 and "MFUD_RUN" in said()[0]


def test_a_dead_daemon_does_not_kill_a_trainer_with_default_sigpipe():
    script = """
import os, signal, socket, tempfile, mfud
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
with tempfile.TemporaryDirectory() as folder:
    server = socket.socket(socket.AF_UNIX)
    server.bind(folder + "/socket")
    server.listen()
    tracker = mfud.Tracker(socket=folder + "/socket", log_every=1)
    server.accept()[0].close()
    server.close()
    for _ in range(5):
        tracker.step()
print("alive")
"""
    assert python(script).stdout == "alive\n"


def test_a_forked_worker_neither_says_bye_nor_hides_its_parents_death(daemon):
    script = """
import os, signal, sys, time, mfud
tracker = mfud.Tracker()
if os.fork() == 0:
    tracker.step()
    sys.exit()
os.wait()
if (worker := os.fork()) == 0:
    os.close(1), os.close(2)
    time.sleep(120)
    os._exit(0)
print(worker, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    worker = int(python(script, check=False, MFUD_SOCKET=daemon.socket).stdout)
    try:
        assert daemon.until("mfud_rank_state", 1, state="lost").sum("mfud_steps_total") == 0
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_crash_sends_the_last_totals_and_shows_as_lost(daemon):
    script = "import mfud; t = mfud.Tracker()\nfor _ in range(3): t.add(tokens=5); t.step()\nraise MemoryError"
    assert python(script, check=False, MFUD_SOCKET=daemon.socket).returncode == 1
    assert daemon.until("mfud_rank_state", 1, state="lost").get("mfud_tokens_total") == 15
