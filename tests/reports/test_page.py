"""What the daemon serves for the status page, read without a browser."""

import json
import re
import urllib.request

import pytest

from support.process import eventually


def overview(daemon, run):
    return json.loads(daemon.get(f"/page/overview?run={run}"))["sheets"][0]


def test_the_page_allows_nothing_from_elsewhere(daemon):
    with urllib.request.urlopen(daemon.url, timeout=30) as response:
        policy = response.headers["Content-Security-Policy"]
        assets = re.findall(r'(?:src|href)="([^"]+)"', response.read().decode())
    assert "default-src 'none'" in policy
    assert set(re.findall(r"-src ([^;]+)", policy)) == {"'none'", "'self'"}
    assert len(assets) == 3
    assert all(daemon.get(f"/{asset}") for asset in assets)


def test_a_long_run_is_thinned_and_keeps_its_time(daemon):
    daemon.rank(log_every=1).steady(range(3002))
    daemon.until("mfud_step", 3001)
    recent, whole = overview(daemon, "r")["scopes"]
    assert [point["step"] for point in recent["points"]] == list(range(2852, 3002))
    assert len(whole["points"]) <= 512
    assert sum(point["seconds"] for point in whole["points"]) == 3000
    assert all(point["mfu"] == pytest.approx(0.4) for point in whole["points"])


def test_one_slow_window_is_called_neither_usual_nor_a_regression(daemon):
    rank = daemon.rank()
    rank.steady(range(301))
    daemon.until("mfud_step", 300)
    assert overview(daemon, "r")["verdict"]["title"] == "Running as usual"
    rank.report(310, 320, 310 * 8000)
    daemon.until("mfud_step", 310)
    assert overview(daemon, "r")["verdict"]["title"] == "A slow window"


def test_the_oldest_ended_runs_lose_their_history_and_a_live_one_never_does(daemon):
    daemon.rank(run="live").steady([0, 1, 10])
    for number in range(130):
        rank = daemon.rank(run=f"short{number}")
        rank.steady([0, 1, 10])
        rank.send({"type": "bye"})
        # The answer to a second goodbye shows that the first was read.
        rank.send({"type": "bye"})
        assert rank.reply()["type"] == "error"
        rank.close()
    points = {run: len(overview(daemon, run)["scopes"][0]["points"]) for run in ("live", "short0", "short129")}
    assert points == {"live": 1, "short0": 0, "short129": 1}


@pytest.mark.heavy
def test_the_time_between_two_attempts_is_marked_as_a_restart(daemon):
    first = daemon.rank(attempt="a")
    first.steady([0, 1, 10])
    first.close()
    ended = eventually(lambda: daemon.runs().get("r", {}).get("ended"))
    eventually(lambda: json.loads(daemon.get("/api/v1/runs"))["time"] > ended + 0.7)
    daemon.rank(attempt="b", first_step=10).steady([10, 11, 20], 8, 0.001)
    daemon.until("mfud_step", 20)
    before, after = overview(daemon, "r")["scopes"][0]["points"]
    assert (before["pause"], after["pause"]) == (None, "restart")
    assert after["paused"] > 0.6
