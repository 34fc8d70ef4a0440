"""Training logs through `mfud report` and `mfud serve --follow`.

The samples describe one job: 8 devices, 32 sequences of 4,096 tokens a step, 50 GFLOP a token, a peak of 989 TFLOP/s.
"""

import gzip
import json
import os
import random
import re
import subprocess
import sys
import time

import pytest
from pytest import approx

from support.process import ROOT, eventually, mfud

DATA = ROOT / "tests/data/logs"
EXPECTED = json.loads((DATA / "expected.json").read_text())
JOB = {"--flops-per-token": 50e9, "--seq-len": 4096, "--global-batch-size": 32, "--devices": 8, "--peak-tflops": 989}
H100 = "NVIDIA H100 80GB HBM3"
TOKENS_PER_STEP = 32 * 4096
TO_TOKENS_PER_SECOND_PER_DEVICE = {
    "step_seconds": lambda seconds: TOKENS_PER_STEP / 8 / seconds,
    "step_tokens_per_s_per_device": lambda rate: rate,
    "step_tokens_per_s_global": lambda rate: rate / 8,
    "step_sequences_per_s_global": lambda rate: rate * 4096 / 8,
}


def flags(*without):
    return [part for flag, value in JOB.items() if flag not in without for part in (flag, value)]


def report(path, *arguments, **options):
    [run] = json.loads(mfud("report", path, "--json", *(arguments or flags()), **options).stdout)["runs"]
    return run


def refusal(path, *arguments):
    done = mfud("report", path, *arguments, check=False)
    assert done.returncode != 0 and not done.stdout
    return done.stderr


def expected_rates(name):
    """Tokens per second and device, by step, outside warm-up."""
    [kind] = EXPECTED[name].keys() & TO_TOKENS_PER_SECOND_PER_DEVICE.keys()
    warmup = EXPECTED[name].get("warmup_steps", [])
    convert = TO_TOKENS_PER_SECOND_PER_DEVICE[kind]
    return {step: convert(value) for step, value in EXPECTED[name][kind] if step not in warmup}


def assert_expected(name, run, timed=True):
    rates = expected_rates(name)
    assert [window["step"] for window in run["windows"]] == list(rates)
    for window, rate in zip(run["windows"], rates.values()):
        assert window["tokens_per_second_per_device"] == approx(rate)
        assert window["mfu"] == approx(rate * 50e9 / 989e12)
        within = 0.005 if "rounded" in EXPECTED[name] else 1e-6
        assert not timed or window["step_seconds"] == approx(TOKENS_PER_STEP / 8 / rate, rel=within)
    for _, seconds in EXPECTED[name].get("eval_seconds_after_step", []):
        assert run["seconds"]["eval"] == approx(seconds)


def nemo(*steps, seconds=2):
    line = "iteration {0}/499 | global_batch_size: 32 | global_step: {0} | train_step_timing in s: {1}\n"
    return "".join(line.format(step, seconds) for step in steps)


def automodel(*steps, seconds=2):
    line = "2026-03-02 09:00:00 | INFO | root | step {} | epoch 0 | loss 2.8 | tps {}(1.00/gpu) | num_label_tokens 9\n"
    return "".join(line.format(step, TOKENS_PER_STEP / seconds) for step in steps)


def maxtext(*steps, seconds=2):
    line = "completed step: {}, seconds: {:.3f}, TFLOP/s/device: 409.600, total_weights: 131072, loss: 9.000\n"
    return "".join(line.format(step, seconds) for step in steps)


def report_of(tmp_path, *lines):
    (tmp_path / "train.log").write_text("".join(lines))
    return report(tmp_path / "train.log")


def append(path, text):
    with open(path, "ab") as log:
        log.write(text if isinstance(text, bytes) else text.encode())


def logged_steps(daemon):
    return [int(step) for step in re.findall(r": step (\d+), ", daemon.log)]


def test_every_sample_has_expected_values():
    assert {path.stem for path in DATA.glob("*.log")} == {*EXPECTED, "evo2-7b"}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_whole_log_gives_its_values(name):
    done = mfud("report", DATA / f"{name}.log", "--json", *flags())
    [run] = json.loads(done.stdout)["runs"]
    assert run["run"] == name
    assert_expected(name, run)
    assert "are left out" not in done.stderr


