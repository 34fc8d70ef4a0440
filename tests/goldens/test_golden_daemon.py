"""What a running daemon answers and writes: /metrics, /api/v1/runs, replies on the socket, and the journal."""

import json

from goldens.files import as_json, as_lines, as_metrics, check

from support import hardware
from support.hardware import H100, NeuronMonitor, Nvml, gpu_uuid, neuron_report
from support.journal import report, segments
from support.process import eventually, mfud

CLOCK_AND_HOST = {"time", "started", "ended", "age_seconds", "host", "recording", "mfud", "version"}
SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
    "vocab_size": 1000,
    "use_auth_token": "hunter2",
}


def replies_so_far(rank):
    """Waits until the daemon has read all that the rank sent, so that no order is left to chance.

    A rank's lines are answered in turn, so the refusal of a line that is no JSON comes after all other replies.
    """
    rank.send(b"?\n")
    replies = []
    while (reply := rank.reply()).get("reason") != "malformed":
        replies.append(reply)
    return replies


def join(daemon, **hello):
    rank = daemon.rank(**{"attempt": "first", **hello})
    assert replies_so_far(rank) == []
    return rank


def send(rank, step, t, tokens=None, **totals):
    rank.report(step, t, tokens, **totals)
    return replies_so_far(rank)


def records(folder):
    return [json.loads(line) for path in segments(folder) for line in path.read_text().split("\n")[:-1]]


def with_float_totals(record):
    """A total may be written as 8000 or as 8000.0, which every reader takes alike."""
    for key, value in record.get("report", {}).items():
        if key != "step" and isinstance(value, int):
            record["report"][key] = float(value)
    return record


def until_sampled(daemon):
    eventually(lambda: "no reading yet" not in daemon.get("/api/v1/runs"))


def version():
    return {f'version="{mfud("--version").stdout.split()[1]}"': 'version="<varies>"'}


def pretrain(daemon):
    """Two ranks with padding and an evaluation. From step 13 on, rank 1 waits for data."""
    hello = {"run": "pretrain", "world_size": 2, "log_every": 1, "flops_per_token": None, "model": "llama-3.1-8b"}
    hello.update(seq_len=8192, recompute="attention", device={"name": "h100-sxm"}, group="sweep")
    ranks = [join(daemon, rank=number, **hello) for number in range(2)]
    t = 0
    for step in range(18):
        t += {0: 0, 1: 20, 5: 31, 17: 3.5}.get(step, 1 if step < 13 else 1.5)
        for number, rank in enumerate(ranks):
            totals = {"slots": step * 8192, "length_squares": step * 2 * 4000**2, "forward": step * 0.25}
            totals["data_wait"] = step * 0.01 + number * max(step - 12, 0) * 0.5
            totals["paused"] = {"eval": 30 * (step >= 5), "checkpoint": 2 * (step >= 17)}
            send(rank, step, t, step * 8000, **totals)
    send(ranks[0], 17, t, pause="checkpoint")


def finetune(daemon):
    """LoRA on a config, with two further models. It resumes at step 100, asks for replies, and finishes."""
    parts = {
        "reference": {"model": SMALL_LLAMA, "mode": "forward", "seq_len": 256},
        "reward": {"flops_per_token": 1e6},
    }
    hello = {"run": "finetune", "first_step": 100, "log_every": 2, "flops_per_token": None, "replies": True}
    hello.update(model=SMALL_LLAMA, seq_len=512, lora={"r": 8, "target_modules": ["q_proj", "v_proj"]}, parts=parts)
    rank = join(daemon, **hello, device={"peak_tflops": 1})
    replies = []
    for done in range(6):
        counts = {"reward": {"tokens": done * 1000, "slots": done * 1024}}
        replies += send(rank, 100 + done, done * 0.5, done * 4096, parts=counts)
    rank.send({"type": "bye"})
    return [*replies, rank.reply()]


def pipeline(daemon):
    """Two stages in fp8 that count their own FLOPs. The second is lost."""
    hello = {"run": "pipeline", "world_size": 4, "precision": "fp8", "flops_per_token": None, "token_scope": "job"}
    hello.update(device={"name": "h100-sxm", "count": 2}, simulated=True)
    ranks = [join(daemon, rank=2 * stage, parallel={"tp": 2, "pp": 2, "stage": stage}, **hello) for stage in range(2)]
    for step in (0, 1, 10):
        for stage, rank in enumerate(ranks):
            send(rank, step, step * 2, step * 65536, flops=step * (2e15 + stage * 4e14))
    ranks[1].close()
    daemon.until("mfud_rank_state", 1, run="pipeline", state="lost")


def others(daemon):
    """An encoder-decoder whose pauses are hidden, and a run without MFU on the same device."""
    t5 = {"model_type": "t5", "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_heads": 8, "num_layers": 6}
    hello = {"flops_per_token": None, "model": {**t5, "vocab_size": 32128}, "seq_len": 512, "decoder_seq_len": 128}
    translate = join(daemon, run="translate", **hello, device={"peak_tflops": 10, "uuid": "GPU-1"})
    unknown = join(daemon, run="unknown", flops_per_token=None, device={"name": "Acme X1", "uuid": "GPU-1"})
    for step in (0, 1, 10):
        send(translate, step, step, step * 16384, decoder_tokens=step * 4096, hidden_pauses="in_steps")
        send(unknown, step, step, step * 1000)


