"""The limits alone and together, under a cap on the daemon's memory and CPU time. With `-s` each prints its peak."""

import resource
import socket

import pytest
import yaml
from faults import hellos
from faults.strain import MIB, allow_many_files, peak_mib, request_for, scrapers
from pytest import approx

from support.daemon import BASE_HELLO
from support.otlp import Receiver, attributes
from support.process import ROOT, eventually, mfud
from support.wandb_server import WandbServer

LONGEST = 256
LONG_PAUSES = [f"{number:p>{LONGEST}}" for number in range(16)]
HOSTILE = "a\"b'\\c\n\r\x1b[31m\x07\u202e</script><img src=x>&{{é}}%s"
(SIDECAR,) = yaml.safe_load((ROOT / "deploy/kubernetes/sidecar/parts/pod/pod.yaml").read_text())["spec"][
    "initContainers"
]
POD_MIB = int(SIDECAR["resources"]["limits"]["memory"].removesuffix("Mi"))


@pytest.fixture
def capped(serve, tmp_path):
    """A daemon with a journal, which must fit into the sidecar. `grown()` is its peak in MiB over that at its start."""
    allow_many_files()
    daemon = serve("--journal", tmp_path, "--linger", "1h", "--stall-after", "1h")
    resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (1024 * MIB,) * 2)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_CPU, (200, 200))
    daemon.scrape()
    idle = peak_mib(daemon)
    daemon.grown = lambda: peak_mib(daemon) - idle
    yield daemon
    print(f"\npeak {peak_mib(daemon):.0f} MiB, idle {idle:.0f} MiB")
    assert daemon.get("/healthz") == "ok\n"
    assert peak_mib(daemon) < POD_MIB


def until_read(rank):
    """Returns when the daemon has taken all that `rank` has sent, with the errors that this earned."""
    rank.socket.settimeout(120)
    rank.send({"type": "hello", "v": 0})
    errors = []
    while (reply := rank.reply())["reason"] != "version":
        errors.append(reply["message"])
    return errors


def seat(daemon, run, ranks, pauses=()):
    """Ranks that have closed a window at 40%."""
    seated = [eventually(lambda n=n: daemon.rank(run=run, rank=n, world_size=2000)) for n in range(ranks)]
    for rank in seated:
        rank.steady([0, 1])
        rank.report(10, 10 + len(pauses), 80_000, paused=dict.fromkeys(pauses, 1))
    assert not any(map(until_read, seated))
    return seated


def leave(ranks):
    for rank in ranks:
        rank.send({"type": "bye"})
        rank.socket.shutdown(socket.SHUT_WR)
    for rank in ranks:
        assert rank.reply() is None
        rank.close()


def heavy_but(first, names):
    return [pytest.param(name, marks=[] if name == first else pytest.mark.heavy) for name in names]


def hold_unfinished_lines(ranks, long=60):
    """Long lines, of which the shared budget takes ten. The other connections use up their own."""
    for rank in ranks[:long]:
        rank.send(b"x" * (4 * MIB - 1))
    for rank in ranks[long:]:
        rank.send(b"x" * (32 << 10))


def say_large_hello(daemon, shape, **fields):
    rank = daemon.connect()
    rank.socket.settimeout(120)
    rank.send(hellos.line(hellos.ACCEPTED[shape][0](), **fields))
    assert until_read(rank) == []
    return rank


def scrape_without_reading(daemon, count):
    paths = ["/metrics", "/api/v1/runs"] * (count // 2)
    with scrapers(daemon, [request_for(path) for path in paths]) as connections:
        assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in connections)
        return daemon.get("/metrics")


def test_the_65th_live_run_is_refused_until_one_ends(capped):
    ranks = [seat(capped, f"run{number}", 1) for number in range(64)]
    late = capped.rank()
    assert "64 live runs" in late.reply()["message"]
    leave(ranks[0])
    late.send(BASE_HELLO)
    assert until_read(late) == []


def test_the_17th_pause_name_is_refused(capped):
    (rank,) = seat(capped, "r", 1, pauses=[f"pause{number}" for number in range(16)])
    rank.report(20, 40, 160_000, pause="another")
    assert "16 pause names" in rank.reply()["message"]


