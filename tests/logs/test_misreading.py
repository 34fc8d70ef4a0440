"""Logs that would give a wrong number if they were taken at face value, and formats that users give.

The job is that of test_logs.py: 8 devices, and 32 sequences of 4,096 tokens in a step of 2 s.
"""

import json

import pytest
from pytest import approx

from support.process import ROOT, mfud

DATA = ROOT / "tests/data/logs"
SIZE = ["--seq-len", 4096, "--global-batch-size", 32]
COST = ["--flops-per-token", 50e9]
DEVICES = ["--devices", 8, "--peak-tflops", 989]
TOKENS = 32 * 4096


@pytest.fixture
def attempt(tmp_path):
    def attempt(*lines, flags=(*SIZE, *COST), more=()):
        (tmp_path / "train.log").write_text("".join(lines))
        return mfud("report", tmp_path / "train.log", "--json", *DEVICES, *flags, *more, check=False)

    return attempt


@pytest.fixture
def read(attempt):
    """The run, with what mfud said about the log, which the JSON must hold too."""

    def read(*lines, **options):
        done = attempt(*lines, **options)
        assert done.returncode == 0, done.stderr
        answer = json.loads(done.stdout)
        assert done.stderr == "".join(f"warning: {warning}\n" for warning in answer["warnings"])
        return {**answer["runs"][-1], "said": done.stderr}

    return read


@pytest.fixture
def refusal(attempt):
    def refusal(*lines, **options):
        done = attempt(*lines, **options)
        assert done.returncode != 0 and not done.stdout
        return done.stderr

    return refusal


def sample(name):
    return (DATA / f"{name}.log").read_text()


def megatron(*steps, seconds=2, length=None, stamp=""):
    def line(step):
        tokens = f"consumed tokens: {step * 32 * length} | " if length else ""
        return (
            f" {stamp} iteration {step:8}/    9000 | consumed samples: {step * 32} | {tokens}"
            f"elapsed time per iteration (ms): {seconds * 1000:.1f} | global batch size:    32 | lm loss: 2.0E+00 |\n"
        )

    return "".join(map(line, steps))


def arguments(devices=8, length=4096, layers=32):
    return (
        f"using world size: {devices}, data-parallel-size: 1\n  encoder_seq_length ........ 77\n"
        f"  num_layers ........ {layers}\n  seq_length ........ {length}\n[before the start of training step]\n"
    )


def maxtext(steps, weights):
    line = "completed step: {}, seconds: 2.000, Tokens/s/device: 8192.000, total_weights: {}, loss: 2.500\n"
    return "".join(line.format(step, weights) for step in steps)


def settings(**values):
    return "".join(f"Config param {key}: {value}\n" for key, value in sorted(values.items()))