@pytest.mark.parametrize("name", EXPECTED)
def test_a_log_followed_in_pieces_gives_its_values(serve, tmp_path, name):
    path, journal = tmp_path / "train.log", tmp_path / "journal"
    daemon = serve("--follow", path, "--journal", journal, *flags())
    daemon.until_logged("waiting for the file")
    text = (DATA / f"{name}.log").read_bytes()
    cuts = sorted(random.Random(name).sample(range(len(text)), 12))
    for start, end in zip([0, *cuts], [*cuts, len(text)]):
        append(path, text[start:end])
        time.sleep(0.015)
    step, rate = list(expected_rates(name).items())[-1]
    scrape = daemon.until("mfud_step", step, run="train")
    assert scrape.get("mfud_mfu_ratio") == approx(rate * 50e9 / 989e12)
    assert scrape.sum("mfud_rejected_messages_total") == 0
    assert daemon.stop() == 0
    followed = report(journal, "--run", "train")
    assert_expected(name, followed)
    assert followed["tokens"] == approx(report(path)["tokens"])


def test_a_real_evo2_run():
    run = report(DATA / "evo2-7b.log", "--model", "evo2-7b", "--seq-len", 8192, "--devices", 4, "--device", H100)
    assert (round(run["mfu"], 3), round(run["mfu_full_attention"], 3)) == (0.268, 0.275)


@pytest.mark.parametrize("name", ["torchtitan", "torchtitan-allranks-fp8", "automodel"])
def test_rates_give_mfu_without_the_batch(name):
    done = mfud("report", DATA / f"{name}.log", "--json", *flags("--global-batch-size", "--seq-len"))
    assert_expected(name, json.loads(done.stdout)["runs"][0], timed=False)
    assert done.stderr.count("timestamps") == 1


@pytest.mark.parametrize(("name", "seconds"), [("megatron", 40), ("maxtext", 35.5), ("torchtitan", 22)])
def test_warm_up_is_booked_once(name, seconds):
    assert report(DATA / f"{name}.log")["seconds"]["warmup"] == approx(seconds, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("nemo", "pauses_between_steps"), ("megatron-old", "pauses_between_steps"), ("nxd-training", "pauses_in_steps")],
)
def test_a_log_that_hides_its_pauses_has_no_goodput_anywhere(serve, tmp_path, name, reason):
    path = tmp_path / "train.log"
    path.write_bytes((DATA / f"{name}.log").read_bytes())
    daemon = serve("--follow", path, "--journal", tmp_path / "journal", *flags())
    scrape = daemon.until("mfud_step", max(expected_rates(name)))
    assert scrape.get("mfud_goodput_unavailable", reason=reason) == 1
    assert not re.search(r"^mfud_(run_)?(goodput|breakdown)_ratio", scrape.text, re.MULTILINE)
    assert {it.labels["phase"] for it in scrape.all("mfud_time_seconds_total")} == {"train", "warmup", "restart"}
    live, status = daemon.runs()["train"], mfud("status", "--explain", "--listen", daemon.address).stdout
    assert daemon.stop() == 0

    for figures in (live["window"], live["total"], report(path), report(tmp_path / "journal", "--run", "train")):
        assert (figures["goodput"], figures["breakdown"]) == (None, None)
        assert figures["goodput_unavailable"]["reason"] == reason and figures["mfu"] > 0.3
    detail = live["total"]["goodput_unavailable"]["detail"]
    assert f"goodput unknown: {detail}" in mfud("report", path, *flags()).stdout
    assert f"No goodput: {detail}" in mfud("compare", path, path, *flags()).stdout
    assert detail in " ".join(status.lower().split())


@pytest.mark.parametrize(
    "pause", ['[val] name "default" | step 43 | epoch 0 | loss 2.9 | lr 2.00e-05\n', "Saving checkpoint to /ckpt\n"]
)
def test_a_pause_is_taken_out_of_automodels_next_step(tmp_path, pause):
    run = report_of(tmp_path, automodel(40, 41, 42, 43), pause, automodel(44, seconds=2 + 28), automodel(45))
    assert (run["seconds"]["untimed"], run["goodput"]) == approx((28, 12 / 40))
    assert [window["step_seconds"] for window in run["windows"]] == approx([2] * 6)


