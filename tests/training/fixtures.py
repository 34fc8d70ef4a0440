"""Fixtures of the client's tests, which name this module in `pytest_plugins`."""

import tempfile

import pytest

from mfud import _guard, _parts, _rank, _recorder
from training.wire import Clock, Recorder


@pytest.fixture
def recorder():
    with tempfile.TemporaryDirectory(prefix="mfud-") as folder:
        server = Recorder(folder)
        yield server
        server.close()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (_recorder, _parts):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def said(caplog):
    """Gives the client's warnings so far, and makes each test start like a new process."""
    _guard._warned.clear()
    yield lambda: [record.getMessage() for record in caplog.records if record.name == "mfud"]
    for still_open in tuple(_rank.recorders):
        still_open.close(finished=True)
