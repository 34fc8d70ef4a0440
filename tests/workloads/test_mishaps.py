"""Recording where something goes wrong around it, and the other ways to a count."""

import json
import os
import subprocess
import sys

import pytest
from pytest import approx

from support.process import ROOT, mfud

pytestmark = pytest.mark.torch
# Six rows through layers of 20 to 50 to 5. The first one's input needs no gradient.
STEP_FLOPS = 6 * (4 * 20 * 50 + 6 * 50 * 5)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tmp_path_factory.mktemp(name) for name in ("client", "work", "temporary")}


@pytest.fixture(scope="module")
def results(folders):
    mfud("install-client", folders["client"])
    folders["temporary"].chmod(0o555)
    env = os.environ | {"PYTHONPATH": f"{folders['client']}:{ROOT / 'tests'}", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "workloads.mishaps", folders["temporary"]]
    done = subprocess.run(command, cwd=folders["work"], env=env, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0 and "failed, and training goes on" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def flops(results, name):
    return results[name]["run"]["ranks"][0]["model_flops"]


@pytest.mark.parametrize("name", ["dead", "late", "read_only_folder", "no_room"])
def test_training_is_unharmed_and_no_file_is_left(results, folders, name):
    assert results[name]["result"][:20] == results["alone"]
    assert not [*folders["work"].iterdir(), *folders["temporary"].iterdir()]


def test_a_recording_needs_no_folder(results):
    assert flops(results, "read_only_folder") == approx(19 * STEP_FLOPS)


def test_a_recording_that_found_no_room_gives_no_number(results):
    assert not flops(results, "no_room")
    assert "cut short" in results["no_room"]["run"]["unrecorded"][0]


def test_a_recording_stops_growing_between_calls_of_models(results):
    assert len(results["endless_call"]["result"]) == 5


def test_a_daemon_that_starts_late_gets_a_recording(results):
    run = results["late"]["run"]
    assert (run["flops_source"], run["unrecorded"]) == ("recorded", [])
    assert flops(results, "late") >= 10 * STEP_FLOPS and flops(results, "late") % STEP_FLOPS == approx(0, abs=1e-3)


def test_a_restarted_daemon_needs_no_new_recording(results):
    under_first, under_second = results["restart"]["result"]
    assert under_first > 0 and under_second == 0
    assert flops(results, "restart") >= 19 * STEP_FLOPS


def test_updates_of_one_group_at_a_time_are_one_step(results):
    assert results["once_for_each_group"]["run"]["step"] == 20
    assert flops(results, "once_for_each_group") == approx(19 * STEP_FLOPS)


def test_measure_and_the_live_count_agree(results):
    assert flops(results, "measured") == approx(4 * results["measured"]["result"])


@pytest.mark.parametrize("name", ["frozen_layers", "second_adapter"])
def test_a_tracker_counts_what_its_module_trains(results, name):
    # Two layers, three rows, four steps: each hidden pair of 20 tokens spares two products of width 32, in each pass.
    passes = {"frozen_layers": 1 + 3, "second_adapter": 3 + 3}[name]
    hidden = passes * 3 * 4 * (20 * 19 // 2) * 2 * 2 * 32
    assert flops(results, name) == approx(results[name]["result"] - hidden, rel=0.01)
