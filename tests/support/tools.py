"""Programs that the tests need: taken from PATH, or unpacked into an ignored folder without root."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.process import ROOT

TOOLS = Path(os.environ.get("MFUD_TEST_TOOLS") or ROOT / ".tools")


def debian(program, *packages, suite=None):
    """`program` from PATH, else from these packages of the system's archive, or of another `suite` of it."""
    if found := shutil.which(program):
        return Path(found)
    assert shutil.which("apt-get"), f"The tests need `{program}`: put it on PATH."
    target = TOOLS / "debian" / "-".join(filter(None, [packages[0], suite]))
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with (target.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Tests that run side by side may want the same program.
            if not target.exists():
                _unpack(packages, suite, target)
    return target / "usr/bin" / program


def _unpack(packages, suite, target):
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        subprocess.run(["apt-get", "-qq", *_apt_options(suite), "download", *packages], cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, f"{scratch}/root"], check=True)
        Path(scratch, "root").rename(target)


def _apt_options(suite):
    """Options that give apt a package index of our own, freshly updated."""
    state = TOOLS / "apt" / (suite or "system")
    for folder in ("lists/partial", "cache/archives/partial", "none"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    options = [f"-oDir::State::lists={state}/lists", f"-oDir::Cache={state}/cache", "-oAPT::Sandbox::User=root"]
    if suite:
        query = ["apt-get", *_apt_options(None), "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
        assert mirrors, f"A program of Debian {suite} is needed, and this is no Debian system: put it on PATH."
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (state / "sources.list").write_text(f"deb [signed-by={keyring}] {mirrors[0]} {suite} main\n")
        options += [f"-oDir::Etc::sourcelist={state}/sources.list", f"-oDir::Etc::sourceparts={state}/none"]
    # A third party's source may be out of reach; the download that follows says whether that mattered.
    subprocess.run(["apt-get", "-qq", *options, "update"], check=False)
    return options