def test_1024_connections_that_hold_unfinished_lines(capped):
    hold_unfinished_lines([eventually(capped.connect) for _ in range(1023)])
    seat(capped, "r", 1)
    scrape = capped.scrape()
    assert scrape.get("mfud_mfu_ratio") == approx(0.4)
    assert scrape.get("mfud_rejected_messages_total", reason="limit") >= 49
    assert capped.grown() < 100


def test_1024_ranks_and_scrapers_that_never_read(capped):
    ranks = seat(capped, "r", 1024)
    leave(ranks[-1:])
    assert "1024 ranks" in capped.rank(rank=1024, world_size=2000).reply()["message"]
    text = scrape_without_reading(capped, 4)
    assert text.count("\nmfud_tokens_total{") == 1024
    assert text.count("# HELP mfud_tokens_total ") == text.count("# TYPE mfud_tokens_total ") == 1
    assert capped.grown() < 50


@pytest.mark.parametrize("shape", heavy_but("objects and numbers", hellos.ACCEPTED))
def test_a_hello_of_4_mib_is_counted(capped, shape):
    _, expected = hellos.ACCEPTED[shape]
    record = expected if isinstance(expected, dict) else hellos.LLAMA
    rank = say_large_hello(capped, shape, seq_len=record["seq_len"])
    rank.steady([0, 1, 10], tokens_per_step=record["batch"] * record["seq_len"])
    assert until_read(rank) == []
    run = capped.runs()["r"]
    if isinstance(expected, str):
        assert run["mfu"] is None
        assert expected in run["mfu_unavailable"][0]["detail"]
    elif expected:
        assert run["window"]["mfu_full_attention"] == approx(sum(record["train"].values()) / 1e15, rel=1e-12)
    else:
        assert run["mfu"] > 0


@pytest.mark.parametrize("shape", heavy_but("objects", hellos.REFUSED))
def test_a_line_of_4_mib_is_refused(capped, shape):
    fields, expected = hellos.REFUSED[shape]
    rank = capped.connect()
    rank.send(hellos.line(fields()))
    (error,) = until_read(rank)
    assert expected in error


@pytest.mark.heavy
def test_large_hellos_are_not_kept_for_each_rank(capped):
    for number in range(24):
        rank, filling = capped.connect(), f"{number:x>4190000}"
        fields = [hellos.llama(filling=filling), {"lora": {"filling": filling}}][number % 2]
        rank.send(hellos.line(fields, rank=number, world_size=24))
        assert until_read(rank) == []
    assert capped.grown() < 80


@pytest.mark.heavy
def test_a_daemon_reads_a_large_config_from_its_journal(capped):
    rank = say_large_hello(capped, "objects and numbers", seq_len=8)
    rank.steady(range(0, 400, 10))
    assert until_read(rank) == []
    capped.stop()
    capped.start().until_logged("baselines recovered from the journal: 1", timeout=120)


@pytest.mark.heavy
def test_a_large_hello_beside_unfinished_lines(capped):
    hold_unfinished_lines([eventually(capped.connect) for _ in range(1023)], long=9)
    say_large_hello(capped, "objects and numbers")


@pytest.mark.heavy
def test_large_runs_that_come_and_go(capped):
    for number in range(8):
        leave(seat(capped, f"run{number}", 1024))
    assert list(capped.runs()) == ["run4", "run5", "run6", "run7"]
    assert capped.grown() < 70


@pytest.mark.heavy
def test_scrapers_that_never_read_answers_longer_than_their_sockets_take(capped):
    seat(capped, "r" * LONGEST, 512, LONG_PAUSES)
    assert scrape_without_reading(capped, 64).count("\nmfud_tokens_total{") == 512
    assert capped.grown() < 100


