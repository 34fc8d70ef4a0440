"""`mfud profile` against real training on the CPU. What only a GPU shows is in tests/gpu/profile_check.py."""

import contextlib
import json
import re
import urllib.request

import pytest
from capture.job import Job

from support.journal import only_run
from support.process import BINARY, mfud

pytestmark = pytest.mark.torch


@pytest.fixture
def job():
    with contextlib.ExitStack() as stack:
        yield lambda socket=None: Job(stack, socket)


@pytest.fixture(scope="module")
def assert_undisturbed():
    """Holds two ranks' losses against those of a run that mfud has no part in."""
    known = [[], []]

    def check(ranks):
        steps = len(ranks[0]["losses"])
        if len(known[0]) < steps:
            with contextlib.ExitStack() as stack:
                alone = Job(stack, "unused").start("train.py", "plain", 2, STEPS=str(2 * steps), SLEEP="0")
                known[:] = [rank["losses"] for rank in alone.finish(stop=False)]
        assert [rank["losses"] for rank in ranks] == [losses[:steps] for losses in known]

    return check


def names(trace, prefix):
    return sorted(event["name"] for event in trace["traceEvents"] if event.get("name", "").startswith(prefix))


def test_a_plain_loop_on_two_ranks_under_mfud_run_is_traced_and_unchanged(job, assert_undisturbed):
    job = job().start("train.py", "plain", 2, [BINARY, "run", "--listen", "127.0.0.1:0", "--peak-tflops", "1", "--"])
    url = job.until(lambda: re.search(r"(http://127\.0\.0\.1:\d+)/metrics", job.log))[1]
    job.until(lambda: "r: step 20," in job.log)
    done = job.profile("--json")
    assert "costs the run some seconds" in done.stderr.splitlines()[0]
    assert re.search("a step takes .* now|slower just after", done.stderr)
    result, traces = json.loads(done.stdout), job.traces()
    assert [(rank["rank"], rank["steps"], rank["traced"]) for rank in result["ranks"]] == [(0, 3, None), (1, 3, None)]
    with urllib.request.urlopen(f"{url}/page/overview", timeout=30) as answer:
        notices = {notice["title"]: notice["text"] for notice in json.load(answer)["sheets"][0]["notices"]}
    assert "What the device did is unknown" in notices["Profile"]

    ranks = job.finish()
    steps = ranks[0]["traced"]
    assert len(steps) == 3 and ranks[1]["traced"] == steps
    for rank, trace in enumerate(traces):
        assert trace["distributedInfo"]["rank"] == rank
        assert names(trace, "ProfilerStep") == sorted(f"ProfilerStep#{step}" for step in steps)
        assert len(names(trace, "aten::addmm")) == 2 * 3  # two layers in each step
    run = only_run(job.folder / ".mfud")
    (profiled,) = run["profiles"]
    assert (profiled["first_step"], profiled["steps"], profiled["ranks"]) == (steps[0], 3, [0, 1])
    assert profiled["step_seconds"] >= 0.02 and run["seconds"]["profile"] >= 3 * 0.02
    assert run["steps"] == len(ranks[0]["losses"])
    assert f"Profile of steps {steps[0]:,} to {steps[-1]:,}" in mfud("report", job.folder / ".mfud").stdout
    assert_undisturbed(ranks)


def test_training_outlives_the_command_and_the_daemon_dying_midway(job, serve, assert_undisturbed):
    daemon = serve()
    job = job(daemon.socket).start("train.py", "tracker", 2, TRACED_SLEEP="0.5")
    job.until(lambda: daemon.runs().get("r", {}).get("window"))

    command = job.spawn([BINARY, "profile", "--steps", 20])
    job.until_file("tracing-0")
    command.kill()
    job.until(lambda: [rank["state"] for rank in daemon.runs()["r"]["ranks"]] == ["training"] * 2)

    command = job.spawn([BINARY, "profile", "--steps", 20])
    job.until(lambda: daemon.log.count("`mfud profile` traces") == 2)
    job.until(lambda: daemon.runs()["r"]["ranks"][1]["pause"] == "profile")
    (job.folder / "tracing-1").unlink(missing_ok=True)
    job.until_file("tracing-1")
    daemon.kill()
    assert command.wait(60) == 2 and "the daemon went away" in job.log
    daemon.start()
    job.until(lambda: daemon.runs().get("r", {}).get("window"))

    ranks = job.finish()
    assert all(2 <= len(rank["traced"]) < 20 for rank in ranks)
    assert list(job.folder.glob("profile-*")) == []
    assert_undisturbed(ranks)


def test_a_rank_refuses_or_gives_way_where_a_trace_would_do_harm(job, serve):
    daemon = serve()
    job = job(daemon.socket)
    (job.folder / "mishap").write_text("none")
    job.start("mishaps.py", "tracker").until(lambda: daemon.runs().get("r", {}).get("window"))

    def bring_about(mishap):
        (job.folder / "next").write_text(mishap)
        (job.folder / "next").replace(job.folder / "mishap")
        job.until_file(f"began-{mishap}")

    for mishap, reason in [
        ("own_profiler", "the script's own profiler is running"),
        ("own_profiler_warming_up", "the script's own profiler is running"),
        ("own_profiler_midway", "the script's own profiler started"),
        ("evaluation_midway", "the pause `eval` began"),
        ("read_only_folder", "cannot write to its temporary folder"),
        ("full_folder", "could not be written to its temporary folder"),
        ("cuda_graph", "CUDA graphs"),
    ]:
        bring_about(mishap)
        refused = job.profile(check=False)
        assert refused.returncode == 2 and reason in refused.stderr, (mishap, refused.stderr, job.log)
    assert job.traces() == []
    bring_about("cuda_graph_and_fork")
    job.profile("--force", "--steps", 1)
    assert [len(names(trace, "ProfilerStep")) for trace in job.traces()] == [1]
    bring_about("none")
    job.finish()