@pytest.mark.parametrize("pause", ["Started an asynchronous checkpoint save for step 10\n", "Completed eval step 0\n"])
def test_a_pause_is_taken_out_of_the_steps_of_maxtext_that_it_upsets(tmp_path, pause):
    upset = maxtext(9, 10) + maxtext(11, seconds=30 + 3.996) + maxtext(12, seconds=0.004)
    run = report_of(tmp_path, maxtext(6, 7, 8), pause, upset, maxtext(13, 14, 15))
    assert (run["seconds"]["untimed"], run["goodput"], run["steps"]) == approx((30, 20 / 50, 10))
    assert {it["step"]: it["step_seconds"] for it in run["windows"]} == approx(
        dict.fromkeys([6, 7, 8, 12, 13, 14, 15], 2)
    )


def test_padded_steps_of_maxtext_are_no_pause(tmp_path):
    padded = maxtext(9, 10, 11, 12).replace("131072", "32768")
    run = report_of(tmp_path, maxtext(6, 7, 8), "Saved a checkpoint\n", padded, maxtext(13, 14, 15))
    assert (run["goodput"], run["step_seconds"], run["tokens"]) == approx((1, 2, 7 * 131072))


@pytest.mark.parametrize("seconds", [2, 2 + 200], ids=["in-a-skipped-step", "in-the-logged-step"])
def test_a_pause_among_skipped_steps_has_no_known_length(tmp_path, seconds):
    run = report_of(tmp_path, automodel(10, 20, 30), "[val]\n", automodel(40, seconds=seconds), automodel(50))
    assert (run["goodput"], run["goodput_unavailable"]["reason"]) == (None, "pauses_between_steps")
    assert [window["step_seconds"] for window in run["windows"]] == approx([2] * 5)


@pytest.mark.parametrize(
    ("log", "warm_up"),
    [
        ("- Max train steps: 50\n" + automodel(*range(41, 51)), 1),
        ("Config param steps: 50\nrestoring from this run's directory\n" + maxtext(*range(41, 51)), 3),
    ],
    ids=["automodel", "maxtext"],
)
def test_a_resumed_trainer_that_counts_from_one_keeps_its_last_step(serve, tmp_path, log, warm_up):
    run = report_of(tmp_path, log)
    assert (run["windows"][-1]["step"], run["goodput"]) == approx((50, 1 - warm_up / 10))
    daemon = serve("--follow", tmp_path / "train.log", *flags())
    daemon.until("mfud_tokens_total", 10 * TOKENS_PER_STEP)
    daemon.until("mfud_rank_state", 1, state="finished")


def test_a_pause_in_warm_up_is_warm_up(tmp_path):
    warm_up = maxtext(0) + "Completed eval after train step 0\n" + maxtext(1, seconds=30) + maxtext(2)
    run = report_of(tmp_path, warm_up, maxtext(3, 4, 5))
    assert (run["seconds"]["warmup"], run["goodput"]) == approx((34, 6 / 40))


def test_a_pause_that_is_told_in_warm_up_and_falls_after_it_is_taken_out(tmp_path):
    upset = maxtext(2, 3) + maxtext(4, seconds=60 + 3.996) + maxtext(5, seconds=0.004)
    run = report_of(tmp_path, maxtext(0, 1), "Completed eval\n", upset, maxtext(6, 7))
    assert (run["seconds"]["untimed"], run["step_seconds"], run["goodput"]) == approx((60, 2, 10 / 76))


def test_a_slowdown_among_ceaseless_pauses_is_not_given_the_pace_from_before(tmp_path):
    slow = ("Completed eval\n" + maxtext(*range(first, first + 4), seconds=4) for first in range(8, 48, 4))
    run = report_of(tmp_path, maxtext(*range(8)), *slow)
    assert run["windows"][-1]["step_seconds"] == approx(4)
    assert (run["goodput"], run["goodput_unavailable"]["reason"]) == (None, "pauses_in_steps")


@pytest.mark.parametrize(
    "earlier",
    [
        maxtext(*range(10)) + "Training stopped: Job is preempted.\n" + maxtext(10),
        maxtext(*range(11)) + "Training stopped: Job is preempted.\n",
        "Config param steps: 11\n" + maxtext(*range(11)),
    ],
    ids=["stopped", "killed-while-stopping", "extended"],
)
def test_the_end_of_one_attempt_does_not_end_the_next(tmp_path, earlier):
    run = report_of(tmp_path, earlier, "restoring from this run's directory step 10\n", maxtext(*range(11, 30)))
    assert (run["seconds"]["warmup"], run["seconds"]["train"]) == approx((2 * 6, 2 * 24))


