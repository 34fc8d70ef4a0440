"""`mfud status`, against a real daemon."""

# ruff: noqa: RUF001

import http.server
import json
import re
import threading

import pytest

from support.process import eventually, free_port, mfud


def status(daemon, *flags):
    return mfud("status", "--listen", daemon.address, *flags).stdout


def row(text, name):
    """The cells after `name`, in the one line that begins with it."""
    (line,) = re.findall(rf"^ *{re.escape(name)}  +(.*)$", text, re.MULTILINE)
    return re.split(r"  +", line)


def test_an_empty_daemon_says_what_to_do(daemon):
    assert "No run is reporting" in status(daemon)
    assert "mfud.Tracker" in mfud("status", env={"MFUD_LISTEN": daemon.address}).stdout
    assert json.loads(mfud("status", "--listen", f"{daemon.url}/", "--json").stdout)["runs"] == []


def test_a_run_has_its_figures_breakdown_regression_and_ranks(daemon):
    rank = daemon.rank()
    for step in [0, 1, *range(10, 401, 10)]:
        late = 0.25 * max(step - 300, 0)
        rank.report(step, step + late, 8000 * step, data_wait=late)
    daemon.until("mfud_step", 400)
    text = status(daemon)
    assert text.startswith("r: training at step 400\n")
    assert row(text, "MFU") == ["32.0%", "37.6%"]  # 0.4 / 1.25, and 0.4 * 399 / 424
    assert row(text, "Tokens/s per device")[0] == "6,400"
    assert row(text, "Data wait") == ["20.0%", "5.9%"]  # 25 s of 425
    assert row(text, "Warm-up") == ["-", "0.2%"]
    assert "Data wait, rank 0 (going on): MFU fell from 40% to 32% at step 310" in text
    assert "█" * 30 + "▆" * 10 in text
    assert row(text, "0") == ["training", "400", "32.0%", "20.0%"]
    working = "    = (80,000 tokens × 50.00 GFLOP) / (1,000 TFLOP/s × 12.5 device-seconds)\n    = 32.0%\n"
    assert working not in text
    assert working in status(daemon, "--explain")


def test_runs_are_listed_and_chosen_by_name(daemon):
    odd = "b\x1b[2J\n&run=a"
    daemon.rank(run="alpha").steady([0, 1, 10])
    daemon.rank(run=odd, flops_per_token=None).steady([0, 1, 10])
    eventually(lambda: [run["step"] for run in daemon.runs().values()] == [10, 10])
    text = status(daemon)
    assert row(text, "alpha") == ["Learning the baseline", "40.0%"]
    assert row(text, r"b\u{1b}[2J\n&run=a") == ["No model was given", "-"]
    chosen = status(daemon, "--run", odd)
    assert "\nNo model was given: " in chosen
    assert "\x1b" not in text + chosen
    (run,) = json.loads(status(daemon, "--run", "alpha", "--json"))["runs"]
    assert (run["run"], run["mfu"]) == ("alpha", pytest.approx(0.4))
    for flags in [], ["--json"]:
        done = mfud("status", "--listen", daemon.address, "--run", "alpah", *flags, check=False)
        assert (done.returncode, done.stdout) == (2, "")
        assert "did you mean `alpha`?" in done.stderr


def test_of_many_ranks_those_that_stand_out_are_listed(daemon):
    ranks = [daemon.rank(rank=number, world_size=40) for number in range(40)]
    eventually(lambda: len(daemon.runs().get("r", {}).get("ranks", [])) == 40)
    for number, rank in enumerate(ranks):
        for step in 0, 1, 10:
            rank.report(step, step, 8000 * step, data_wait=step * (0.5 if number == 33 else 0.01))
    daemon.until("mfud_step", 10)
    text = status(daemon)
    assert row(text, "33")[-1] == "50.0%"
    assert "and 24 more, which --all lists" in text
    assert len(re.findall(r"^  \d+ +training", status(daemon, "--all"), re.MULTILINE)) == 40


def test_without_a_daemon_it_says_where_it_looked():
    address = f"127.0.0.1:{free_port()}"
    done = mfud("status", "--listen", address, check=False)
    assert done.returncode == 2
    assert f"no daemon answers at {address}" in done.stderr


def test_another_server_is_not_taken_for_a_daemon():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        done = mfud("status", "--listen", f"127.0.0.1:{server.server_port}", check=False)
    assert done.returncode == 2
    assert "is not mfud" in done.stderr
