"""From a starved rank to a webhook, through real daemons, Prometheus and Alertmanager, on a faster clock."""

import http.server
import json
import threading
import urllib.request

import pytest
import yaml

from support.job import Job
from support.process import ROOT, background, eventually, free_port
from support.prometheus import prometheus
from support.rules import failing_rules, hurried, hurried_config
from support.tools import TOOLS, debian

pytestmark = pytest.mark.slow


@pytest.fixture
def webhook():
    """A server with the alerts of all messages that it got in `alerts`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.alerts += json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.alerts = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def alertmanager_program(folder):
    """Debian's build reads its templates from a fixed path, which an unpacked package needs pointed at `folder`."""
    program = debian("prometheus-alertmanager", "prometheus-alertmanager")
    if not program.is_relative_to(TOOLS):
        return program
    templates = b"share/prometheus/alertmanager"
    (folder / "root").symlink_to(program.parents[1])
    relocated = folder / program.name
    relocated.write_bytes(program.read_bytes().replace(b"/usr/" + templates, b"root/" + templates))
    relocated.chmod(0o755)
    return relocated


@pytest.fixture
def alertmanager(webhook, tmp_path):
    config = yaml.safe_load(hurried((ROOT / "deploy/prometheus/alertmanager.yaml").read_text(), 150))
    config["route"]["repeat_interval"] = "4h"
    config["receivers"][0]["webhook_configs"][0]["url"] = f"http://127.0.0.1:{webhook.server_port}/"
    (tmp_path / "alertmanager.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [
        alertmanager_program(tmp_path),
        f"--config.file={tmp_path}/alertmanager.yml",
        f"--web.listen-address={address}",
        f"--storage.path={tmp_path}/alertmanager",
        "--cluster.listen-address=",  # or gossip listens on every interface
    ]
    with background(command, tmp_path / "alertmanager.log", cwd=tmp_path):
        ready = f"http://{address}/-/ready"
        eventually(lambda: urllib.request.urlopen(ready).read(), 60, (tmp_path / "alertmanager.log").read_text)
        yield address


def test_a_starved_rank_is_one_alert_that_names_it(serve, alertmanager, webhook, tmp_path):
    daemons = [serve() for _ in range(3)]
    config = hurried_config(tmp_path, 15)
    alerting = {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]}
    with Job(daemons, 2, 0.05) as job, prometheus(tmp_path, daemons, alerting=alerting, **config) as server:
        for daemon in daemons:
            daemon.until("mfud_mfu_baseline_ratio")
        job.data_wait[3] = 0.03
        eventually(lambda: webhook.alerts, 90)
        causes = {labels["instance"]: labels["cause"] for labels, _ in server.query("mfud_regression")}
        assert [causes[daemon.address] for daemon in daemons] == ["unknown", "data_wait", "unknown"]

        job.data_wait.clear()
        eventually(lambda: webhook.alerts[-1]["status"] == "resolved", 90)
        assert failing_rules(server) == {}

    assert [alert["status"] for alert in webhook.alerts] == ["firing", "resolved"]
    alert = webhook.alerts[0]
    assert alert["labels"] == {"alertname": "MfudRegression", "run": "llama", "severity": "warning"}
    summary = f"MFU of run llama has fallen. Cause: data_wait, rank 3 on {daemons[1].address}."
    assert alert["annotations"]["summary"] == summary
