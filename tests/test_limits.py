"""The limits alone and together, under a cap on the daemon's memory and CPU time. With `-s` each prints its peak."""

import json
import resource
import socket

import pytest
from faults.strain import MIB, allow_many_files, peak_mib, request_for, scrapers
from pytest import approx

from support.daemon import BASE_HELLO
from support.otlp import Receiver, attributes
from support.process import eventually, mfud
from support.wandb_server import WandbServer

LONGEST = 256
LONG_PAUSES = [f"{number:p>{LONGEST}}" for number in range(16)]
HOSTILE = "a\"b'\\c\n\r\x1b[31m\x07\u202e</script><img src=x>&{{é}}%s"
# What fills a config: the first is what a classifier has, and the others take the most memory for their text.
FILLINGS = {
    "labels": lambda: {str(number): f"label {number}" for number in range(182_000)},
    "objects": lambda: [{"a": 0}] * 520_000,
    "both": lambda: [[{"a": 0}] * 65_000, [0] * 1_830_000],
}


@pytest.fixture
def capped(serve, tmp_path):
    """A daemon with a journal, which dies beyond the caps. `grown()` is its peak in MiB over that at its start."""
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


def large_hello(filling):
    message = {**BASE_HELLO, "model": {"model_type": "llama", "filling": FILLINGS[filling]()}}
    line = json.dumps(message, separators=(",", ":")).encode() + b"\n"
    assert 3.9 * MIB < len(line) < 4 * MIB
    return line


def hold_unfinished_lines(ranks):
    """Sixty long lines, of which the shared budget takes ten. The other connections use up their own."""
    for rank in ranks[:60]:
        rank.send(b"x" * (4 * MIB - 1))
    for rank in ranks[60:]:
        rank.send(b"x" * (32 << 10))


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
    assert scrape_without_reading(capped, 4).count("\nmfud_tokens_total{") == 1024
    assert capped.grown() < 50


@pytest.mark.parametrize(
    "filling", ["objects", *(pytest.param(f, marks=pytest.mark.heavy) for f in ("labels", "both"))]
)
def test_a_hello_of_4_mib(capped, filling):
    rank = capped.connect()
    rank.send(large_hello(filling))
    assert ["objects and arrays" in error for error in until_read(rank)] == [True] * (filling == "objects")
    assert capped.grown() < {"objects": 20, "labels": 100, "both": 300}[filling]


@pytest.mark.heavy
def test_large_lora_settings_are_not_kept_for_each_rank(capped):
    for number in range(6):
        rank = capped.rank(rank=number, world_size=8, flops_per_token=None, lora={"filling": [{"a": 0}] * 30_000})
        assert until_read(rank) == []
    assert capped.grown() < 100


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
    ranks[0].send(large_hello("both"))
    assert "already said hello" in until_read(ranks[0])[0]
    hold_unfinished_lines(ranks)
    text = scrape_without_reading(capped, 4)
    ratios = [float(line.split()[-1]) for line in text.splitlines() if line.startswith("mfud_mfu_ratio{")]
    assert ratios == approx([0.4] * 64)
    assert capped.grown() < 400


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
