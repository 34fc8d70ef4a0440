"""Logs in JSON, as other tools write them again. A step has 131,072 tokens and takes 2 s."""

import json

import pytest
from pytest import approx

from support.process import ROOT, mfud

JOB = ["--flops-per-token", 50e9, "--seq-len", 4096, "--global-batch-size", 32, "--devices", 8, "--peak-tflops", 989]
ORDERS = {"sorted": sorted, "reversed": lambda items: reversed(list(items))}
LAYOUTS = {
    "indented": {"indent": 2},
    "one-line": {},
    "minified": {"separators": (",", ":")},
    "spaced": {"indent": "\t", "separators": (",", " : ")},
}


def ordered(record, order):
    return dict(ORDERS[order](record.items()))


def report(tmp_path, text):
    (tmp_path / "train.json").write_text(text)
    answer = json.loads(mfud("report", tmp_path / "train.json", "--json", *JOB).stdout)
    assert answer["warnings"] == []
    return answer["runs"][0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("order", ORDERS)
def test_a_trainer_state_in_any_order_and_layout(tmp_path, order, layout):
    def trained(step):
        runtime = 2.0 * step + 30 * (step > 1000)
        return {"loss": float("nan"), "step": step, "train_runtime": runtime, "num_input_tokens_seen": step * 65536}

    history = [trained(step) for step in range(10, 3001, 10)]  # longer than the longest line
    history.insert(100, {"eval_f1": {"f1": 0.5}, "train_runtime": 2030.0, "eval_runtime": 30.0, "step": 1000})
    history.append({"step": 3000, "train_loss": 1.5, "train_runtime": 6031.0})
    state = {"global_step": 3000, "log_history": [ordered(record, order) for record in history], "max_steps": 3000}
    run = report(tmp_path, json.dumps(ordered(state, order), **LAYOUTS[layout]))
    assert {it["step"]: it["step_seconds"] for it in run["windows"]} == approx(dict.fromkeys(range(20, 3001, 10), 2))
    assert (run["tokens"], run["seconds"]["eval"], run["state"]) == (3000 * 65536, 30, "finished")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("order", ORDERS)
def test_llama_factorys_log_in_any_order_and_layout(tmp_path, order, layout):
    clean = (ROOT / "tests/data/logs/llama-factory.log").read_text()
    clean += '{"current_steps": 200, "total_steps": 200, "percentage": 100.0, "remaining_time": "0:00:00"}\n'
    records = [ordered(json.loads(line), order) for line in clean.splitlines()]
    run = report(tmp_path, "\n".join(json.dumps(record, **LAYOUTS[layout]) for record in records))
    assert [window["step_seconds"] for window in run["windows"]] == approx([2, 2, 2.5, 2])
    assert run["state"] == "finished" and run == report(tmp_path, clean)


@pytest.mark.parametrize("key", ["global_step/max_steps", "iteration"])
@pytest.mark.parametrize("order", ORDERS)
def test_swifts_log_in_any_order(tmp_path, order, key):
    records = [{"loss": 1.5, key: f"{step}/200", "elapsed_time": f"{2 * step}s"} for step in (10, 20, 30)]
    run = report(tmp_path, "\n".join(json.dumps(ordered(record, order)) for record in records))
    assert {it["step"]: it["step_seconds"] for it in run["windows"]} == approx({20: 2, 30: 2})
