"""What the tracker reports and when, and the figures that the real daemon makes of it."""

import copy
import json
import pickle

import pytest
from training.wire import BASE, python

import mfud
from mfud import _rank
from support.process import eventually

pytest_plugins = ["training.fixtures"]
pytestmark = pytest.mark.usefixtures("said")
approx = pytest.approx


def window(tracker, step):
    return eventually(lambda: (latest := tracker.latest) and latest["step"] == step and latest)


def finished(daemon, *trackers):
    for tracker in trackers:
        tracker.close()
    for rank in range(len(trackers)):
        scrape = daemon.until("mfud_rank_state", 1, state="finished", rank=rank)
    assert scrape.sum("mfud_rejected_messages_total") == 0, daemon.log
    return scrape


def test_reports_leave_at_the_start_after_warm_up_at_multiples_around_pauses_and_at_close(recorder, clock):
    with recorder.tracker(first_step=93, warmup_steps=2, log_every=10, device="cpu") as tracker:
        clock.steps(tracker, 9, seconds=0.01)
        with tracker.pause("eval"):
            clock.now += 3
        clock.steps(tracker, 2, seconds=0.01)
        clock.steps(tracker, 1, seconds=1.5)
        clock.steps(tracker, 1, seconds=0.01)
        tracker.add(tokens=1)  # of a step that never ends
        clock.now += 100
    hello, *reports, bye = recorder.messages()
    assert (hello["first_step"], bye) == (93, {"type": "bye"})
    assert [(report["step"], report.get("pause")) for report in reports] == [
        *[(93, None), (95, None), (100, None)],
        *[(102, "eval"), (102, None), (105, None), (106, None)],
    ]
    last = {name: reports[-1][name] for name in ("step", "t", "tokens", "paused")}
    assert last == {"step": 106, "t": approx(4.62), "tokens": 13 * 8000, "paused": {"eval": 3}}


@pytest.mark.parametrize("micro_batches", [[8000], [2000] * 4, [1000] * 8, [3000, 3000, 2000]])
def test_accumulation_does_not_change_mfu(daemon, clock, micro_batches):
    tracker = mfud.Tracker(**BASE, socket=daemon.socket)
    clock.steps(tracker, 10, micro_batches=micro_batches)
    assert window(tracker, 10)["mfu"] == approx(0.4)
    assert finished(daemon, tracker).get("mfud_tokens_total") == 80_000


def test_a_slowdown_shows_in_full_in_its_own_window_and_not_before(daemon, clock):
    tracker = mfud.Tracker(**BASE, socket=daemon.socket)
    clock.steps(tracker, 100)
    window(tracker, 100)
    clock.steps(tracker, 9, seconds=2)
    daemon.until("mfud_steps_total", 109)
    assert (tracker.latest["step"], tracker.latest["mfu"]) == (100, approx(0.4))
    clock.steps(tracker, 1, seconds=2)
    assert window(tracker, 110)["mfu"] == approx(0.2)


def test_evaluation_lowers_goodput_and_adds_no_tokens_and_no_data_wait(daemon, clock):
    def slow_loader():
        clock.now += 30
        yield 20_000

    tracker = mfud.Tracker(**BASE, socket=daemon.socket, warmup_steps=0)
    clock.steps(tracker, 5)
    with tracker.pause("eval"):
        daemon.until("mfud_rank_state", 1, state="paused")
        with tracker.pause("inner"):
            for tokens in tracker.iterate(slow_loader()):
                tracker.add(tokens=tokens)
        tracker.add(tokens=1)
    clock.steps(tracker, 5)
    assert window(tracker, 10)["mfu"] == approx(0.4)
    scrape = finished(daemon, tracker)
    phases = {sample.labels["phase"]: sample.value for sample in scrape.all("mfud_time_seconds_total") if sample.value}
    assert phases == {"train": approx(10), "eval": approx(30)}
    assert (scrape.get("mfud_tokens_total"), scrape.sum("mfud_data_wait_seconds_total")) == (80_000, 0)


