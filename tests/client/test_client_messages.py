"""Messages that are no running totals. The test serves the socket, so it decides what is accepted and when it reads."""

import json
import threading

import pytest
from training.wire import BASE

import mfud
from support.process import eventually

pytest_plugins = ["training.fixtures"]
pytestmark = pytest.mark.usefixtures("said")
ACCEPTS_NOTES = b'{"type":"capabilities","accepts":["hello","step","bye","note"]}\n'
LARGE = "x" * (1 << 20)  # more than a socket holds


@pytest.fixture
def tracker(recorder, clock):
    return recorder.tracker(device="cpu")


@pytest.fixture
def link(tracker):
    return tracker._recorder.link


@pytest.fixture
def connection(recorder, tracker):
    with recorder.accept() as connection:
        yield connection


def until_closed(tracker, connection):
    """Reads while the client sends all that it can, and closes it. Gives every line."""
    lines, link = [], tracker._recorder.link
    reader = threading.Thread(target=lambda: lines.extend(connection.makefile("rb")))
    reader.start()
    eventually(lambda: link.poll() or not (link.backlog or link.messages))
    tracker.close()
    reader.join()
    return [json.loads(line) for line in lines]


def notes(messages):
    return [message["n"] for message in messages if message["type"] == "note"]


def test_a_message_waits_for_the_answer_and_goes_only_if_its_type_is_accepted(tracker, link, connection):
    link.post("note", {"n": 1})
    link.post("other", {})
    link.post("note", {"n": 2})
    hello, _baseline = map(json.loads, connection.recv(1 << 16).splitlines())
    assert hello["capabilities"] is True
    assert [link.accepts(kind) for kind in ("step", "note", "other")] == [True, None, None]
    connection.sendall(ACCEPTS_NOTES)
    assert [link.accepts(kind) for kind in ("step", "note", "other")] == [True, True, False]
    tracker.step()
    assert notes(map(json.loads, connection.recv(1 << 16).splitlines())) == [1, 2]
    report, bye = until_closed(tracker, connection)
    assert (report["dropped_messages"], bye) == (1, {"type": "bye"})


def test_a_daemon_that_never_answers_gets_no_message_and_hears_how_many_were_dropped(recorder, tracker, link):
    link.post("note", {"n": 1})
    tracker.step()
    tracker.close()
    messages = recorder.messages()
    assert {message["type"] for message in messages} == {"hello", "step", "bye"}
    assert "dropped_messages" not in messages[1]
    assert (messages[-2]["step"], messages[-2]["dropped_messages"]) == (1, 1)


def test_a_window_without_an_answer_shows_an_older_daemon(link, connection):
    connection.sendall(b'{"type":"window","step":10}\n')
    assert link.accepts("note") is False


def test_messages_survive_back_pressure_whole_and_in_order(tracker, link, connection, clock):
    connection.sendall(ACCEPTS_NOTES)
    for n in range(3):
        link.post("note", {"n": n, "text": LARGE})
        clock.steps(tracker, 2000)
    assert len(link.backlog) < len(LARGE) + 100_000
    messages = until_closed(tracker, connection)
    assert notes(messages) == [0, 1, 2]
    assert all(message["text"] == LARGE for message in messages if message["type"] == "note")
    assert messages[-2].items() >= {"type": "step", "step": 6000, "t": 6000, "tokens": 6000 * 8000}.items()
    assert "dropped_messages" not in messages[-2]


@pytest.mark.parametrize(("text", "posted", "kept"), [("", 70, 64), (LARGE, 5, 3)], ids=["count", "bytes"])
def test_the_queue_is_bounded_and_counts_what_it_refuses(tracker, link, connection, text, posted, kept):
    for n in range(posted):
        link.post("note", {"n": n, "text": text})
    connection.sendall(ACCEPTS_NOTES)
    messages = until_closed(tracker, connection)
    assert (notes(messages), messages[-2]["dropped_messages"]) == (list(range(kept)), posted - kept)


def test_a_lost_connection_drops_the_message_in_mid_line_and_asks_again(recorder, tracker, link, connection, clock):
    connection.sendall(ACCEPTS_NOTES)
    link.post("note", {"n": 1, "text": LARGE})
    link.post("note", {"n": 2})
    connection.close()
    clock.steps(tracker, 2)
    with recorder.accept() as second:
        assert link.accepts("note") is None
        second.sendall(ACCEPTS_NOTES)
        messages = until_closed(tracker, second)
    assert (messages[0]["type"], notes(messages), messages[-2]["dropped_messages"]) == ("hello", [2], 1)


def test_a_handler_gets_its_replies_soon_and_cannot_raise_into_a_step(clock, tracker, link, connection, said):
    heard = []
    link.on_reply("request", lambda reply: 1 / reply["n"])
    link.on_reply("request", heard.append)
    tracker.step()
    connection.sendall(b'{"type":"request","n":0}\n{"type":"unknown"}\n')
    clock.steps(tracker, 1, seconds=0.11)
    assert heard == [{"type": "request", "n": 0}]
    assert len(said()) == 1 and "ZeroDivisionError" in said()[0]


def test_a_step_does_not_read_the_socket_while_nothing_needs_an_answer(tracker, connection, said):
    tracker.step()
    connection.sendall(b'{"type":"error","message":"unread"}\n')
    for _ in range(30):
        tracker.step()
    assert said() == []
    tracker.close()
    assert said() == ["mfud: the daemon says: unread"]


def test_the_real_daemon_is_sent_no_type_that_it_does_not_know(daemon, clock, said):
    with mfud.Tracker(**BASE, socket=daemon.socket) as tracker:
        link = tracker._recorder.link
        link.post("no_such_type", {})
        clock.steps(tracker, 10)
        eventually(lambda: link.accepts("no_such_type") is False)
    scrape = daemon.until("mfud_rank_state", 1, state="finished")
    assert (scrape.get("mfud_tokens_total"), scrape.sum("mfud_rejected_messages_total")) == (80_000, 0)
    assert (link.dropped_messages, said()) == (1, [])
