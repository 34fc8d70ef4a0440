"""The JSON of each command. That of `status` is checked beside the daemon's, whose API it prints."""

import json
import shlex

from goldens.files import as_json, check

from support.hardware import Nvml
from support.journal import Recording
from support.process import ROOT, mfud

DATA = ROOT / "tests/data"
CONFIG = """\
stall_after = "90s"
watch_disk = ["/checkpoints", "/data"]

[[peaks]]
name = "Acme X1"
peak_tflops = { bf16 = 800 }
"""


def answers(commands, varying=(), **options):
    """The JSON of each command line, by file name."""
    done = {name: mfud(*shlex.split(line), "--json", **options) for name, line in commands.items()}
    return {f"{name}.json": as_json(json.loads(command.stdout), varying) for name, command in done.items()}


def test_calculators():
    speed = "--global-batch-size 64 --step-seconds 8 --devices 8 --device h100-sxm"
    commands = {
        "flops": f"flops llama-3.1-8b --seq-len 8192 --recompute full {speed}",
        "flops-6n": f"flops mixtral-8x7b.json --seq-len 4096 --formula 6n --precision fp8 {speed}",
        "flops-lora": "flops small-gemma3.json --seq-len 256 --lora-rank 8 --set num_key_value_heads=1",
        "flops-encoder-decoder": "flops t5-small.json --seq-len 512 --decoder-seq-len 128 --mode forward",
        "flops-list": "flops --list",
        "comm": "comm llama-3.1-8b --data-parallel 8 --context-parallel 2 --seq-len 8192 --bandwidth 400Gb/s",
        "devices-named": "devices h100-sxm",
    }
    check("calculators", answers(commands, cwd=DATA / "flops/configs"))


def test_the_node(tmp_path):
    (tmp_path / "mfud.toml").write_text(CONFIG)
    commands = {
        "devices": "devices --config mfud.toml",
        "doctor": "doctor --socket mfud.sock --listen 127.0.0.1:0 --journal journal",
        "serve-check": "serve --check --config mfud.toml --model llama-3.1-8b --expect-mfu 40%",
    }
    # This container's variable hides every other sign of where the test runs.
    env = {**Nvml(tmp_path, gpus=2).env, "APPTAINER_CONTAINER": "1", "MFUD_LINGER": "5m", "MFUD_DRAN": "1s"}
    check("node", answers(commands, {"version"}, cwd=tmp_path, env=env), {tmp_path: "FOLDER"})


def test_reports():
    job = "--seq-len 4096 --global-batch-size 32 --devices 8"
    commands = {
        "journal-v1": "report journal/v1",
        "log-megatron": f"report logs/megatron.log --model llama-3.1-8b --device h100-sxm {job}",
        "log-hf-trainer": f"report logs/hf-trainer.log --flops-per-token 50e9 --peak-tflops 989 {job}",
        "log-nemo": f"report logs/nemo.log --model llama-3.2-1b --lora-rank 8 --device a100-sxm {job}",
    }
    check("reports", answers(commands, cwd=DATA))


def test_profiles():
    compared = "--step-seconds 0.02 --baseline llama_compiled.json.gz --baseline-step-seconds 0.004"
    check("profiles", answers({"profile": f"profile llama_odd_vocabulary.json.gz {compared}"}, cwd=DATA / "traces"))


def test_restarts_and_comparisons(tmp_path):
    """These journals are written by the test, since the time of a restart is read from the daemon's clock."""
    for node in range(2):
        hello = {"ranks": [node], "world_size": 2}
        recording = Recording(f"node-{node}").start(**hello, attempt="first").train([1, 1.1, 1]).leave("disconnect")
        recording.now += 30
        recording.start(**hello, attempt="second", first_step=2).train([1, 0.9, 1, 1.1]).leave()
        recording.write(tmp_path / "before")
    Recording("node-0", 500).start(recompute="full").train([2, 1.8, 1.9, 1.7], 16000).leave().write(tmp_path / "after")
    commands = {"report": "report before", "compare": "compare before after --fail-below 5%"}
    check("restarts", answers(commands, cwd=tmp_path))