def test_waiting_for_data_and_logging_are_training_time(serve, clock):
    def loader():
        for _ in range(10):
            clock.now += 0.125
            yield 8000

    daemon = serve("--peak-tflops", 1000)
    tracker = mfud.Tracker(flops_per_token=50e9, device="cpu", socket=daemon.socket, warmup_steps=0)
    for tokens in tracker.iterate(loader()):
        clock.now += 0.125  # a slow logger
        with tracker.forward(), tracker.forward():
            clock.now += 0.25
        clock.steps(tracker, 1, seconds=0.75, micro_batches=[tokens])
    assert window(tracker, 10)["mfu"] == approx(0.32)
    scrape = finished(daemon, tracker)
    assert scrape.get("mfud_data_wait_seconds_total") == approx(1.25)
    assert scrape.get("mfud_forward_seconds_total") == approx(2.5)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [7000, 9000]),
        ({"parallel": {"tp": 4}}, [32_000] * 4),
        ({"parallel": {"cp": 2}}, [16_000] * 4),
        ({"parallel": {"cp": 2}, "token_scope": "shard"}, [8000] * 2),
        ({"token_scope": "job"}, [16_000] * 2),
    ],
    ids=["uneven", "tensor", "context", "context-shard", "job"],
)
def test_every_split_gives_the_same_mfu(daemon, clock, options, tokens):
    options = {**BASE, **options, "socket": daemon.socket, "world_size": len(tokens)}
    trackers = [mfud.Tracker(**options, rank=rank) for rank in range(len(tokens))]
    for rank in range(len(tokens)):
        daemon.until("mfud_rank_state", rank=rank)
    for _ in range(10):
        clock.now += 1
        for tracker, count in zip(trackers, tokens):
            clock.steps(tracker, 1, seconds=0, micro_batches=[count])
    assert window(trackers[0], 10)["mfu"] == approx(0.4)
    assert finished(daemon, *trackers).sum("mfud_tokens_total") == 80_000 * len(tokens)


def test_parts_and_declared_flops_are_priced(daemon, clock):
    parts = {"reference": {"flops_per_token": 10e9}}
    tracker = mfud.Tracker(**BASE, socket=daemon.socket, parts=parts)
    for _ in range(10):
        tracker.add(tokens=4000, part="reference")
        clock.steps(tracker, 1)
    assert window(tracker, 10)["mfu"] == approx(0.44)

    tracker = mfud.Tracker(run="declared", device=BASE["device"], socket=daemon.socket)
    for _ in range(10):
        tracker.add(flops=250e12)
        clock.steps(tracker, 1, micro_batches=[])
    assert window(tracker, 10)["mfu"] == approx(0.25)


def test_names_that_look_like_blanks_in_a_report_stay_text(recorder, clock):
    name = '100%d %s "null":null'
    with recorder.tracker(parts={name: {"flops_per_token": 1}}) as tracker:
        tracker.add(tokens=5, part=name)
        tracker.add(tokens=7)
        tracker.step()
        with tracker.pause(name):
            clock.now += 2
    last = recorder.messages()[-2]
    assert (last["tokens"], last["parts"], last["paused"]) == (7, {name: {"tokens": 5}}, {name: approx(2)})


def test_any_name_of_a_pause_is_made_acceptable(daemon, clock, said):
    tracker = mfud.Tracker(**BASE, socket=daemon.socket)
    names = ["train", "", 'a"\n\udc80', "é" * 300, *(f"eval-{step}" for step in range(30))]
    for name in names:
        with tracker.pause(name):
            clock.now += 1
    scrape = finished(daemon, tracker)
    assert scrape.sum("mfud_time_seconds_total") == approx(len(names))
    assert scrape.get("mfud_time_seconds_total", phase="other") == approx(len(names) - 15)
    assert len(said()) == 3


def test_an_exception_passes_through_and_ends_the_pause(recorder, clock):
    with pytest.raises(KeyError), recorder.tracker(device="cpu") as tracker, tracker.pause("eval"), tracker.forward():
        clock.now += 2
        raise KeyError
    assert recorder.messages()[-1]["paused"] == {"eval": 2}  # and no bye


