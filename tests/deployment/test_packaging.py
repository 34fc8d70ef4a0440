"""Each way of installing gives what it promises. Those from source are built without optimisation, to save minutes."""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from training import llama
from training.wire import TORCHRUN

from support.cluster_tools import conda_prefix
from support.kubernetes import helm_program
from support.process import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3000)]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")


def run(*command, cwd=None, **variables):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | variables
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=env, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_example(command, python, folder):
    """The example trains on two ranks beside the command's daemon, which books all of its work."""
    script = shutil.copy(llama.PATH, folder)
    training = [*python, *TORCHRUN, "--nproc-per-node=2", script, *llama.FLAGS]
    run(command, "run", "--listen", "127.0.0.1:0", "--", *training, cwd=folder)
    (report,) = json.loads(run(command, "report", "--json", ".mfud", cwd=folder))["runs"]
    assert report["tokens"] == sum(map(len, llama.example_documents()))
    assert report["mfu"] > 0


def check_pip_install(source, folder, **variables):
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv/bin"
    run(programs / "pip", "install", "--quiet", source, **variables)
    location = run(programs / "python", "-c", "import mfud, mfud.bench; print(mfud.__path__[0])", cwd=folder).strip()
    assert location.startswith(str(folder))
    assert os.path.exists(f"{location}/py.typed")
    # PyTorch is borrowed from the tests. Without PYTHONPATH, ranks import the installed client, not the embedded one.
    Path(location).with_name("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    check_example(programs / "mfud", ["env", "-u", "PYTHONPATH", programs / "python"], folder)


def test_the_wheel_gives_the_command_and_the_client(release, tmp_path):
    assert "manylinux_2_17" in release.wheel.name
    check_pip_install(release.wheel, tmp_path)


def test_the_binary_runs_on_glibc_2_17(release, serve, tmp_path, monkeypatch):
    needed = re.findall(r"Name: GLIBC_([\d.]+)", run("readelf", "--version-info", release.binary))
    assert max(tuple(map(int, version.split("."))) for version in needed) <= (2, 17)

    system = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
    (loader,) = conda_prefix("glibc", [f"sysroot_{system}=2.17"]).resolve().glob("*/sysroot/lib64/ld-2.17.so")
    old = tmp_path / "mfud"
    old.write_text(f'#!/bin/sh\nexec "{loader}" --library-path "{loader.parent}" "{release.binary}" "$@"\n')
    old.chmod(0o755)
    monkeypatch.setattr("support.daemon.BINARY", old)
    daemon = serve("--journal", tmp_path / "journal")
    rank = daemon.rank()
    rank.steady(range(11))
    rank.bye()
    assert daemon.until("mfud_rank_state", 1, state="finished").get("mfud_mfu_ratio") == pytest.approx(0.4)
    libraries = re.findall(r"/\S+\.so\S*", Path(f"/proc/{daemon.process.pid}/maps").read_text())
    assert {Path(library).parent for library in libraries} == {loader.parent}
    assert daemon.stop() == 0
    (report,) = json.loads(run(old, "report", "--json", tmp_path / "journal"))["runs"]
    assert report["mfu"] == pytest.approx(0.4)


def test_the_packaged_chart_is_the_source_chart(release):
    settings = ["--set", "image=mfud:1", "--api-versions", "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"]
    packaged = run(helm_program(), "template", release.chart, *settings)
    assert packaged == run(helm_program(), "template", ROOT / "deploy/helm/mfud", *settings)
    assert "mfud-fleet" in packaged


def test_the_files_have_the_commands_version_and_their_sums(release):
    version = run(release.binary, "--version").split()[1]
    assert all(path.name.startswith(f"mfud-{version}") for path in release)
    sums = {f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}" for path in release}
    assert set((release.binary.parent / "SHA256SUMS").read_text().splitlines()) == sums


def test_cargo_install_gives_the_command(tmp_path):
    run("cargo", "install", "--quiet", "--locked", "--debug", "--path", ROOT, "--root", tmp_path)
    check_example(tmp_path / "bin/mfud", [sys.executable], tmp_path)


def test_a_git_url_gives_the_command_and_the_client(tmp_path):
    # The compiled dependencies are copied, so that this build does not replace the binary under test.
    with tempfile.TemporaryDirectory() as target:
        shutil.copytree(TARGET / "debug", f"{target}/debug", ignore=shutil.ignore_patterns("incremental", "*mfud*"))
        variables = {"CARGO_TARGET_DIR": target, "CARGO_INCREMENTAL": "0", "MATURIN_PEP517_ARGS": "--profile dev"}
        check_pip_install(f"git+{ROOT.as_uri()}", tmp_path, **variables)
