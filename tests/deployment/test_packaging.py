"""Each way of installing gives what it promises. They share one release build of the dependencies."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from training import llama
from training.wire import TORCHRUN

from support.process import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3000)]


def run(*command, cwd=None):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    env["CARGO_TARGET_DIR"] = str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target"))
    # Optimising the program as a whole takes minutes each time, and has no bearing on how it is installed.
    env.update(CARGO_PROFILE_RELEASE_LTO="off", CARGO_PROFILE_RELEASE_CODEGEN_UNITS="16")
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


def check_pip_install(source, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv/bin"
    run(programs / "pip", "install", "--quiet", source)
    location = run(programs / "python", "-c", "import mfud, mfud.bench; print(mfud.__path__[0])", cwd=folder).strip()
    assert location.startswith(str(folder))
    assert os.path.exists(f"{location}/py.typed")
    # PyTorch is borrowed from the tests. Without PYTHONPATH, ranks import the installed client, not the embedded one.
    Path(location).with_name("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    check_example(programs / "mfud", ["env", "-u", "PYTHONPATH", programs / "python"], folder)


def test_a_wheel_gives_the_command_and_the_client(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("mfud-*.whl")
    check_pip_install(wheel, tmp_path)


def test_cargo_install_gives_the_command(tmp_path):
    run("cargo", "install", "--quiet", "--locked", "--path", ROOT, "--root", tmp_path)
    check_example(tmp_path / "bin/mfud", [sys.executable], tmp_path)


def test_a_git_url_gives_the_command_and_the_client(tmp_path):
    check_pip_install(f"git+{ROOT.as_uri()}", tmp_path)
