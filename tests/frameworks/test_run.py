"""`mfud run` as a wrapper: whatever the daemon does, the command runs and ends as it would have alone."""

import contextlib
import json
import os
import pty
import re
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.process import BINARY, eventually, mfud

RUN = [str(BINARY), "run", "--listen", "127.0.0.1:0"]
TRAIN = """
import mfud
with mfud.Tracker(run="tiny", flops_per_token=1e6, device={"peak_tflops": 1}) as tracker:
    for _ in range(20):
        tracker.add(tokens=100)
        tracker.step()
"""
# Writes down each signal that it gets, and ends on SIGUSR2.
LISTEN = """
import os, signal
heard = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
with open("signals", "w", buffering=1) as file:
    print("ready", file=file)
    while (number := signal.sigwait(heard)) != signal.SIGUSR2:
        print(signal.Signals(number).name, file=file)
raise SystemExit(7)
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(code):
    return ["--", sys.executable, "-c", code]


def run(*arguments, **options):
    return mfud(*RUN[1:], *arguments, **{"check": False, **options})


@contextlib.contextmanager
def started(*arguments, **options):
    process = subprocess.Popen([*RUN, *arguments], **{"stderr": subprocess.PIPE, "start_new_session": True, **options})
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def children(process):
    """mfud's children by role."""
    found = {}
    for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        line = Path(f"/proc/{pid}/cmdline").read_text()
        role = "witness" if line.startswith("witness") else "daemon" if line.startswith(RUN[0]) else "command"
        found[role] = int(pid)
    return found


def heard():
    return Path("signals").read_text().split()[1:]


def until_listening(process):
    eventually(lambda: Path("signals").read_text() and len(children(process)) == 3)


def ask_to_end(process):
    """Signals are passed on in order, so any second copy of an earlier one has arrived by the time this one does."""
    eventually(lambda: re.search(r"ShdPnd:\s*0+\n", Path(f"/proc/{process.pid}/status").read_text()))
    process.send_signal(signal.SIGUSR2)
    assert process.wait(60) == 7


def test_the_embedded_client_reports_and_a_summary_follows_on_standard_error():
    done = run("--linger", "0s", *python(TRAIN + "print('trained')"))
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert re.search(r"^tiny\b.*MFU", done.stderr, re.MULTILINE | re.DOTALL)


def test_each_invocation_has_a_journal_that_report_finds():
    for _ in range(2):
        run(*python(TRAIN))
    assert len(list(Path(".mfud").iterdir())) == 2
    runs = json.loads(mfud("report", ".mfud", "--json").stdout)["runs"]
    assert [each["tokens"] for each in runs] == [2000, 2000]


def test_a_folder_that_cannot_hold_a_journal_costs_only_the_journal():
    Path(".mfud").touch()
    assert re.search(r"^tiny\b", run(*python(TRAIN)).stderr, re.MULTILINE)


def test_a_command_that_does_not_train_is_told_what_mfud_can_find():
    done = run("--", "cat", input="piped")
    assert (done.returncode, done.stdout) == (0, "piped")
    assert "no training was seen" in done.stderr


def test_arguments_arrive_as_typed_with_or_without_the_separator():
    arguments = ["--listen", "--", "", "a b", "-h", os.fsdecode(b"\xff")]
    for separator in (["--"], []):
        done = subprocess.run([*RUN, *separator, "printf", "%s|", *arguments], capture_output=True)
        assert done.stdout == b"--listen|--||a b|-h|\xff|"


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 0", 0), ("exit 42", 42), ("kill -TERM $$", -15), ("kill -KILL $$", -9), ("kill -35 $$", -35)],
)
def test_the_exit_status_is_the_commands(script, status):
    assert run("--", "sh", "-c", script).returncode == status


def test_a_command_that_cannot_be_run_ends_as_in_a_shell():
    Path("plain").touch()
    missing, plain = run("--", "./missing"), run("--", "./plain")
    assert (missing.returncode, plain.returncode) == (127, 126)
    assert "cannot run `./missing`" in missing.stderr
    assert "no training" not in missing.stderr


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_whether_it_is_for_mfud_or_its_process_group(send, name):
    with started(*python(LISTEN)) as process:
        until_listening(process)
        send(process.pid, signal.Signals[name])
        ask_to_end(process)
        assert heard() == [name]


def test_a_schedulers_signal_to_every_process_leaves_the_daemon_to_finish():
    with started(*python(LISTEN)) as process:
        until_listening(process)
        for pid in (*children(process).values(), process.pid):
            os.kill(pid, signal.SIGTERM)
        ask_to_end(process)
        assert heard() == ["SIGTERM"]
        assert b"no training was seen" in process.stderr.read()


def test_a_command_in_a_process_group_of_its_own_still_gets_the_groups_signal():
    with started(*python("import os; os.setpgid(0, 0)" + LISTEN)) as process:
        until_listening(process)
        os.killpg(process.pid, signal.SIGTERM)
        ask_to_end(process)
        assert heard() == ["SIGTERM"]