def test_pauses_after_every_step_cannot_be_told_from_the_steps(tmp_path):
    run = report_of(tmp_path, *(automodel(step, seconds=30) + "Saving checkpoint to /ckpt\n" for step in range(4)))
    assert (run["goodput"], run["goodput_unavailable"]["reason"]) == (None, "pauses_in_steps")
    assert run["seconds"]["train"] == approx(3 * 30)


def test_a_restart_that_nothing_times_leaves_no_goodput(tmp_path):
    run = report_of(tmp_path, maxtext(6, 7, 8), "restoring from this run's directory step 5\n", maxtext(6, 7, 8, 9))
    assert (run["goodput"], run["goodput_unavailable"]["reason"]) == (None, "pauses_between_steps")


@pytest.mark.parametrize(
    ("log", "last_line"),
    [
        ("Config param steps: 6\n" + maxtext(*range(5)), maxtext(5)),
        ("Config param steps: 6\n" + maxtext(*range(1, 6)), maxtext(6)),
        (maxtext(*range(5)), "Training stopped: Target loss is achieved.\n" + maxtext(5)),
        ("- Max train steps: 6\n" + automodel(*range(5)), automodel(5) + "Saving checkpoint to /ckpt\n"),
        ("- Max train steps: 6\n" + automodel(*range(1, 6)), automodel(6)),
    ],
    ids=["maxtext", "maxtext-from-one", "maxtext-stopped", "automodel", "automodel-from-one"],
)
def test_the_last_of_the_announced_steps_finishes_the_run(serve, tmp_path, log, last_line):
    path = tmp_path / "train.log"
    path.write_text(log)
    daemon = serve("--follow", path, *flags())
    assert daemon.until("mfud_tokens_total", 5 * TOKENS_PER_STEP).get("mfud_rank_state", state="training") == 1
    append(path, last_line)
    assert (
        daemon.until("mfud_rank_state", 1, timeout=10, state="finished").get("mfud_tokens_total") == 6 * TOKENS_PER_STEP
    )


def test_the_logs_own_batch_wins_over_the_flag():
    assert_expected("megatron", report(DATA / "megatron.log", *flags("--global-batch-size"), "--global-batch-size", 1))


def test_flags_describe_the_job_as_they_do_for_the_calculator():
    job = ["--seq-len", 4096, "--devices", 8, "--device", H100, "--precision", "fp8", "--lora-rank", 16]
    job += ["--lora-targets", "all-linear", "--global-batch-size", 32]
    calculated = json.loads(mfud("flops", "llama-3.1-8b", *job, "--step-seconds", 2, "--json").stdout)
    run = report(DATA / "nemo.log", "--model", "llama-3.1-8b", *job, "--recompute", "full", "--run", "tuned")
    assert run["windows"][0]["mfu"] == approx(calculated["mfu"])
    assert run["run"] == "tuned" and run["hfu"] > run["mfu"]


SAVED_AS = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "utf-8-bom": lambda text: b"\xef\xbb\xbf" + text,
    "utf-16": lambda text: text.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text.decode()).encode("utf-16-be"),
    "invalid-utf-8": lambda text: b"\xff\xc3(\x80\n" + text.replace("█".encode(), b"\xe2\x96"),
    "no-break-spaces": lambda text: text.replace(b" ", "\N{NO-BREAK SPACE}".encode()),
    "mpirun": lambda text: b"".join(b"[1,0]<stdout>:" + line + b"\n" for line in text.split(b"\n")),
    "no-last-newline": lambda text: text.rstrip(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_how_a_log_was_saved_changes_nothing(tmp_path, form):
    for name in [
        "nemo",
        "megatron",
        "torchtitan",
        "automodel",
        "hf-trainer",
        "maxtext",
        "nxd-training",
        "ms-swift",
        "olmo-core",
    ]:
        (tmp_path / "saved.log").write_bytes(SAVED_AS[form]((DATA / f"{name}.log").read_bytes()))
        assert_expected(name, report(tmp_path / "saved.log"))


def test_standard_input():
    assert_expected("nemo", report("-", input=(DATA / "nemo.log").read_text()))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("nemo", "--seq-len"),
        ("nemo", "--devices"),
        ("nemo", "--flops-per-token"),
        ("nemo", "--peak-tflops"),
        ("maxtext-old", "--global-batch-size"),
        ("hf-trainer-v4", "--global-batch-size"),
        ("nxd-training", "--global-batch-size"),
    ],
)
def test_a_missing_input_names_its_flag_and_no_other(name, flag):
    message = refusal(DATA / f"{name}.log", *flags(flag))
    assert [known for known in JOB if known in message] == [flag]


