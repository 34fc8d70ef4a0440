"""The chart of a recorded run is that of the live one."""

import json
import re
import time

from pytest import approx

from support.process import mfud


def points(overview):
    (scope,) = [scope for scope in overview["sheets"][0]["scopes"] if scope["name"] == "Whole run"]
    return scope["points"]


def test_a_recorded_chart_shows_restarts_and_every_pause_as_the_live_one_does(serve, tmp_path):
    daemon = serve("--journal", tmp_path)
    first = daemon.rank(attempt="first")
    first.steady([0, 1])
    first.report(10, 15, 80_000, paused={"eval": 2, "checkpoint": 3})
    daemon.until("mfud_step", 10)
    first.close()
    time.sleep(0.8)  # A restart shows from half a second on.
    daemon.rank(attempt="second", first_step=10).steady([10, 11, 20], tokens_per_step=8, seconds_per_step=0.001)
    daemon.until("mfud_step", 20)
    live = points(json.loads(daemon.get("/page/overview")))
    daemon.stop()

    page = mfud("report", tmp_path, "--html", "-").stdout
    recorded = points(json.loads(re.search(r'id="recorded">(.*?)</script>', page)[1]))
    assert [(point["step"], point["pause"]) for point in recorded] == [(10, "checkpoint, eval"), (20, "restart")]
    assert recorded[0]["paused"] == 5
    for shown, expected in zip(recorded, live, strict=True):
        assert shown == approx(expected, abs=0.01)
