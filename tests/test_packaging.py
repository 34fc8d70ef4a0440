"""Each way of installing gives what it promises. They share one release build of the dependencies."""

import os
import subprocess
import sys

import pytest

from support.process import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3000)]

TRAINING = """
import time, mfud
with mfud.Tracker("llama-3.1-8b", run="installed", seq_len=8, device="h100-sxm") as tracker:
    for _ in range(10):
        time.sleep(0.01)
        tracker.add(tokens=8)
        tracker.step()
"""


def run(*command, cwd=None):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    env["CARGO_TARGET_DIR"] = str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target"))
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=env, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def check_command(command, python, folder):
    """The command runs a daemon, and a training script reports to it."""
    (folder / "train.py").write_text(TRAINING)
    output = run(command, "run", "--listen", "127.0.0.1:0", "--", python, "train.py", cwd=folder)
    assert "installed" in output
    assert "MFU" in output


def check_pip_install(source, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv/bin"
    run(programs / "pip", "install", "--quiet", source)
    location = run(programs / "python", "-c", "import mfud, mfud.bench; print(mfud.__path__[0])", cwd=folder).strip()
    assert location.startswith(str(folder))
    assert os.path.exists(f"{location}/py.typed")
    check_command(programs / "mfud", programs / "python", folder)


def test_a_wheel_gives_the_command_and_the_client(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("mfud-*.whl")
    check_pip_install(wheel, tmp_path)


def test_cargo_install_gives_the_command(tmp_path):
    run("cargo", "install", "--quiet", "--locked", "--path", ROOT, "--root", tmp_path)
    check_command(tmp_path / "bin/mfud", sys.executable, tmp_path)


def test_a_git_url_gives_the_command_and_the_client(tmp_path):
    check_pip_install(f"git+{ROOT.as_uri()}", tmp_path)
