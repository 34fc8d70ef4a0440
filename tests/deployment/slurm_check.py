"""Runs deploy/slurm/train.sbatch under a real Slurm of one node, to its end and into scancel.

Slurm listens on every interface and needs root, so this is no part of the suite. Give it a network of its own:

    cargo build && sudo unshare --net --uts "$(scripts/venv)"/bin/pytest tests/deployment/slurm_check.py

Run it once without `unshare` first: it then only downloads the programs.
"""

import os
import socket
import subprocess

import pytest

from support.process import BINARY, ROOT, background, eventually
from support.prometheus import prometheus
from support.tools import debian

PACKAGES = ["slurmd", "slurmctld", "slurm-client", "slurm-wlm-basic-plugins", "libhwloc15", "libnuma1", "liblz4-1"]
TRAINER = """
import os, time, mfud
with open("cpus", "w") as file:
    file.write(os.environ["SLURM_CPUS_PER_TASK"])
tracker = mfud.Tracker(flops_per_token=1e9, device={"peak_tflops": 1})
while not os.path.exists("seen"):
    tracker.add(tokens=1)
    tracker.step()
    time.sleep(0.05)
"""


@pytest.fixture
def slurm(tmp_path):
    """Runs a command of Slurm."""
    usr = debian("sbatch", *PACKAGES).parents[1]
    debian("prometheus", "prometheus")
    if subprocess.check_output(["ip", "route"]):
        pytest.skip("the programs are there; now run this under `unshare --net --uts`")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)  # or getaddrinfo finds nothing
    socket.sethostname("localhost")
    (plugins,) = usr.glob("lib/*/slurm-wlm")
    settings = f"""ClusterName=test SlurmctldHost=localhost(127.0.0.1) SlurmUser=root AuthType=auth/none
        CredType=cred/none PluginDir={plugins} StateSaveLocation={tmp_path} SlurmdSpoolDir={tmp_path}
        SlurmctldPidFile={tmp_path}/ctld.pid SlurmdPidFile={tmp_path}/d.pid ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres SlurmdParameters=config_overrides MpiDefault=none MailProg=/bin/true""".split()
    settings += ["NodeName=localhost NodeAddr=127.0.0.1 CPUs=64", "PartitionName=all Nodes=localhost Default=YES"]
    (tmp_path / "slurm.conf").write_text("\n".join(settings) + "\n")
    env = {**os.environ, "SLURM_CONF": f"{tmp_path}/slurm.conf", "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}"}
    env.update(
        PATH=f"{tmp_path}:{usr}/bin:{env['PATH']}", TARGETS_FOLDER=f"{tmp_path}/targets", LISTEN_HOST="127.0.0.1"
    )

    def run(*command):
        return subprocess.run(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout.strip()

    with (
        background([usr / "sbin/slurmctld-wlm", "-D"], tmp_path / "ctld.log", env=env),
        background([usr / "sbin/slurmd-wlm", "-D", "-d", usr / "sbin/slurmstepd-wlm"], tmp_path / "d.log", env=env),
    ):
        eventually(lambda: "idle" in run("sinfo"), 60, (tmp_path / "d.log").read_text)
        yield run


@pytest.mark.parametrize("ending", ["finished", "lost"])
def test_prometheus_sees_how_the_job_ends(slurm, tmp_path, ending):
    (tmp_path / "mfud").symlink_to(BINARY)
    (tmp_path / "torchrun").write_text("#!/bin/sh\nexec python3 train.py\n")
    (tmp_path / "torchrun").chmod(0o755)
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "targets").mkdir()
    script = (ROOT / "deploy/slurm/train.sbatch").read_text()
    (tmp_path / "train.sbatch").write_text(script.replace("#SBATCH --gpus-per-node=8\n", ""))
    found = [{"files": [f"{tmp_path}/targets/*.yaml"]}]
    scrapes = [{"job_name": "mfud", "scrape_interval": "15s", "file_sd_configs": found}]
    log = tmp_path / "job.log"
    with prometheus(tmp_path, scrape_configs=scrapes) as server:
        job = slurm("sbatch", "--parsable", "--nodes=1", f"--output={log}", "train.sbatch")
        eventually(lambda: server.value(f'mfud_mfu_ratio{{run="llama-{job}"}}'), 90, log.read_text)
        assert (tmp_path / "cpus").read_text() == "64"
        if ending == "lost":
            slurm("scancel", job)
        else:
            (tmp_path / "seen").touch()
        eventually(lambda: not slurm("squeue", "--noheader"), 90, log.read_text)
        assert server.value(f'last_over_time(mfud_rank_state{{state="{ending}"}}[2m])') == 1, log.read_text()
    assert list((tmp_path / "targets").iterdir()) == []
