"""The rules under vmalert, on a faster clock: over two Prometheus shards, and over OTLP alone."""

import contextlib
import json
import urllib.request

import pytest
import yaml

from support.job import Job
from support.otlp import otel
from support.process import ROOT, background, eventually, free_port
from support.prometheus import Prometheus, prometheus
from support.rules import hurried, rule_groups, shard_relabeling
from support.tools import debian

pytestmark = pytest.mark.slow

SPEED = 15


def write_groups(path, prefix):
    groups = [group for group in rule_groups() if group["name"].startswith(prefix)]
    path.write_text(hurried(yaml.safe_dump({"groups": groups}, width=10_000), SPEED))
    return str(path)


@contextlib.contextmanager
def victoria(tmp_path, groups, *database_flags):
    """VictoriaMetrics, with the address of the vmalert that evaluates `groups` in `alerts`."""
    store, evaluator = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    server = Prometheus(f"http://{store}")
    server.alerts = f"http://{evaluator}/api/v1/alerts"
    database = f"victoria-metrics -httpListenAddr={store} -storageDataPath=data -search.latencyOffset=1ms"
    rules = f"""vmalert -httpListenAddr={evaluator} -rule={write_groups(tmp_path / "runs.yml", groups)}
        -datasource.url={server.url} -remoteWrite.url={server.url} -remoteWrite.flushInterval=200ms
        -rule.evalDelay=0s -notifier.blackhole"""
    with contextlib.ExitStack() as stack:
        for name, *flags in ([*database.split(), *database_flags], rules.split()):
            command = [debian(name, "victoria-metrics", suite="trixie"), *flags]
            stack.enter_context(background(command, tmp_path / f"{name}.log", cwd=tmp_path))
            eventually(lambda: server.query("vector(1)"), 60, (tmp_path / f"{name}.log").read_text)
        yield server


@pytest.fixture
def center(tmp_path):
    with victoria(tmp_path, "mfud.runs.") as server:
        yield server


@pytest.mark.heavy
def test_otlp_alone_keeps_namespaces_apart_and_names_machines(serve, tmp_path):
    relabeling = f"-relabelConfig={ROOT}/deploy/prometheus/otlp-relabel.yaml"
    with victoria(tmp_path, "mfud.", relabeling) as server, contextlib.ExitStack() as stack:
        for namespace, mfu in [("a", 0.4), ("b", 0.2)]:
            env = otel(f"{server.url}/opentelemetry", None, interval=500)
            daemon = serve(env={**env, "POD_NAMESPACE": namespace, "NODE_NAME": f"gpu-{namespace}"})
            stack.enter_context(Job([daemon], 2, 0.05, mfu=lambda rank, mfu=mfu: mfu))

        def figures():
            return {labels["namespace"]: round(mfu, 2) for labels, mfu in server.query("run:mfud_mfu:ratio_rate5m")}

        eventually(lambda: figures() == {"a": 0.4, "b": 0.2}, 120, figures)
        nodes = "instance_run:mfud_connected_ranks:count{job='mfud', instance!=''}"
        assert {labels["node"]: ranks for labels, ranks in server.query(nodes)} == {"gpu-a": 2, "gpu-b": 2}


@pytest.mark.heavy
def test_shards_give_the_same_figures_and_alert(serve, center, tmp_path):
    def summaries():
        with urllib.request.urlopen(center.alerts, timeout=30) as response:
            alerts = json.load(response)["data"]["alerts"]
        return [alert["annotations"]["summary"] for alert in alerts if alert["state"] == "firing"]

    daemons = [serve(), serve()]
    forward = {"url": f"{center.url}/api/v1/write", "queue_config": {"batch_send_deadline": "200ms"}}
    config = {
        "rule_files": [write_groups(tmp_path / "nodes.yml", "mfud.nodes.")],
        "remote_write": [{**forward, "write_relabel_configs": shard_relabeling()}],
    }
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(Job(daemons, 2, 0.05, mfu=lambda rank: 0.3 if rank < 2 else 0.5))
        for number, daemon in enumerate(daemons):
            (tmp_path / str(number)).mkdir()
            stack.enter_context(prometheus(tmp_path / str(number), [daemon], **config))
        eventually(lambda: center.value("run:mfud_mfu:ratio_rate5m") == pytest.approx(0.4, abs=0.001), 120)
        eventually(lambda: center.value("run:mfud_goodput:ratio_rate5m") == pytest.approx(1, abs=0.05), 120)
        assert center.query("mfud_model_flops_total") == []

        job.data_wait[3] = 0.03
        cause = f"Cause: data_wait, rank 3 on {daemons[1].address}."
        eventually(lambda: [summary.partition("%. ")[2] for summary in summaries()] == [cause], 120, summaries)

        daemons[0].kill()
        eventually(lambda: center.value("run:mfud_coverage:ratio") == 0.5, 120)
        eventually(lambda: center.value("run:mfud_mfu:ratio_rate5m") is None, 120)
