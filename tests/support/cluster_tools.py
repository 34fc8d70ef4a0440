"""Programs from npm and conda-forge that the heavy deployment tests need, installed once into the tools folder."""

import shutil
import subprocess

from support.tools import TOOLS


def _installed(folder, packages, command):
    """Runs `command` with `packages`, unless `folder` already has exactly those."""
    receipt = folder / "installed-for-tests"
    if not receipt.exists() or receipt.read_text() != " ".join(packages):
        subprocess.run([*command, *packages], check=True)
        receipt.write_text(" ".join(packages))
    return folder


def npm(name, *packages):
    """A node_modules folder with these packages."""
    assert shutil.which("npm"), "This test needs Node.js 20 or newer: put `node` and `npm` on PATH."
    folder = TOOLS / "npm" / name
    folder.mkdir(parents=True, exist_ok=True)
    command = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    return _installed(folder, packages, command) / "node_modules"


def conda(name, programs, packages):
    """The paths of `programs` by name: from these packages of conda-forge, or without micromamba from PATH."""
    if not shutil.which("micromamba"):
        found = {program: shutil.which(program) for program in programs}
        assert all(found.values()), f"This test needs `micromamba` on PATH, or else all of: {', '.join(programs)}."
        return found
    folder = conda_prefix(name, packages)
    return {program: folder / "bin" / program for program in programs}


def conda_prefix(name, packages):
    """A folder with these packages of conda-forge."""
    assert shutil.which("micromamba"), f"This test needs `micromamba` on PATH, for {', '.join(packages)}."
    folder = TOOLS / "conda" / name
    verb = "install" if (folder / "conda-meta").exists() else "create"
    command = ["micromamba", verb, "--quiet", "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge"]
    return _installed(folder, packages, command)
