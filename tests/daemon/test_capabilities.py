"""A client can ask which types of message its daemon accepts."""


def test_the_daemon_answers_only_a_client_that_asks(daemon):
    asking, silent = daemon.rank(run="a", capabilities=True), daemon.rank(run="b")
    answer = asking.reply()
    assert answer["type"] == "capabilities"
    assert {"hello", "step", "bye"} <= set(answer["accepts"])
    silent.send({"type": "unheard of"})
    assert silent.reply()["type"] == "error"


def test_messages_that_a_client_dropped_are_exported(daemon):
    rank = daemon.rank()
    rank.steady([0, 1])
    assert daemon.until("mfud_steps_total", 1).get("mfud_client_dropped_messages_total") is None
    rank.report(2, 2.0, 16_000, dropped_messages=3)
    assert daemon.until("mfud_steps_total", 2).get("mfud_client_dropped_messages_total") == 3
