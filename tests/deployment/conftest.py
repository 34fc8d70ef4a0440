import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from support.process import ROOT


class Release(NamedTuple):
    wheel: Path
    binary: Path
    chart: Path


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """What scripts/release builds, or has built into MFUD_TEST_DIST. It is the tests' only release build."""
    if built := os.environ.get("MFUD_TEST_DIST"):
        dist = Path(built).resolve()
    else:
        dist = tmp_path_factory.mktemp("dist")
        subprocess.run([ROOT / "scripts/release", dist], check=True)
    return Release(*(next(dist.glob(pattern)) for pattern in ("mfud-*.whl", "mfud-*-linux-*", "mfud-*.tgz")))