def test_all_missing_flags_are_named_at_once():
    message = refusal(DATA / "maxtext-old.log")
    assert all(flag in message for flag in JOB)


def test_an_unknown_device_is_not_guessed():
    assert "--peak-tflops" in refusal(DATA / "nemo.log", *flags("--peak-tflops"), "--device", "Abacus")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"step 1 loss 2.5\n" * 3, "no line shows a training step in a known format"),
        (gzip.compress(nemo(1, 2).encode()), "zcat"),
        (b"{'loss': 8.5, 'epoch': 0.25}\n", "2>&1"),
    ],
    ids=["unknown", "compressed", "trainer-without-bar"],
)
def test_a_log_that_cannot_be_read_says_why(tmp_path, content, cause):
    (tmp_path / "train.log").write_bytes(content)
    assert cause in refusal(tmp_path / "train.log", *flags())


def test_following_survives_rotation_truncation_and_copies(serve, tmp_path):
    path = tmp_path / "later" / "train.log"
    daemon = serve("--follow", path, *flags())
    daemon.until("mfud_source_up", 0, source="log")
    path.parent.mkdir()  # too late to be watched, so this is polling, as on a network file system
    append(path, nemo(1, 2))
    assert daemon.until("mfud_step", 2).get("mfud_source_up", source="log") == 1

    rotated = path.rename(path.with_suffix(".1"))
    path.touch()
    append(rotated, nemo(3))
    daemon.until("mfud_step", 3)
    append(rotated, nemo(4))
    append(path, nemo(5))
    daemon.until("mfud_step", 5)

    daemon.freeze()  # so that the file is longer than before when it is next seen
    path.write_text(nemo(6, 7))
    daemon.thaw()
    daemon.until("mfud_step", 7)

    rotated.write_text(nemo(6, 7, 8))
    rotated.replace(path)
    scrape = daemon.until("mfud_step", 8)
    assert (scrape.get("mfud_steps_total"), scrape.get("mfud_redone_steps_total")) == (8, 0)
    eventually(lambda: logged_steps(daemon) == [1, 2, 3, 4, 5, 6, 7, 8], what=lambda: daemon.log)


def test_a_restart_in_the_same_file_is_a_new_attempt(serve, tmp_path):
    path = tmp_path / "train.log"
    path.write_text(nemo(40, 41, 42))
    daemon = serve("--follow", path, *flags())
    daemon.until("mfud_step", 42)
    append(path, nemo(41, seconds=30) + nemo(42, 43, seconds=2.5))
    scrape = daemon.until("mfud_step", 43)
    assert scrape.get("mfud_mfu_ratio") == approx(0.3313, abs=1e-4)
    assert scrape.get("mfud_redone_steps_total") == 2
    assert scrape.get("mfud_time_seconds_total", phase="warmup") == approx(30)
    append(path, nemo(499))
    daemon.until("mfud_rank_state", 1, state="finished")


def test_an_old_log_is_no_live_run_until_it_grows(serve, tmp_path):
    path = tmp_path / "train.log"
    path.write_text(nemo(40, 41))
    os.utime(path, (0, time.time() - 3600))
    daemon = serve("--follow", path, *flags())
    assert daemon.until("mfud_rank_state", 1, state="lost").get("mfud_step") == 41
    append(path, nemo(42))
    scrape = daemon.until("mfud_step", 42)
    assert (scrape.get("mfud_rank_state", state="training"), scrape.get("mfud_steps_total")) == (1, 3)


def test_only_the_end_of_a_long_log_is_caught_up_on(serve, tmp_path):
    path = tmp_path / "train.log"
    path.write_text(nemo(1, 2) + ("x" * 99 + "\n") * 43_000 + nemo(3, 4))
    assert serve("--follow", path, *flags()).until("mfud_step", 4).get("mfud_steps_total") == 2


