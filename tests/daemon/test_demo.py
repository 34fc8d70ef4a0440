"""`mfud demo`: its simulated devices, and its story."""

import json

import pytest

from support.hardware import Nvml
from support.process import eventually, mfud


def test_its_devices_say_that_they_are_simulated_and_no_real_one_is_read(serve, tmp_path):
    demo = serve("--sample-every", "10ms", command="demo", env=Nvml(tmp_path, gpus=2).env)
    scrape = demo.until("mfud_ofu_ratio")
    hardware = json.loads(demo.get("/api/v1/runs"))["hardware"]
    assert [source["source"] for source in hardware["sources"]] == ["simulated"]
    assert [device["uuid"] for device in hardware["devices"]] == [f"simulated-gpu-{index}" for index in range(8)]
    assert {device["name"] for device in hardware["devices"]} == {"Simulated H100"}
    assert [sample.labels["device"] for sample in scrape.all("mfud_rank_info")] == list("01234567")
    assert scrape.get("mfud_energy_per_token_joules") > 0
    text = mfud("status", "--listen", demo.address).stdout
    assert text.startswith("simulated-llama-8b (simulated): ")
    assert "Simulated H100" in text


@pytest.mark.heavy
def test_the_story_shows_five_causes_and_two_pauses_in_about_a_minute(serve):
    demo = serve(command="demo")
    demo.until("mfud_regression", 1, timeout=180, cause="throttling")

    def recovered():
        (run,) = demo.runs().values()
        return run["regressions"][-1]["ended_step"] and run

    run = eventually(recovered, timeout=60)
    found = [(regression["cause"], regression["rank"]) for regression in run["regressions"]]
    assert found == [
        ("data_wait", 3),
        ("garbage_collection", 2),
        ("straggler", 5),
        ("padding", None),
        ("throttling", 6),
    ]
    breakdown = run["total"]["breakdown"]
    assert set(breakdown["pauses"]) == {"eval", "checkpoint"}
    assert min(breakdown[share] for share in ("padding", "data_wait", "throttling")) > 0.005
    assert run["total"]["ofu"] > run["total"]["mfu"]
    assert run["window"]["mfu_exceeds_ofu"] is False

    # By the job's own clock, however loaded this machine is.
    windows = json.loads(demo.get("/page/overview"))["sheets"][0]["scopes"][1]["points"]
    story = [window for window in windows if window["step"] <= run["regressions"][-1]["ended_step"]]
    assert run["ranks"][0]["seconds"]["warmup"] + sum(window["seconds"] + window["paused"] for window in story) < 75
