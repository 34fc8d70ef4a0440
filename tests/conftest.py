import os

import pytest

from support.daemon import Daemon

# No test may inherit a destination, a key or a rank from the shell that runs it.
for _name in list(os.environ):
    if _name.startswith(("MFUD_", "OTEL_", "WANDB_", "SLURM_")) and not _name.startswith("MFUD_TEST_"):
        del os.environ[_name]
os.environ.update(HF_HUB_OFFLINE="1", NETRC=os.devnull, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked heavy")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        heavy = [item for item in items if item.get_closest_marker("heavy")]
        config.hook.pytest_deselected(items=heavy)
        items[:] = [item for item in items if not item.get_closest_marker("heavy")]


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--all") and terminalreporter.stats.get("deselected"):
        terminalreporter.write_line("Heavy tests were left out; `scripts/test --all` runs them.")


@pytest.fixture
def serve():
    """Starts real daemons, as in `serve("--linger", "1s", env={...})`, and ends them after the test."""
    daemons = []

    def start(*flags, **options):
        daemons.append(Daemon(*flags, **options))
        return daemons[-1].start()

    yield start
    for daemon in daemons:
        daemon.close()


@pytest.fixture
def daemon(serve):
    return serve()
