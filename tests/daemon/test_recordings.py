"""Recordings, and the prices that follow from them, through the daemon's socket."""

import base64

import pytest
from pytest import approx

from support.process import ROOT, eventually

TOKENS = 4 * 1024
FED = {"calls": 1, "samples": 4, "tokens": TOKENS, "slots": TOKENS, "length_squares": TOKENS * 1024}
CALL = {"kind": "0", "fed": FED, "keys": 1024}
LLAMA_FLOPS = 863_288_557_568  # by PyTorch's own counter, on the GPU


def packed(name):
    return (ROOT / f"tests/data/operators/{name}.json.gz").read_bytes()


def recording(operators, **changes):
    return {"type": "recording", "id": 7, "calls": [CALL], "operators": base64.b64encode(operators).decode(), **changes}


def connect(daemon):
    rank = daemon.rank(capabilities=True)
    assert "recording" in rank.reply()["accepts"]
    return rank


def run_after(daemon, kind, fed=FED, **hello):
    """The run once it has finished, after three steps of one such call each."""
    rank = daemon.rank(run="calls", flops_per_token=None, calls={"0": {"name": "Model", "main": True, **kind}}, **hello)
    for step in range(4):
        calls = {"0": {name: step * count for name, count in fed.items()}}
        rank.report(step, step, step * fed["tokens"], calls=calls)
    rank.bye()
    return eventually(lambda: (run := daemon.runs().get("calls")) and run["ended"] and run)


def test_a_step_that_was_recorded_on_a_gpu_prices_later_steps(daemon):
    rank = connect(daemon)
    rank.send(recording(packed("h200_llama_checkpointed")))
    answer = rank.reply()
    assert (answer["type"], answer["id"], answer["precision"], answer["unrecorded"]) == ("counted", 7, "bf16", {})
    run = run_after(daemon, {"recorded": [answer["recorded"]["0"]], "may_attend": True})
    assert (run["flops_source"], run["uncounted"]) == ("recorded", [])
    rates = answer["recorded"]["0"]["rates"]
    assert rates["slot"]["flops"] * TOKENS + rates["pair"]["flops"] * TOKENS * 1024 == approx(LLAMA_FLOPS)
    # Causal attention spares the pairs above the diagonal: two layers, two products of width 1,024, three times.
    hidden = 4 * (1024 * 1023 // 2) * 2 * 2 * 2 * 1024 * 3
    assert run["ranks"][0]["model_flops"] == approx(2 * (LLAMA_FLOPS - hidden))


def test_the_replay_of_a_cuda_graph_is_known_to_be_blind(daemon):
    rank = connect(daemon)
    rank.send(recording(packed("h200_llama_graphs"), matrices={"0": [[1024, 1024]]}))
    answer = rank.reply()
    assert answer["recorded"] == {} and "CUDA graph" in answer["unrecorded"]["0"]


WHOLE = packed("h200_mixtral")


@pytest.mark.parametrize(
    "message",
    [
        recording(b""),
        recording(b"no gzip"),
        {**recording(b""), "operators": "no base64 \N{SNOWMAN}"},
        recording(WHOLE[: len(WHOLE) // 2]),
        recording(WHOLE[:200] + bytes(200) + WHOLE[400:]),
    ],
    ids=["empty", "not gzip", "not base64", "cut short", "overwritten"],
)
def test_a_damaged_recording_is_refused_by_name_and_answered(daemon, message):
    rank = connect(daemon)
    rank.send(message)
    error, answer = rank.reply(), rank.reply()
    assert (error["type"], error["reason"]) == ("error", "malformed")
    assert "`operators` is damaged" in error["message"]
    assert (answer["type"], answer["id"], answer["recorded"]) == ("counted", 7, {})
    assert "`operators` is damaged" in answer["unrecorded"]["0"]


def test_an_oversized_recording_is_refused_by_name_and_the_next_is_counted(daemon):
    rank = connect(daemon)
    for message, why in [(recording(bytes(4 << 20)), "4 MiB"), (recording(WHOLE, calls=[CALL] * 1025), "`calls`")]:
        rank.send(message)
        assert why in rank.reply()["message"]
    rank.send(recording(WHOLE))
    assert list(rank.reply()["recorded"]) == ["0"]


TEXT = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 100,
}
WITH_A_TOWER = {"model_type": "llava", "text_config": TEXT, "vision_config": {"model_type": "clip_vision_model"}}
FOR_A_TOKEN, FOR_A_PAIR = 6 * (2 * (4 * 64 * 64 + 3 * 64 * 128) + 64 * 100), 12 * 2 * 64


@pytest.mark.parametrize(
    ("elements", "rates", "check", "left_out"),
    [
        (0, {"slot": FOR_A_TOKEN, "pair": FOR_A_PAIR}, "agrees", None),
        (9, {"slot": FOR_A_TOKEN, "pair": FOR_A_PAIR, "element": 1}, "agrees", "vision"),
        (9, {"slot": FOR_A_TOKEN, "pair": FOR_A_PAIR, "element": 1e9}, "differs", None),
        (9, {"slot": FOR_A_TOKEN, "element": 1e9}, "differs", "attention"),
        (9, None, "unchecked", "vision"),
    ],
)
def test_a_tower_is_named_only_where_its_work_is_left_out(daemon, elements, rates, check, left_out):
    fed, kind = {**FED, "elements": elements}, {"model": WITH_A_TOWER, "may_attend": True}
    if rates:
        costs = {unit: {"flops": flops, "visible": flops} for unit, flops in rates.items()}
        kind["recorded"] = [{"fed": fed, "rates": costs, "has_attention": "pair" in rates}]
    else:
        kind["unrecorded"] = "turned off"
    run = run_after(daemon, kind, fed, model=WITH_A_TOWER)
    assert run["flops_check"] == check
    assert [left_out in what for what in run["uncounted"]] == ([True] if left_out else [])


def test_a_recorded_step_neither_lowers_the_steady_mfu_nor_raises_an_alarm(daemon):
    for run in ("recorded", "slow"):
        rank = daemon.rank(run=run, log_every=10, replies=False)
        for step in range(301):
            slowed = min(max(step - 149, 0), 40)
            rank.report(step, step + 2 * slowed, step * 8000, recorded_steps=slowed if run == "recorded" else 0)
        rank.bye()
    runs = eventually(lambda: len(runs := daemon.runs()) == 2 and all(run["ended"] for run in runs.values()) and runs)
    assert runs["slow"]["regressions"] and runs["slow"]["total"]["mfu"] < 0.35
    assert not runs["recorded"]["regressions"] and runs["recorded"]["total"]["mfu"] == approx(0.4)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_precision_that_nobody_named_is_an_assumption(daemon, precision):
    daemon.rank(precision=precision, device={"name": "NVIDIA H100 80GB HBM3"}).steady(range(4))
    daemon.until("mfud_steps_total", 3)
    assert ("bf16" in daemon.runs()["r"]["assumptions"]) == (precision is None)
