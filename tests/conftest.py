import os
import re

import pytest

from support.daemon import Daemon

# No test may inherit a destination, a key or a rank from the shell that runs it.
for _name in list(os.environ):
    if _name.startswith(("MFUD_", "OTEL_", "WANDB_", "SLURM_")) and not _name.startswith("MFUD_TEST_"):
        del os.environ[_name]
os.environ.update(HF_HUB_OFFLINE="1", NETRC=os.devnull, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked heavy")
    parser.addoption("--quick", action="store_true", help="also leave out the tests marked slow or torch")


def markers_left_out(config):
    if config.getoption("--quick"):
        return {"heavy", "slow", "torch"}
    return set() if config.getoption("--all") else {"heavy"}


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not import a file that is marked as a whole, since its imports may not be installed."""
    if config.getoption("--quick") and collection_path.match("test_*.py"):
        markers = "|".join(markers_left_out(config))
        if re.search(rf"(?m)^pytestmark = .*mark\.({markers})\b", collection_path.read_text(encoding="utf-8")):
            return True
    return None


def pytest_collection_modifyitems(config, items):
    unwanted = markers_left_out(config)
    left_out = {item for item in items if any(marker.name in unwanted for marker in item.iter_markers())}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--quick"):
        terminalreporter.write_line("This was the quick tier; `scripts/test` runs more.")
    elif not config.getoption("--all") and terminalreporter.stats.get("deselected"):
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