def test_silence_is_a_stall_unless_the_logs_lines_are_far_apart(serve, tmp_path):
    (tmp_path / "sparse.log").write_text(nemo(40, 41, seconds=200))
    (tmp_path / "dense.log").write_text(nemo(40, 41))
    sparse = serve("--follow", tmp_path / "sparse.log", "--stall-after", "2s", *flags())
    sparse.until("mfud_step", 41)
    dense = serve("--follow", tmp_path / "dense.log", "--stall-after", "2s", *flags())
    dense.until("mfud_rank_state", 1, state="stalled")
    assert sparse.until("mfud_rank_state", 1, timeout=10, state="training").get("mfud_steps_total") == 2


def test_a_follower_heeds_a_reloaded_stall_after(serve, tmp_path):
    config = tmp_path / "mfud.toml"
    config.write_text('stall_after = "1h"')
    (tmp_path / "sparse.log").write_text(nemo(40, 41, seconds=200))
    daemon = serve("--follow", tmp_path / "sparse.log", "--config", config, *flags())
    daemon.until("mfud_step", 41)
    config.write_text('stall_after = "2s"')
    daemon.until_logged("reloaded: `stall_after`")
    daemon.rank(run="silent", warmup_steps=0).steady([0])
    daemon.until("mfud_rank_state", 1, run="silent", state="stalled")
    daemon.until("mfud_rank_state", 1, timeout=10, run="sparse", state="training")


def test_a_follower_says_what_it_lacks(serve, tmp_path):
    path = tmp_path / "train.log"
    path.write_text("loading the data\n")
    daemon = serve("--follow", path, *flags("--global-batch-size"))
    daemon.until_logged("no line shows a training step in a known format")
    append(path, (DATA / "maxtext-old.log").read_bytes())
    daemon.until_logged("give --global-batch-size")
    scrape = daemon.scrape()
    assert (scrape.get("mfud_source_up", source="log"), scrape.get("mfud_mfu_ratio")) == (0, None)


def test_a_follower_without_a_model_exports_throughput(serve, tmp_path):
    (tmp_path / "train.log").write_text(nemo(40))
    daemon = serve("--follow", tmp_path / "train.log", *flags("--flops-per-token"))
    assert daemon.until("mfud_tokens_per_second_per_device", 8192).get("mfud_mfu_unavailable", reason="no_model") == 1
    assert "give --model" in daemon.log


def test_a_pipe_is_refused_without_waiting_for_it(serve, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    daemon = serve("--follow", tmp_path / "pipe", *flags())
    daemon.until_logged("not a regular file")
    assert daemon.stop() == 0


TRAINER = """
import json, sys, time, torch, transformers

class Slow(torch.nn.Linear):
    def forward(self, input_ids, labels):
        time.sleep(0.1 if self.training else 1)
        return {"loss": super().forward(input_ids.float()).square().mean()}

class Stopwatch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        times[state.global_step] = time.time()
    def on_evaluate(self, args, state, control, **_):
        times[f"evaluated {state.global_step}"] = time.time()

times, data = {}, [{"input_ids": torch.ones(16, dtype=torch.long), "labels": 0}] * 12
arguments = transformers.TrainingArguments(
    sys.argv[1], max_steps=40, logging_steps=10, eval_strategy="steps", eval_steps=30, save_strategy="no", use_cpu=True,
    per_device_train_batch_size=4, per_device_eval_batch_size=4, include_num_input_tokens_seen="all", report_to="none",
)
transformers.Trainer(Slow(16, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=[Stopwatch]).train()
json.dump(times, open(sys.argv[1] + "/times.json", "w"))
"""


@pytest.mark.heavy
def test_a_real_trainers_log(tmp_path):
    with open(tmp_path / "train.log", "wb") as log:
        subprocess.run([sys.executable, "-u", "-c", TRAINER, tmp_path], stdout=log, stderr=log, check=True)
    times = json.loads((tmp_path / "times.json").read_text())
    run = report(tmp_path / "train.log", *flags("--seq-len", "--global-batch-size"))
    assert (run["steps"], run["tokens"]) == (40, approx(40 * 4 * 16))
    measured = {30: times["30"] - times["20"], 40: times["40"] - times["evaluated 30"]}
    windows = {window["step"]: window["step_seconds"] * 10 for window in run["windows"]}
    assert {step: windows[step] for step in measured} == approx(measured, rel=0.1)
    evaluated = sum(times[f"evaluated {step}"] - times[str(step)] for step in measured)
    assert run["seconds"]["eval"] == approx(evaluated, rel=0.1)
