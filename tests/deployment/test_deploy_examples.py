"""The Compose, Slurm and systemd examples, each checked as far as it can be without its manager."""

import json
import os
import re
import stat
import subprocess

import pytest
import yaml

from support.cluster_tools import conda
from support.process import BINARY, ROOT, background, eventually, free_port
from support.prometheus import prometheus, promtool
from support.tools import debian

pytestmark = pytest.mark.slow

DEPLOY = ROOT / "deploy"

# Doubles for a cluster of one node. The trainer uses the client that `mfud run` provides, and waits to be seen.
PROGRAMS = {
    "scontrol": "echo 127.0.0.1",
    "srun": 'shift 2; exec "$@"',
    "mfud": f'exec {BINARY} "$@"',
    "torchrun": 'for script; do :; done; exec python3 "$script"',
}
TRAINER = """
import os, time, mfud
tracker = mfud.Tracker(flops_per_token=1e9, device={"peak_tflops": 1})
while not os.path.exists("seen"):
    tracker.add(tokens=1)
    tracker.step()
    time.sleep(0.05)
"""


def test_prometheus_finds_a_slurm_job_and_sees_it_finish(tmp_path):
    for name, script in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "train.py").write_text(TRAINER)
    port = free_port()
    # The script derives its port from the job's id, in a range where the test cannot be sure of a free one.
    script = (DEPLOY / "slurm/train.sbatch").read_text().replace("20000 + SLURM_JOB_ID % 10000", str(port))
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "TARGETS_FOLDER": f"{tmp_path}/targets"}
    env.update(SLURM_JOB_ID="77", SLURM_JOB_NAME="llama", SLURM_JOB_NODELIST="any", LISTEN_HOST="127.0.0.1")
    env["SLURM_CPUS_PER_TASK"] = "1"
    (tmp_path / "targets").mkdir()
    scrapes = [{"job_name": "mfud", "file_sd_configs": [{"files": [f"{tmp_path}/targets/*.yaml"]}]}]
    log = tmp_path / "job.log"
    with (
        background(["bash", "-c", script], log, cwd=tmp_path, env=env) as job,
        prometheus(tmp_path, scrape_configs=scrapes) as server,
    ):
        try:
            eventually(lambda: server.value('mfud_mfu_ratio{run="llama-77", node="127.0.0.1"}'), 60, log.read_text)
        finally:
            (tmp_path / "seen").touch()
        assert job.wait(60) == 0, log.read_text()
        eventually(lambda: server.value('last_over_time(mfud_rank_state{state="finished"}[1m])') == 1)
    assert list((tmp_path / "targets").iterdir()) == []


def test_the_slurm_prometheus_configuration_loads():
    subprocess.run([promtool(), "check", "config", DEPLOY / "slurm/prometheus.yaml"], check=True)


def test_the_daemon_takes_the_units_settings(serve, tmp_path):
    unit = (DEPLOY / "systemd/mfud.service").read_text().replace("/run/mfud", str(tmp_path))
    daemon = serve(env=dict(re.findall(r"(MFUD_\w+)=(\S+)", unit)))  # the harness's --listen wins over the unit's
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o666
    assert (tmp_path / "client/sitecustomize.py").exists()


@pytest.mark.heavy
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "mfud.service"
    unit.write_text((DEPLOY / "systemd/mfud.service").read_text().replace("/usr/local/bin/mfud", str(BINARY)))
    analyze = debian("systemd-analyze", "systemd", "libsystemd-shared")
    libraries = ":".join(map(str, analyze.parents[1].glob("lib/*/systemd")))
    env = {**os.environ, "LD_LIBRARY_PATH": libraries}
    done = subprocess.run([analyze, "verify", unit], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "mfud.service" not in done.stderr, done.stderr


@pytest.mark.heavy
def test_the_compose_file_is_valid_and_its_parts_find_each_other(tmp_path):
    compose = conda("compose", ["docker-compose"], ["docker-compose"])["docker-compose"]
    output = subprocess.check_output([compose, "-f", DEPLOY / "compose/compose.yaml", "config", "--format=json"])
    services = json.loads(output)["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert os.path.exists("{context}/{dockerfile}".format(**services["mfud"]["build"]))
    for volume in services["prometheus"]["volumes"] + services["grafana"]["volumes"]:
        mounted = tmp_path / volume["target"][1:]
        mounted.parent.mkdir(parents=True, exist_ok=True)
        mounted.symlink_to(volume["source"])

    checked = subprocess.check_output([promtool(), "check", "config", tmp_path / "etc/prometheus/prometheus.yml"])
    assert b"2 rule files found" in checked
    provider = yaml.safe_load((tmp_path / "etc/grafana/provisioning/dashboards/mfud.yaml").read_text())["providers"][0]
    assert len(list((tmp_path / provider["options"]["path"][1:]).glob("*.json"))) == 3
    assert (tmp_path / services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"][1:]).exists()
    source = yaml.safe_load((tmp_path / "etc/grafana/provisioning/datasources/mfud.yaml").read_text())["datasources"][0]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