@pytest.mark.parametrize("flags", [SIZE, []], ids=["flags", "slots"])
def test_maxtexts_prompts_count_although_they_have_no_loss(read, flags):
    config = settings(sft_train_on_completion_only=True, steps=10, use_sft=True)
    run = read(config, maxtext(range(10), TOKENS // 4), flags=[*flags, *COST])
    assert run["tokens_per_second_per_device"] == approx(8192) and "leaves out the prompts" in run["said"]


def test_maxtext_computes_two_sequences_for_a_pair_of_preferences(read):
    assert read(settings(use_dpo=True), maxtext(range(10), 999), flags=COST)["tokens"] == 10 * 2 * TOKENS


def test_maxtexts_weights_count_where_every_token_has_a_loss(read):
    run = read(settings(sft_train_on_completion_only=True, use_sft=False), maxtext(range(10), TOKENS // 4))
    assert run["tokens_per_second_per_device"] == approx(2048) and "counts as padding" in run["said"]


def test_padding_that_maxtext_shows_is_the_cause_of_a_regression(read):
    run = read(maxtext(range(500, 560), int(0.97 * TOKENS)), maxtext(range(560, 600), int(0.6 * TOKENS)))
    assert [it["cause"] for it in run["regressions"]] == ["padding"] and "no_padding" not in run["assumptions"]


def test_megatron_bridges_resume_warms_up(read):
    resume = "Starting training loop at iteration 40\n"
    run = read(megatron(20, 30, 40), resume, megatron(50, seconds=14), megatron(60))
    assert (run["step_seconds"], run["seconds"]["warmup"]) == approx((2, 140))


@pytest.mark.parametrize("pause", [" validation loss at iteration 40 | \n", "saving checkpoint at iteration 40\n"])
def test_a_pause_inside_older_megatrons_timer_is_taken_out(read, pause):
    assert read(megatron(20, 30, 40), pause, megatron(50, seconds=4), megatron(60))["step_seconds"] == approx(2)


def test_a_slow_line_after_an_evaluation_counts_where_megatron_stops_its_timer(read):
    before = megatron(20, stamp="[2026-03-02 09:00:00]") + megatron(30, stamp="[2026-03-02 09:00:20]")
    run = read(before, " validation loss at iteration 30 | \n", megatron(40, seconds=3, stamp="[2026-03-02 09:00:51]"))
    assert run["windows"][-1]["step_seconds"] == approx(3)


@pytest.mark.parametrize(
    "log", [megatron(20, 30, length=1024), arguments(length=1024) + megatron(10, 20, 30)], ids=["counted", "stated"]
)
def test_a_logs_shorter_length_gives_tokens_and_their_cost(read, log):
    model = ["--model", "llama-3.1-8b"]
    run = read(log, flags=[*SIZE, *model])
    assert run["tokens_per_second_per_device"] == approx(2048) and "--seq-len is 4096" in run["said"]
    assert run["mfu"] == approx(read(megatron(20, 30), flags=["--seq-len", 1024, *model])["mfu"])


def test_a_length_that_grows_is_followed(read):
    longer = megatron(40, length=1024).replace(str(40 * 32 * 1024), str(32 * (30 * 1024 + 10 * 4096)))
    run = read(megatron(20, 30, length=1024), longer)
    assert [it["tokens_per_second_per_device"] for it in run["windows"]] == approx([2048, 2048, 8192])


@pytest.mark.parametrize(
    ("log", "note"),
    [
        (arguments(length=8192) + megatron(10, 20), "--seq-len is 4096, but the log says 8192"),
        (arguments(devices=16) + megatron(10, 20), "--devices is 8, but the log says 16"),
        ("local batch size 1, global batch size 64, sequence length 4096\n" + sample("torchtitan"), "settings say 64"),
        (megatron(10, 20, 30) + megatron(10, 20), "begins afresh"),
        (megatron(20, 30) + megatron(30, seconds=5), "logged twice"),
    ],
    ids=["length", "devices", "batch", "afresh", "twice"],
)
def test_a_doubt_is_noted_once(read, log, note):
    assert read(log)["said"].count(note) == 1


def test_a_log_that_agrees_with_the_flags_has_no_note(read):
    assert read(arguments(), megatron(10, 20, length=4096), arguments(), megatron(30, 40, length=4096))["said"] == ""


@pytest.mark.parametrize("name", ["megatron", "maxtext", "torchtitan", "nemo", "llama-factory", "deepspeed", "verl"])
def test_a_log_exported_newest_first_is_refused(refusal, name):
    assert "newest first" in refusal(*reversed(sample(name).splitlines(keepends=True)))


def test_hosts_that_lag_at_the_top_of_a_log_are_not_newest_first(read):
    assert read(maxtext([12, 11, 10, 13, 14], TOKENS))["steps"] == 3


@pytest.mark.parametrize("other", [{"devices": 16}, {"layers": 80}])
def test_two_jobs_one_after_the_other_are_refused(refusal, other):
    assert "two jobs" in refusal(arguments(), megatron(10, 20), arguments(**other), megatron(30, 40))


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("megatron", "torchtitan", ("Megatron", "torchtitan")),
        ("maxtext", "hf-trainer", ("MaxText", "Hugging Face Trainer")),
        ("hf-trainer", "nanogpt", ("Hugging Face Trainer", "nanoGPT")),
        ("llama-factory", "trainer-state", ("LLaMA-Factory", "trainer_state.json")),
    ],
)
def test_a_second_trainer_is_left_out_with_a_note(read, first, second, names):
    run = read(sample(first), "\n", sample(second))
    assert run["windows"] == read(sample(first))["windows"]
    assert run["said"].count("of {} are read, and those in the format of {} are left out".format(*names)) == 1


def test_deepspeeds_lines_in_a_trainers_log_are_no_second_trainer(read):
    assert read(sample("nemo"), sample("deepspeed"))["said"] == ""


def test_a_job_that_died_before_its_first_step_is_no_second_job(read):
    assert read(arguments(layers=80), arguments(), megatron(10, 20), arguments(layers=80))["steps"] == 20


def test_two_jobs_at_once_are_refused_but_a_loop_of_crashes_is_not(read, refusal):
    assert "two jobs" in refusal(*(megatron(step) + megatron(step + 500, seconds=5) for step in range(20, 90, 10)))
    assert read(*(megatron(first, first + 10, first + 20) for first in range(20, 120, 10)))["step_seconds"] == 2


def test_a_follower_leaves_a_second_job_out(serve, tmp_path):
    (tmp_path / "train.log").write_text(arguments() + megatron(10, 20) + arguments(layers=80) + megatron(30, 40))
    daemon = serve("--follow", tmp_path / "train.log", *SIZE, *COST, *DEVICES)
    daemon.until_logged("two jobs")
    assert daemon.until("mfud_step", 20).get("mfud_source_up", source="log") == 0


def test_timestamps_refine_a_rounded_rate_only_where_they_agree_with_it(read):
    line = "2026-03-02 09:{:02}:00,000 - root - INFO - step: {}  loss: 4.1  memory: 40GiB  tps: 9  mfu: 1%\n"
    log = [line.format(step - 1, step) for step in range(1, 5)]
    run = read(*log, flags=["--seq-len", 4096, "--global-batch-size", 1, *COST])
    assert (run["step_seconds"], run["tokens_per_second_per_device"], run["said"]) == (approx(60), approx(512 / 60), "")
    run = read(*log)
    assert run["tokens_per_second_per_device"] == approx(9) and "rounded" in run["said"]


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        ("", "open"),
        ("slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2026-03-02T09:00:00 DUE TO TIME LIMIT ***\n", "lost"),
        ("Traceback (most recent call last):\n" + megatron(40), "open"),
        ("[after training is done]\nTraceback (most recent call last):\n", "finished"),
    ],
)
def test_only_a_log_that_shows_its_end_is_finished(read, ending, state):
    assert read(megatron(20, 30), ending)["state"] == state


