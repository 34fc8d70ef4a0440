"""The precision of a log's job, which selects the peak. Each device does 8,192 tokens of 50 GFLOP in a second."""

import json

import pytest
from pytest import approx

from support.process import ROOT, mfud

JOB = ["--flops-per-token", 50e9, "--seq-len", 4096, "--global-batch-size", 32, "--devices", 8]
H100_PEAKS = {"bf16": 989e12, "fp16": 989e12, "fp8": 1979e12}


def megatron(**arguments):
    settings = "".join(f"  {name} {'.' * 40} {value}\n" for name, value in arguments.items())
    line = " iteration {}/ 900 | elapsed time per iteration (ms): 2000.0 | global batch size: 32 |\n"
    return settings + "".join(map(line.format, (20, 30)))


def maxtext(**config):
    settings = "".join(f"Config param {name}: {value}\n" for name, value in config.items())
    return settings + "".join(f"completed step: {step}, seconds: 2.000, loss: 9.0\n" for step in (20, 21))


def torchtitan(*lines):
    return "\n".join([*lines, *(f"step: {step}  loss: 8.5  memory: 51GiB  tps: 8,192" for step in (20, 30)), ""])


def report(log, *flags):
    return json.loads(mfud("report", "-", "--json", *JOB, "--device", "H100 SXM", *flags, input=log).stdout)


@pytest.mark.parametrize(
    ("log", "stated"),
    [
        (megatron(), None),
        (megatron(bf16=False, fp16=False, fp8=None), None),
        (megatron(bf16=True, fp16=False, fp8=None, fp8_margin=0), "bf16"),
        (megatron(bf16=False, fp16=True, fp8_e4m3=False), "fp16"),
        (megatron(bf16=True, fp16=False, fp8="hybrid"), "fp8"),
        (maxtext(dtype="bfloat16", quantization="", weight_dtype="float32"), "bf16"),
        (maxtext(dtype="bfloat16", quantization="fp8"), "fp8"),
        (maxtext(dtype="bfloat16", quantization="int8"), None),
        (maxtext(dtype="float32"), None),
        (torchtitan("Starting job: a", "Float8 tensorwise scaled training active"), "fp8"),
        (torchtitan("Swapped to Float8Linear layers", "Starting job: b"), None),
    ],
    ids=lambda value: None if len(str(value)) < 5 else "log",
)
def test_bf16_is_assumed_only_where_the_log_states_no_precision(log, stated):
    [run] = report(log)["runs"]
    assert ("bf16" in run["assumptions"]) == (stated is None)
    assert run["mfu"] == approx(8192 * 50e9 / H100_PEAKS[stated or "bf16"], rel=1e-3)


def test_a_flag_or_a_given_peak_leaves_nothing_to_assume():
    log = (ROOT / "tests/data/logs/nemo.log").read_text()
    for flags in [("--precision", "bf16"), ("--peak-tflops", 989)]:
        assert "bf16" not in report(log, *flags)["runs"][0]["assumptions"]


def test_the_flag_wins_with_a_warning():
    answer = report(megatron(bf16=True, fp8="hybrid"), "--precision", "bf16")
    assert answer["runs"][0]["mfu"] == approx(8192 * 50e9 / 989e12, rel=1e-3)
    assert answer["warnings"] == ["stdin: --precision is bf16, but the log's settings say fp8; the flag is used"]


def test_a_stated_precision_without_a_peak_is_refused():
    log = megatron(bf16=True, fp8="hybrid")
    assert "no fp8 peak" in mfud("report", "-", *JOB, "--device", "A100", input=log, check=False).stderr
