"""`Tracker(wandb=...)` with the real SDK and the real daemon. The W&B server is a stand-in."""

import pytest
from training.wire import BASE, python

import mfud
from support.daemon import Daemon
from support.wandb_server import WandbServer

pytest_plugins = ["training.fixtures"]

# The ways in which trainers log: with their own step, with the SDK's, and committing at once.
STYLES = ["own-step", "sdk-step", "commit"]
TRAINER = """
import time, mfud, wandb

mfud._recorder._CLOSING_POLLS *= 60  # for a loaded machine
for style in ("own-step", "sdk-step", "commit"):
    for option in ("off", "on"):
        run = wandb.init(project="p", name=f"{style}-{option}", group="sweep")
        chosen = option == "on" and (run if style == "commit" else True)
        tracker = mfud.Tracker(run=run.name, flops_per_token=1e3, device={"peak_tflops": 1}, log_every=4, wandb=chosen)
        for step in range(1, 13):
            tracker.add(tokens=8)
            tracker.step()
            # The last window is left for `close` to wait for.
            while step in (4, 8) and (tracker.latest or {}).get("step") != step:
                time.sleep(0.01)
            where = {"own-step": {"step": step}, "sdk-step": {}, "commit": {"step": step, "commit": True}}[style]
            run.log({"loss": 1 / step}, **where)
        tracker.close()
        run.finish()
"""


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    daemon = Daemon().start()
    try:
        with WandbServer() as server:
            done = python(TRAINER, MFUD_SOCKET=daemon.socket, **server.env(tmp_path_factory.mktemp("wandb")))
            assert "mfud:" not in done.stderr
            return {run.fields["displayName"]: run.rows for run in server.runs.values()}
    finally:
        daemon.close()


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_the_trainers_rows_and_steps_are_the_same_with_the_option_as_without(rows, style):
    def own(name):
        return [(row["_step"], row["loss"]) for row in rows[name] if "loss" in row]

    assert own(f"{style}-on") == own(f"{style}-off")
    assert len(own(f"{style}-on")) == 12
    assert all("loss" in row for row in rows[f"{style}-on"][:12])  # only the last window may follow in a row of its own


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_each_window_is_logged_once_with_its_own_step(rows, style):
    windows = [row for row in rows[f"{style}-on"] if "mfud/mfu" in row]
    assert [row["mfud/step"] for row in windows] == [4, 8, 12]
    for row in windows:
        assert row["mfud/mfu"] == pytest.approx(8 * 1e3 / row["mfud/step_seconds"] / 1e12)
    assert not any("mfud/mfu" in row for row in rows[f"{style}-off"])


def test_without_a_run_it_warns_once_and_trains_on(daemon, clock, said):
    with mfud.Tracker(**BASE, socket=daemon.socket, wandb=True) as tracker:
        clock.steps(tracker, 20)
        daemon.until("mfud_step", 20)
    assert tracker.latest["step"] == 20
    assert len(said()) == 1 and "wandb.init()" in said()[0]


def test_the_trainers_group_goes_to_the_daemon(recorder, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_GROUP", "sweep")
    assert recorder.hello()["group"] == "sweep"