@pytest.mark.heavy
def test_the_limits_together(capped):
    """64 live runs on 1,024 connections, with every name at its longest, and then all the rest at once."""
    ranks = [rank for number in range(64) for rank in seat(capped, f"{number:r>{LONGEST}}", 16, LONG_PAUSES)]
    leave([ranks.pop()])
    hold_unfinished_lines(ranks, long=9)
    say_large_hello(capped, "blocks", run=f"{63:r>{LONGEST}}", rank=15, world_size=2000)
    text = scrape_without_reading(capped, 4)
    ratios = [float(line.split()[-1]) for line in text.splitlines() if line.startswith("mfud_mfu_ratio{")]
    assert ratios[:63] == approx([0.4] * 63)


@pytest.mark.heavy
def test_as_many_ended_ranks_as_are_remembered_with_every_name_at_its_longest(capped):
    for number in range(4):
        leave(seat(capped, f"{number:r>{LONGEST}}", 1024, LONG_PAUSES))
    assert capped.get("/metrics").count("\nmfud_tokens_total{") == 4096


def gaps(daemon, **hello):
    """Why the MFU of a rank with this hello is absent after a window."""
    rank = daemon.rank(flops_per_token=None, seq_len=8, **hello)
    rank.steady([0, 1, 10])
    assert until_read(rank) == []
    run = daemon.runs()[hello["run"]]
    assert (run["mfu"] is None) == bool(run["mfu_unavailable"])
    return " ".join(gap["detail"] for gap in run["mfu_unavailable"])


def test_a_hello_with_too_many_distinct_attention_masks_has_no_mfu(capped):
    def model(masks):
        blocks = [{"type": "attention", "heads": 1, "mask": "window", "span": 1 + n} for n in range(masks)]
        return {"hidden_size": 8, "blocks": blocks}

    assert gaps(capped, run="some", model=model(200)) == ""
    assert "attention masks" in gaps(capped, run="many", model=model(300))
    assert "attention masks" in gaps(capped, run="parts", model=model(200), parts={"a": {"model": model(200)}})


def test_a_lora_pattern_may_look_around_but_not_backtrack_for_ever(capped):
    def cost(run, targets):
        reason = gaps(capped, run=run, model=hellos.CONFIG, lora={"r": 8, "target_modules": targets})
        return reason or capped.runs()[run]["ranks"][0]["model_flops"]

    assert cost("a", "^(?!.*visual).*q_proj") == cost("b", ["q_proj"]) > 0
    assert cost("c", "^(?!.*mlp).*_proj") == cost("d", ["q_proj", "k_proj", "v_proj", "o_proj"])
    assert "`lora.target_modules` takes too long" in cost("e", r"((?=.).+)+\d{9}")


def test_a_part_without_a_model_is_not_told_to_use_the_daemons(capped):
    reason = gaps(capped, run="r", model=hellos.CONFIG, parts={"reference": {}})
    assert "part `reference`" in reason
    assert "--model" not in reason


def test_names_stay_text_in_wandb_otlp_and_a_terminal(serve, tmp_path):
    with WandbServer() as wandb, Receiver("http/protobuf") as otlp:
        daemon = serve("--wandb-project", "p", "--wandb-flush-every", "100ms", env=wandb.env(tmp_path) | otlp.env())
        rank = daemon.rank(run=HOSTILE, group=HOSTILE, device={"name": HOSTILE, "uuid": HOSTILE, "peak_tflops": 1000})
        rank.steady([0, 1])
        rank.report(10, 12, 80_000, paused={HOSTILE: 2}, pause=HOSTILE)
        rank.report(10, 12, parts={HOSTILE: {}})
        assert HOSTILE in rank.reply()["message"]

        points = otlp.until(lambda export: export.points("mfud_mfu_ratio")).points("mfud_time_seconds_total")
        assert {"run": HOSTILE, "rank": "0", "phase": HOSTILE} in map(attributes, points)
        (row,) = eventually(lambda: wandb.run() and wandb.run().rows)
        assert row["mfud/mfu"] == approx(0.4)
        assert HOSTILE in wandb.run().config.values()
        assert wandb.run().id.replace("-", "").replace("_", "").isalnum()

        for shown in (mfud("status", env={"MFUD_LISTEN": daemon.address}).stdout, daemon.log):
            assert r"\u{1b}[31m" in shown
            assert not set(shown) & set("\r\x1b\x07\u202e")
