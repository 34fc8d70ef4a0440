import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from support.process import ROOT

# Optimising takes most of a release build's time, and has no bearing on how its files are linked or installed.
UNOPTIMISED = {
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
}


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
        # Workers take turns, since maturin moves the binary about within target/.
        command = ["flock", ROOT / "Cargo.toml", ROOT / "scripts/release", dist]
        subprocess.run(command, env={**os.environ, **UNOPTIMISED}, check=True)
    return Release(*(next(dist.glob(pattern)) for pattern in ("mfud-*.whl", "mfud-*-linux-*", "mfud-*.tgz")))