def refusals(daemon):
    """One refused line for each reason that a client may meet."""
    hello = {"type": "hello", "v": 1, "run": "refused", "attempt": "first"}
    rank, replies = daemon.connect(), []
    for line in [
        {"type": "step", "step": 0, "t": 0},
        {**hello, "v": 2},
        {**hello, "run": "x" * 300},
        [hello, {"type": "step", "step": 5, "t": 5}, {"type": "step", "step": 4, "t": 6}],
        {"type": "step", "step": 6, "t": 6, "tokens": -1},
        {"type": "step", "t": 6},
        {"type": "step", "step": 6, "t": 6, "paused": {f"pause{number}": 0 for number in range(17)}},
    ]:
        for message in line if isinstance(line, list) else [line]:
            rank.send(message)
        replies.append(rank.reply())
    join(daemon, run="refused")
    return [*replies, rank.reply()]


def test_training_runs(serve, tmp_path):
    journal = tmp_path / "journal"
    flags = ["--journal", journal, "--linger", "1h", "--stall-after", "1h", "--sample-every", "1m"]
    daemon = serve(*flags, env=Nvml(tmp_path, gpus=0).env)
    pretrain(daemon)
    replies = finetune(daemon)
    pipeline(daemon)
    others(daemon)
    replies += refusals(daemon)
    daemon.until("mfud_sink_up", 1, sink="journal")
    until_sampled(daemon)
    eventually(lambda: sum(record.get("hello", {}).get("run") == "refused" for record in records(journal)) == 2)

    runs = as_json(json.loads(daemon.get("/api/v1/runs")), CLOCK_AND_HOST)
    assert as_json(json.loads(mfud("status", "--json", "--listen", daemon.address).stdout), CLOCK_AND_HOST) == runs
    answers = {
        "metrics.txt": as_metrics(
            daemon.get("/metrics"), {"mfud_source_age_seconds", "mfud_first_failure_time_seconds"}
        ),
        "runs.json": runs,
        "replies.jsonl": as_lines(replies, CLOCK_AND_HOST),
        "journal.jsonl": as_lines(map(with_float_totals, records(journal)), CLOCK_AND_HOST),
        "report.json": as_json(report(journal), CLOCK_AND_HOST),
    }
    check("training", answers, version())


def test_nvidia_gpus(serve, tmp_path):
    nvml = Nvml(tmp_path, {**H100, "ecc_corrected": 3, "remapped_corrected": 1}, gpus=2)
    # The rank's GPU is slowed by a flag and has no energy counter, so its figures do not depend on when it is read.
    nvml.set(0, reasons=hardware.HW_SLOWDOWN)
    nvml.fail(hardware.NOT_SUPPORTED, "nvmlDeviceGetTotalEnergyConsumption", gpu=0)
    journal = tmp_path / "journal"
    daemon = serve("--journal", journal, "--sample-every", "200ms", "--watch-disk", "/", env=nvml.env)
    daemon.until("mfud_device_ofu_ratio", device=1)
    nvml.set(1, xids=79)
    daemon.until("mfud_device_xid_errors_total", 1)
    rank = join(daemon, device={"uuid": gpu_uuid(0)})
    send(rank, 0, 0, 0)
    send(rank, 1, 1, 8000)

    def reading_in_training():
        """The second of two readings covers only time after the warm-up."""
        written = records(journal)
        steps = [at for at, record in enumerate(written) if record["type"] == "step"]
        later = written[steps[1] + 3 :] if len(steps) == 2 else []
        return next((record for record in later if all("ofu" in gpu for gpu in record["devices"])), None)

    reading = eventually(reading_in_training)
    del reading["devices"][1]
    send(rank, 11, 11, 88000)

    def whole(path, ofu, disk):
        """On a busy machine a reading can be too old to be shown."""
        return eventually(lambda: (text := daemon.get(path)).count(ofu) == 2 and disk in text and text)

    metrics = whole("/metrics", "mfud_device_ofu_ratio{", "mfud_disk_free_bytes{")
    runs = json.loads(whole("/api/v1/runs", '"tensor_active":0', '"size_bytes"'))
    totals = {"mfud_device_energy_joules_total", "mfud_device_throttled_seconds_total", "mfud_source_age_seconds"}
    disk = {"mfud_disk_free_bytes", "mfud_disk_size_bytes"}
    varying = {"energy_joules", "throttled_seconds.*", "free_bytes", "size_bytes"}
    answers = {
        "metrics.txt": as_metrics(metrics, totals | disk),
        "runs.json": as_json(runs, CLOCK_AND_HOST | varying),
        "journal.jsonl": as_lines([reading], {"time", "seconds"}),
    }
    check("nvidia", answers, version())


def test_neuron_cores_and_a_stalled_rank(serve, tmp_path):
    monitor = NeuronMonitor(tmp_path, neuron_report("trn2-lnc2"), mode="once")
    flags = ["--neuron-monitor", monitor.program, "--sample-every", "1m", "--stall-after", "100ms"]
    daemon = serve(*flags, "--watch-disk", "/", env=Nvml(tmp_path, gpus=0).env)
    until_sampled(daemon)
    join(daemon, device={"index": 1}, flops_per_token=5e9).steady([0, 1, 10])
    daemon.until("mfud_step", 10)
    daemon.until("mfud_rank_state", 1, state="stalled")
    runs = json.loads(daemon.get("/api/v1/runs"))
    varying = {"mfud_source_age_seconds", "mfud_disk_free_bytes", "mfud_disk_size_bytes", "mfud_stall_seconds"}
    answers = {
        "metrics.txt": as_metrics(daemon.get("/metrics"), varying),
        "runs.json": as_json(runs, CLOCK_AND_HOST | {"free_bytes", "size_bytes", "stall.*"}),
    }
    check("neuron", answers, version())