def test_closing_inside_a_pause_books_it(recorder, clock):
    tracker = recorder.tracker(device="cpu")
    with tracker.pause("checkpoint"), tracker.pause("upload"):
        clock.now += 2
        tracker.close()
    assert recorder.messages()[-2]["paused"] == {"checkpoint": 2}


@pytest.mark.parametrize(
    "arguments",
    [
        *({"tokens": tokens} for tokens in (None, -1, float("nan"), "8")),
        *({"tokens": 1, **more} for more in ({"batch": "text"}, {"part": "undeclared"}, {"slot": 2})),
    ],
    ids=str,
)
def test_a_bad_count_is_left_out_with_one_warning(recorder, said, arguments):
    with recorder.tracker(device="cpu") as tracker:
        for _ in range(3):
            tracker.add(**arguments)
            tracker.add(tokens=5)
            tracker.step()
    assert recorder.messages()[-2]["tokens"] == 15
    assert len(said()) == 1


@pytest.mark.parametrize("options", [{"log_every": 0}, {"seq_len": "long"}, {"parts": 3}, {"enabled": False}], ids=str)
def test_a_tracker_that_is_off_does_nothing(recorder, said, options):
    with recorder.tracker(**options) as tracker:
        for batch in tracker.iterate([1, 2]):
            with tracker.forward(), tracker.pause("eval"):
                tracker.add(batch)
            tracker.step()
        assert (batch, tracker.latest) == (2, None)
    assert len(said()) == ("enabled" not in options)
    assert recorder.hello(run="next")["run"] == "next"


def test_copies_of_a_tracker_do_not_report(recorder):
    with recorder.tracker(device="cpu") as tracker:
        for twin in (pickle.loads(pickle.dumps(tracker)), copy.deepcopy(tracker)):
            twin.step()
            twin.close()
        assert list(_rank.recorders) == [tracker._recorder]
    assert recorder.messages()[-2]["step"] == 0


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ("python", 0, 1)),
        ({"MFUD_RUN": "mine", "SLURM_JOB_ID": 7, "RANK": 3, "WORLD_SIZE": 8}, ("mine", 3, 8)),
        ({"SLURM_JOB_NAME": "sft", "SLURM_JOB_ID": 7, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}, ("sft-7", 1, 2)),
        ({"SLURM_PROCID": 1, "SLURM_NTASKS": 2, "RANK": 9, "WORLD_SIZE": 16}, ("python", 9, 16)),
        ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4, "RANK": "-1"}, ("python", 2, 4)),
    ],
)
def test_the_environment_names_the_run_and_the_rank(recorder, env, expected):
    # Without site-packages, since the client needs only the standard library.
    python("import mfud; mfud.Tracker()", flags=["-S"], MFUD_SOCKET=recorder.path, **env)
    hello, *_, last = recorder.messages()
    assert (hello["run"], hello["rank"], hello["world_size"]) == expected
    assert last == {"type": "bye"}


def test_mfud_disable_turns_it_off(recorder):
    assert python("import mfud; mfud.Tracker()", MFUD_SOCKET=recorder.path, MFUD_DISABLE=1).stderr == ""
    assert recorder.hello(run="next")["run"] == "next"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_from_a_file_or_its_folder(recorder, tmp_path, encoding):
    config = {"model_type": "llama", "hidden_size": 64}
    (tmp_path / "config.json").write_bytes(json.dumps(config, indent=1).replace("\n", "\r\n").encode(encoding))
    for model in (config, tmp_path, str(tmp_path / "config.json")):
        assert recorder.hello(model)["model"] == config


@pytest.mark.parametrize("content", [None, b"", b"[1]", b'{"model_type": "lla'])
def test_a_config_that_cannot_be_read_leaves_throughput(recorder, tmp_path, said, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    assert "model" not in recorder.hello(str(tmp_path / "config.json"))
    assert str(tmp_path / "config.json") in said()[0]


def test_other_strings_are_presets(recorder):
    assert recorder.hello("llama-3.1-8b", parts={"reference": "llama-3.1-8b"})["parts"] == {
        "reference": {"model": "llama-3.1-8b"}
    }
