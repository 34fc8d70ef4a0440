"""The shipped Prometheus rules, as they are or on a faster clock."""

import json
import re
import urllib.request

import yaml

from support.process import ROOT

RULE_FILES = [ROOT / "deploy/prometheus/recording.yaml", ROOT / "deploy/prometheus/alerts.yaml"]
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def rule_groups():
    return [group for path in RULE_FILES for group in yaml.safe_load(path.read_text())["groups"]]


def hurried(text, factor):
    """`text` with every range, offset, interval and wait divided by `factor`."""

    def divide(match):
        return f"{match[1]}{round(1000 * int(match[2]) * _SECONDS[match[3]] / factor)}ms"

    return re.sub(r"(\[|:|offset |interval: |for: |_wait: )(\d+)([smh])\b", divide, text)


def hurried_config(folder, factor):
    """Keywords for `prometheus` that load the rules and scrape every 15 s, all `factor` times as fast."""
    for path in RULE_FILES:
        (folder / path.name).write_text(hurried(path.read_text(), factor))
    files = [str(folder / path.name) for path in RULE_FILES]
    return {"rule_files": files, "global": {"scrape_interval": f"{round(15_000 / factor)}ms"}}


def failing_rules(server):
    """The errors of the rules' latest evaluations."""
    with urllib.request.urlopen(f"{server.url}/api/v1/rules", timeout=30) as response:
        groups = json.load(response)["data"]["groups"]
    return {rule["name"]: rule["lastError"] for group in groups for rule in group["rules"] if rule.get("lastError")}


def shard_relabeling():
    """What docs/deployment.md tells shards to forward."""
    block = re.search(r"```yaml\n(remote_write:.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    return yaml.safe_load(block)["remote_write"][0]["write_relabel_configs"]