@pytest.mark.parametrize("with_witness", [True, False])
def test_ctrl_c_at_a_terminal_arrives_once(with_witness):
    keyboard, terminal = pty.openpty()
    with started(*python(LISTEN), start_new_session=False, preexec_fn=lambda: os.login_tty(terminal)) as process:
        until_listening(process)
        if not with_witness:
            os.kill(children(process)["witness"], signal.SIGKILL)
        os.write(keyboard, b"\x03")
        eventually(heard)
        ask_to_end(process)
        assert heard() == ["SIGINT"]
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("unusual", [False, True])
@pytest.mark.parametrize("env", [{}, {"MFUD_DISABLE": "1"}])
def test_the_command_has_the_signal_state_limits_and_files_that_it_would_have_had(unusual, env):
    def inherit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        if unusual:
            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGCHLD):
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})

    for command in (
        ["grep", "-hE", "^(Sig(Blk|Ign)|Umask|Max)", "/proc/self/status", "/proc/self/limits"],
        ["ls", "/proc/self/fd"],
    ):
        options = {"capture_output": True, "preexec_fn": inherit, "env": {**os.environ, **env}, "check": True}
        assert subprocess.run([*RUN, "--", *command], **options).stdout == subprocess.run(command, **options).stdout


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--config", "missing.toml"], {}, "missing.toml"),
        (["--socket", "s" * 200], {}, "too long"),
        ([], {"MFUD_LINGER": "soon"}, "MFUD_LINGER"),
    ],
)
def test_training_goes_ahead_when_the_daemon_cannot_start(flags, env, cause):
    done = run(*flags, "--", "sh", "-c", "echo trained; exit 3", env=env)
    assert (done.returncode, done.stdout) == (3, "trained\n")
    assert cause in done.stderr
    assert "training goes ahead without mfud" in done.stderr


def test_signals_and_the_exit_status_outlive_a_daemon_that_crashes():
    with started(*python(LISTEN)) as process:
        until_listening(process)
        os.kill(children(process)["daemon"], signal.SIGKILL)
        process.send_signal(signal.SIGTERM)
        ask_to_end(process)
        assert heard() == ["SIGTERM"]
        assert b"no summary" in process.stderr.read()


def test_ctrl_c_ends_the_wait_for_a_frozen_daemon():
    with started(*python(LISTEN)) as process:
        until_listening(process)
        pids = children(process)
        os.kill(pids["daemon"], signal.SIGSTOP)
        process.send_signal(signal.SIGUSR2)
        eventually(lambda: not Path(f"/proc/{pids['command']}").exists())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 7


def test_when_mfud_is_killed_the_command_goes_on_and_the_daemon_clears_up():
    with started(*python("import os; open('socket', 'w').write(os.environ['MFUD_SOCKET'])" + LISTEN)) as process:
        until_listening(process)
        command = children(process)["command"]
        process.kill()
        eventually(lambda: not Path(Path("socket").read_text()).parent.exists())
        os.kill(command, signal.SIGUSR1)
        eventually(lambda: heard() == ["SIGUSR1"])


def test_a_closed_standard_error_changes_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*RUN, *python(TRAIN + "raise SystemExit(5)")], stderr=writer).returncode == 5
    os.close(writer)


def test_the_socket_is_private_and_nothing_is_left_behind(daemon, tmp_path):
    code = "import os; print(p := os.environ['MFUD_SOCKET'], oct(os.stat(os.path.dirname(p)).st_mode)[-3:])"
    long_folder = tmp_path / ("t" * 100)
    long_folder.mkdir()
    done = run(*python(TRAIN + code), env={"MFUD_SOCKET": str(daemon.socket), "TMPDIR": str(long_folder)})
    path, mode = done.stdout.split()
    assert mode == "700"
    assert "tiny" in done.stderr
    assert daemon.runs() == {}
    assert not Path(path).parent.exists()


def test_a_socket_given_as_a_flag_is_found_from_any_directory(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("s"))
    done = run("--socket", "mine", *python("import os; os.chdir('/'); print(os.environ['MFUD_SOCKET'])" + TRAIN))
    assert done.stdout == f"{Path.cwd()}/mine\n"
    assert "tiny" in done.stderr


def test_another_port_is_used_when_the_default_is_taken():
    with socket.socket() as holder:
        with contextlib.suppress(OSError):  # taken already, which serves as well
            holder.bind(("127.0.0.1", 9638))
            holder.listen()
        done = mfud("run", *python(TRAIN))
    assert re.search(r"http://127\.0\.0\.1:(\d+)/metrics", done.stderr)[1] != "9638"
    assert "tiny" in done.stderr


def test_mfud_disable_runs_the_bare_command():
    done = run("--", "sh", "-c", 'echo "[$MFUD_SOCKET]"', env={"MFUD_DISABLE": "1"})
    assert (done.stdout, done.stderr, os.listdir()) == ("[]\n", "", [])
