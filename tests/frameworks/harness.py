"""Runs a command under `mfud run`, and reads the daemon's API before the daemon goes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import NamedTuple

from support.process import BINARY, ROOT, eventually, free_port

SCRIPTS = Path(__file__).parent
# The client under test is the embedded one, so python/ is not on the path.
ENVIRONMENT = {"PYTHONPATH": str(ROOT / "tests"), "PYTHONDONTWRITEBYTECODE": "1"}


class Outcome(NamedTuple):
    runs: dict
    output: str
    folder: Path

    def read(self, name):
        return json.loads((self.folder / name).read_text())


def torchrun(script, *arguments, ranks=2):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *meeting]
    return [*map(str, [*launcher, SCRIPTS / script, *arguments])]


def under_mfud(command, folder, env=None, binary=BINARY, flags=("--peak-tflops", "1")):
    log, status = folder / "output", folder / "status"
    hold = ["sh", "-c", f'"$@" </dev/null; echo $? >{status}; read line; true', "sh"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [binary, "run", "--listen", "127.0.0.1:0", "--linger", "1h", *flags, "--", *hold, *map(str, command)],
            cwd=folder,
            env={**os.environ, **ENVIRONMENT, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        eventually(lambda: process.poll() is not None or status.read_text(), 550, log.read_text)
        assert status.read_text() == "0\n", log.read_text()[-6000:]
        url = re.search(r"(http://127\.0\.0\.1:\d+)/metrics", log.read_text())[1]

        def fetch():
            with urllib.request.urlopen(f"{url}/api/v1/runs", timeout=30) as response:
                return {run["run"]: run for run in json.load(response)["runs"]}

        eventually(lambda: all(run["ended"] for run in fetch().values()))
        runs = fetch()
        process.stdin.close()
        assert process.wait(60) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return Outcome(runs, log.read_text(), folder)


def per_rank(run, field):
    return [rank[field] for rank in run["ranks"]]
