"""Bad lines and the protocol's limits: each is answered by name, changes nothing, and is no other rank's concern."""

import contextlib
import json
import socket
import threading

import pytest
from faults.strain import MIB, allow_many_files, peak_mib

from support.daemon import BASE_HELLO
from support.process import eventually

BAD_LINES = [
    (b"not json", "malformed", "JSON"),
    (b"\xff\xfe\x00", "malformed", "JSON"),
    (b'{"type":"step","step":5', "malformed", "JSON"),
    (b'{"type":"stop"}', "malformed", "`type`"),
    (b'{"type":"step","step":5}', "malformed", "`t`"),
    (b'{"type":"step","step":5,"t":5,"tokens":"many"}', "malformed", "`tokens`"),
    (b'{"type":"step","step":5,"t":NaN}', "malformed", "`t`"),
    (b'{"type":"step","step":5,"t":5,"tokens":-1}', "out_of_range", "`tokens`"),
    (b'{"type":"step","step":5,"t":5,"paused":{"eval":4.5}}', "out_of_range", "`paused`"),
    (b'{"type":"step","step":5,"t":5,"pause":"warmup"}', "out_of_range", "`pause`"),
    (b'{"type":"step","step":0,"t":5}', "backwards", "`step`"),
    (b'{"type":"step","step":5,"t":5,"tokens":7999}', "backwards", "`tokens`"),
    (json.dumps(BASE_HELLO).encode(), "out_of_order", "hello"),
    (b'{"type":"hello","v":2,"run":"r"}', "version", "`v`"),
    (b'{"type":"step","step":5,"t":5,"pause":"' + b"x" * 257 + b'"}', "limit", "256"),
    (b"[" * 100_000, "limit", "64 levels"),
    (b'{"type":"step","step":5,"t":5,"x":"' + b"x" * 4 * MIB + b'"}', "too_long", "4 MiB"),
]


def test_each_bad_line_is_answered_and_counted_and_changes_nothing(daemon):
    bad, good = (daemon.rank(rank=rank, world_size=2, replies=bool(rank)) for rank in (0, 1))
    for rank in (bad, good):
        rank.steady([0, 1])
    for line, reason, named in BAD_LINES:
        bad.send(line + b"\n")
        reply = bad.reply()
        assert (reply["type"], reply["reason"]) == ("error", reason), line[:80]
        assert named in reply["message"], line[:80]
    for rank in (bad, good):
        rank.steady([10])

    assert good.reply()["mfu"] == pytest.approx(0.4)
    scrape = daemon.scrape()
    assert [sample.value for sample in scrape.all("mfud_tokens_total")] == [80_000, 80_000]
    for sample in scrape.all("mfud_rejected_messages_total"):
        assert sample.value == sum(reason == sample.labels["reason"] for _, reason, _ in BAD_LINES)


def test_a_connection_goes_on_after_a_refused_hello(daemon):
    rank = daemon.connect()
    rank.report(0, 0, 0)
    assert "hello" in rank.reply()["message"]
    rank.send({**BASE_HELLO, "rank": 3})
    assert "`rank`" in rank.reply()["message"]
    rank.send(BASE_HELLO)
    rank.steady([0, 1, 10])
    daemon.until("mfud_step", 10)


def test_lines_may_come_in_any_pieces_with_crlf_and_blank_lines(daemon):
    reports = [{"type": "step", "step": step, "t": step, "tokens": 8000 * step} for step in (0, 1, 10)]
    rank = daemon.connect()
    for byte in "\r\n\r\n".join(map(json.dumps, [BASE_HELLO, *reports, {"type": "bye"}])).encode():
        rank.send(bytes([byte]))
    rank.close()
    scrape = daemon.until("mfud_rank_state", 1, state="finished")
    assert (scrape.get("mfud_mfu_ratio"), scrape.sum("mfud_rejected_messages_total")) == (pytest.approx(0.4), 0)


def test_a_rank_killed_mid_line_loses_only_that_line(daemon):
    rank = daemon.rank()
    rank.steady([0, 1, 10])
    rank.send(b'{"type":"step","step":20,"t":20,"tokens":16')
    rank.close()
    assert daemon.until("mfud_rank_state", 1, state="lost").get("mfud_tokens_total") == 80_000


def test_a_config_of_nearly_4_mib_with_infinity_in_it_is_accepted(daemon):
    dimensions = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 10, "n_positions": 8}
    model = {"model_type": "gpt2", **dimensions, "limit": [0, float("inf")], "note": "x" * (4 * MIB - 1000)}
    daemon.rank(model=model, flops_per_token=None, seq_len=8).steady([0, 1, 10])
    assert daemon.until("mfud_mfu_ratio").get("mfud_run_info", model_type="gpt2") == 1


def test_a_burst_of_bad_lines_is_all_answered_but_hardly_logged(daemon):
    rank = daemon.rank()
    rank.send(b"x\n" * 200)
    assert all(rank.reply()["type"] == "error" for _ in range(200))
    assert daemon.log.count("refused") < 50


def test_a_rank_that_floods_and_never_reads_costs_little_memory_and_holds_nobody_up(daemon):
    flooder, before = daemon.rank(run="flood"), peak_mib(daemon)
    flood = threading.Thread(target=flooder.send, args=[b'{"type":"what"}\n' * 100_000])
    flood.start()
    rank = daemon.rank(replies=True)
    rank.steady([0, 1, 10])
    assert rank.reply()["mfu"] == pytest.approx(0.4)
    flood.join()
    daemon.until("mfud_rejected_messages_total", 100_000, reason="malformed", timeout=120)
    assert peak_mib(daemon) - before < 8


def test_the_connection_after_1024_is_refused_by_name(daemon):
    allow_many_files()
    ranks = [eventually(lambda rank=rank: daemon.rank(rank=rank, world_size=1024)) for rank in range(1024)]
    assert "1024 connections" in daemon.connect().reply()["message"]
    for rank in ranks:
        rank.steady([0, 1, 10])
    scrape = eventually(lambda: (scrape := daemon.scrape()).sum("mfud_steps_total") == 10 * 1024 and scrape)
    assert scrape.get("mfud_mfu_ratio") == pytest.approx(0.4)


def test_an_older_connection_is_told_of_its_takeover_and_closed(daemon):
    older = daemon.rank()
    daemon.until("mfud_world_size")
    daemon.rank()
    assert older.reply()["reason"] == "taken_over"
    with contextlib.suppress(ConnectionResetError):
        assert older.reply() is None
    assert daemon.scrape().get("mfud_rank_state", state="training") == 1


def test_a_rank_that_has_stopped_sending_still_gets_its_last_replies(daemon):
    rank = daemon.rank(replies=True)
    rank.steady([0, 1, 7])
    rank.send({"type": "bye"})
    rank.socket.shutdown(socket.SHUT_WR)
    assert (rank.reply()["step"], rank.reply()) == (7, None)