def test_nanogpts_evaluation_is_taken_out_of_its_step(read):
    pause = (
        "step 5: train loss 3.9, val loss 3.9\niter 5: loss 3.9, time 32000.00ms\niter 6: loss 3.9, time 2000.00ms\n"
    )
    run = read(sample("nanogpt"), pause, flags=COST)
    assert (run["seconds"]["untimed"], run["tokens"]) == approx((30, 7 * TOKENS))


def test_verls_generation_is_a_pause(read):
    assert read(sample("verl"), flags=COST)["goodput"] == approx(8.5 / (8.5 + 4 * 8))


def test_a_clock_that_begins_again_is_a_resume(read):
    line = '{{"current_steps": {}, "total_steps": 200, "loss": 1.5, "elapsed_time": "{}"}}\n'
    times = [(100, "23:59:50"), (110, "1 day, 0:00:10"), (120, "0:01:30"), (130, "0:01:50")]
    run = read(*(line.format(*it) for it in times))
    assert (run["step_seconds"], run["seconds"]["warmup"], run["steps"]) == approx((2, 90, 30))


def test_nemos_rounded_step_comes_from_its_bar(read):
    line = "\rEpoch 0: :  20%|██  | {}/9000 [1:06:42<26:28, global_step={}, train_step_timing in s=2.000] 51it [00:20]"
    run = read(*(line.format(*it) for it in [(2000, "1999.0"), (2001, "2e+3"), (2002, "2e+3")]))
    assert [window["step"] for window in run["windows"]] == [1999, 2000, 2001]


def test_a_trainer_state_without_times_says_so(refusal):
    history = [{"loss": 2.0, "step": 10}, {"step": 10, "train_loss": 2.0, "train_runtime": 9.0}]
    assert "include_num_input_tokens_seen" in refusal(json.dumps({"log_history": history}, indent=2))


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        ("it {step} * took {step_ms}ms", "[rank0] it  {step} loss nan took 2,000ms"),
        ("step={step} * {tokens_per_second_per_device} tok/s", "global_step=1 step={step} lr 3e-4 8.192K tok/s"),
        ("{step},{},{step_seconds}", "{step},100,2.0"),
        ('{"n": {step}, "sps": {sequences_per_second}}', "{{'n': {step}, 'sps': 1.6e1}}"),
        ("batch {step} after {elapsed}", "batch {step} after 1h 2m {second}s"),
        ("done {step}", "2026-03-02 09:00:{second:02}.000 done {step}"),
        ("line = ['at {step}', 'rate {steps_per_second}']\nwarmup_steps = 3", "at {step}\n  rate 0.5"),
    ],
)
def test_a_users_format(read, pattern, line):
    log = [line.format(step=step, second=2 * step - 20) + "\n" for step in range(10, 20)]
    run = read(*log, more=["--log-format", pattern])
    assert (run["step_seconds"], run["tokens_per_second_per_device"]) == approx((2, 8192))
    assert run["goodput_unavailable"]["reason"] == "pauses_in_steps"


def test_a_users_format_in_the_config_file(serve, tmp_path):
    (tmp_path / "mfud.toml").write_text("log_format = '''\nline = [\"it {step}: {step_seconds} s\"]\n'''\n")
    (tmp_path / "train.log").write_text("it 5: 2 s\nit 6: 2 s\n")
    daemon = serve("--follow", tmp_path / "train.log", "--config", tmp_path / "mfud.toml", *SIZE, *COST, *DEVICES)
    assert daemon.until("mfud_step", 6).get("mfud_tokens_per_second_per_device") == approx(8192)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("took {step_ms}", "needs {step}"),
        ("it {step} {step_second}", "did you mean {step_seconds}"),
        ("line = ['it {step}']\nwarm = 3", "unknown field `warm`"),
        ("iter {step} took", "neither a field nor a timestamp"),
        ("iter {step} took {step_seconds}", "the nearest is `iter 5 took 2,5 s`"),
    ],
)
def test_a_users_format_that_does_not_work_says_why(refusal, pattern, cause):
    assert cause in refusal("iter 5 took 2,5 s\n", more=["--log-format", pattern])


def test_a_refusal_shows_the_line_that_nearly_fit(refusal):
    message = refusal("batch 32\n", "iter 5 | loss 2.5 | 900 tok/s\n", "bye\n")
    assert "`iter 5 | loss 2.5 | 900 tok/s`" in message and "--log-format" in message
