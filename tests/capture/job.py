"""Starts a training script of this folder, and runs `mfud profile` beside it."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.process import ROOT, eventually, free_port, mfud

HERE = Path(__file__).parent


class Job:
    """Ranks in a folder of their own, which is also their temporary folder. No command here looks beyond it."""

    def __init__(self, stack, socket=None):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mfud-")))
        self.env = {
            "PYTHONPATH": f"{ROOT / 'tests'}" + (f":{ROOT / 'python'}" if socket else ""),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(self.folder),
            "MFUD_SOCKET": str(socket or self.folder / "none.sock"),
            "MFUD_RUN": "r",
        }
        self._stack, self._log = stack, self.folder / "log"

    def spawn(self, command, **env):
        options = {"cwd": self.folder, "env": {**os.environ, **self.env, **env}, "start_new_session": True}
        with self._log.open("ab") as log:
            process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, **options)

        @self._stack.callback
        def end():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        return process

    def start(self, script, client, ranks=1, launcher=(), **env):
        command = [sys.executable, HERE / script, client]
        if ranks > 1:
            env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(ranks))
            command = ["sh", "-c", 'RANK=1 "$@" & RANK=0 "$@" && wait $!', "sh", *command]
        self._trainer = self.spawn([*launcher, *command], **env)
        return self

    @property
    def log(self):
        return self._log.read_text()

    def until(self, probe):
        def alive_and():
            assert self._trainer.poll() is None, self.log
            return probe()

        return eventually(alive_and, 120, lambda: self.log)

    def until_file(self, name):
        self.until((self.folder / name).exists)
        (self.folder / name).unlink()

    def profile(self, *flags, check=True):
        return mfud("profile", *flags, env=self.env, cwd=self.folder, check=check, timeout=300)

    def traces(self):
        paths = sorted(self.folder.glob("profile-r-*/*"))
        return [json.loads(gzip.decompress(path.read_bytes())) for path in paths]

    def finish(self, stop=True):
        if stop:
            (self.folder / "stop").touch()
        assert self._trainer.wait(300) == 0, self.log
        ranks = [json.loads(path.read_text()) for path in sorted(self.folder.glob("rank-*.json"))]
        assert [rank["left"] for rank in ranks] == [{}] * len(ranks)
        return ranks
