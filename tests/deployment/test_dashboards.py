"""The committed dashboards: that they are what their source gives, fit Grafana's schema, and show data."""

import json
import os
import re
import subprocess
import sys

import pytest

from support.cluster_tools import npm
from support.hardware import NeuronMonitor, Nvml, gpu_uuid, neuron_report
from support.job import Job
from support.process import ROOT, eventually
from support.prometheus import prometheus
from support.rules import failing_rules, hurried, hurried_config

pytestmark = pytest.mark.slow

FILES = sorted((ROOT / "dashboards/json").glob("*.json"))
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in FILES}
TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
}


def panels(dashboard):
    return [inner for panel in dashboard["panels"] for inner in panel.get("panels", [panel])]


def queries(dashboard):
    """Every query of its panels, annotations and variables, with what it belongs to."""
    for panel in panels(dashboard):
        yield from ((panel["title"], target["expr"]) for target in panel["targets"])
    for annotation in dashboard["annotations"].get("list", []):
        yield annotation["name"], annotation["expr"]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            yield variable["name"], re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1]


def test_the_json_is_what_its_source_gives(tmp_path):
    subprocess.run([sys.executable, "-m", "dashboards", tmp_path], cwd=ROOT, check=True)
    generated = {path.stem: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert generated == DASHBOARDS, "run `python -m dashboards`"


@pytest.mark.parametrize("name", ["fleet", "run", "devices"])
def test_panels_are_described_and_use_the_dashboards_variables(name):
    dashboard = DASHBOARDS[name]
    variables = {variable["name"] for variable in dashboard["templating"]["list"]}
    for panel in panels(dashboard):
        assert panel["title"] and panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert {part["datasource"]["uid"] for part in [panel, *panel["targets"]]} == {"${datasource}"}
        assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24
    for _, query in queries(dashboard):
        assert set(re.findall(r"\$([a-z_]+)", query)) <= variables | {"__range", "__rate_interval"}
    assert dashboard["links"][0]["tags"] == dashboard["tags"]


def test_links_lead_to_variables_of_the_other_dashboards():
    links = re.findall(r'"/d/([\w-]+)\?([^"]+)"', json.dumps(DASHBOARDS))
    by_uid = {dashboard["uid"]: dashboard for dashboard in DASHBOARDS.values()}
    assert {uid for uid, _ in links} == {"mfud-run", "mfud-devices"}
    for uid, parameters in links:
        variables = {variable["name"] for variable in by_uid[uid]["templating"]["list"]}
        assert set(re.findall(r"var-(\w+)=", parameters)) == variables - {"datasource", "price", "node"}


@pytest.mark.parametrize("target", [{}, pytest.param({"namespace": "team"}, marks=pytest.mark.heavy)], ids=str)
def test_every_query_returns_data(serve, tmp_path, target):
    monitor = NeuronMonitor(tmp_path, neuron_report("trn2-lnc2"))
    nvml = Nvml(tmp_path, gpus=2)
    nvml.set(1, utilization=60)  # or its wait for data would be hidden, and no finding
    nvidia = serve("--sample-every", "200ms", "--watch-disk", tmp_path, env=nvml.env)
    neuron = serve("--sample-every", "1s", "--neuron-monitor", monitor.program)

    def hello(rank):
        device = {"peak_tflops": 0.015, **({"uuid": gpu_uuid(rank)} if rank < 2 else {})}
        return {"model": TINY_LLAMA, "seq_len": 16, "flops_per_token": None, "device": device}

    def is_empty(query):
        values = {"namespace": target.get("namespace", ".*"), "run": "llama", "__range": "10m", "__rate_interval": "3m"}
        values.update(node=".*", price="2")

        query = query.replace('namespace="$namespace"', f'namespace="{target.get("namespace", "")}"')

        def on(daemon):
            return re.sub(r"\$([a-z_]+)", lambda match: {**values, "instance": daemon.address}[match[1]], query)

        return not any(server.query(hurried(on(daemon), 30)) for daemon in (nvidia, neuron))

    static = [{"targets": [nvidia.address, neuron.address], "labels": target}]
    config = {**hurried_config(tmp_path, 30), "scrape_configs": [{"job_name": "mfud", "static_configs": static}]}
    with Job([nvidia, neuron], 2, 0.1, hello=hello) as job, prometheus(tmp_path, **config) as server:
        nvidia.until("mfud_mfu_baseline_ratio")
        job.data_wait[1] = 0.05
        eventually(lambda: server.query("run:mfud_lost_devices:rate5m"), 90)
        empty = [(name, *found) for name, dashboard in DASHBOARDS.items() for found in queries(dashboard)]

        def all_have_data():
            empty[:] = [entry for entry in empty if is_empty(entry[-1])]
            return not empty

        eventually(all_have_data, 30, lambda: empty)
        assert failing_rules(server) == {}


@pytest.mark.heavy
def test_grafanas_schema_accepts_them_and_refuses_mistakes(tmp_path):
    modules = npm("grafana", "typescript@5", "@grafana/schema@13.2.3", "@grafana/data@13.2.3")

    def faults(*files):
        command = ["node", ROOT / "tests/data/deploy/check-dashboards.cjs", *files]
        env = {**os.environ, "NODE_PATH": str(modules)}
        return subprocess.run(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert faults(*FILES) == ""

    mistakes = {'"graphTooltip"': '"graphToolip"', '"never"': '"nevr"', '"scheme",': '"shceme",', '"s"': '"secs"'}
    text = (ROOT / "dashboards/json/run.json").read_text()
    for right, wrong in mistakes.items():
        text = text.replace(right, wrong)
    (tmp_path / "wrong.json").write_text(text)
    found = faults("wrong.json")
    assert [wrong for wrong in mistakes.values() if wrong.strip('",') not in found] == []
