"""The series of a made-up fleet, minute by minute, and `promtool test rules` over them."""

import collections
import json
import subprocess
from dataclasses import dataclass, field
from urllib.parse import urlencode

from support.prometheus import promtool
from support.rules import RULE_FILES, rule_groups

PEAK = 1e15
STATES = ["training", "paused", "stalled", "lost", "finished"]


def selector(name, labels):
    return name + "{" + ",".join(f"{key}={json.dumps(str(value))}" for key, value in sorted(labels.items())) + "}"


@dataclass
class Rank:
    """While it trains, a step takes a second and has 1,000 tokens. With `mfu` None it has no tokens."""

    number: int
    mfu: float = 0.4
    state: str = "training"
    phase: str = "train"  # None while it reports nothing
    forward: float = 0.3
    data_wait: float = 0.0
    stage: int = 0
    counters: collections.Counter = field(default_factory=collections.Counter)
    unreported: collections.Counter = field(default_factory=collections.Counter)

    def spend_a_minute(self):
        if self.state in ("stalled", "lost", "finished") or self.phase is None:
            return
        self.unreported[self.phase] += 60
        if self.phase != "train":
            return  # the length of a pause arrives with the report that ends it
        self.counters.update(self.unreported)
        self.unreported.clear()
        self.counters.update(steps=60, forward=60 * self.forward, data_wait=60 * self.data_wait)
        if self.mfu is not None:
            self.counters.update(tokens=60_000, model_flops=60 * PEAK * self.mfu, peak_flops=60 * PEAK)

    def samples(self):
        for state in STATES:
            yield "mfud_rank_state", {"state": state}, int(state == self.state)
        yield "mfud_rank_info", {"device": self.number % 2, "stage": self.stage}, 1
        yield "mfud_rank_devices", {}, 1
        for phase in ("train", "warmup", "eval", "checkpoint"):
            yield "mfud_time_seconds_total", {"phase": phase}, self.counters[phase]
        for name in ("steps", "tokens"):
            yield f"mfud_{name}_total", {}, self.counters[name]
        for name in ("forward", "data_wait"):
            yield f"mfud_{name}_seconds_total", {}, self.counters[name]
        if self.mfu is not None:
            yield "mfud_rank_peak_flops_per_second", {}, PEAK
            for name in ("model_flops", "peak_flops"):
                yield f"mfud_{name}_total", {}, self.counters[name]


class Node:
    """A daemon with one run. `up` is 0 while scrapes fail, and None once it is no target any more."""

    def __init__(self, name, ranks, world_size, run, **target):
        self.target = {"job": "mfud", "instance": name, **target}
        self.ranks, self.world_size, self.run = ranks, world_size, run
        self.up = 1
        self._extra = {}

    def set(self, name, value, **labels):
        """Exports one more series, or withdraws it given None."""
        self._extra[name, tuple(labels.items())] = value

    def set_for_run(self, name, value, **labels):
        self.set(name, value, run=self.run, **labels)

    def samples(self):
        if self.up is not None:
            yield "up", {}, self.up
        if not self.up:
            return
        yield from ((name, dict(labels), value) for (name, labels), value in self._extra.items() if value is not None)
        if not self.ranks:
            return
        run, first = {"run": self.run}, self.ranks[0]
        yield "mfud_world_size", run, self.world_size
        if first.counters["steps"]:
            yield "mfud_step", run, first.counters["steps"]
        if any(rank.state == "stalled" for rank in self.ranks):
            yield "mfud_mfu_unavailable", {**run, "reason": "stalled"}, 1
        elif not first.counters["steps"]:
            yield "mfud_mfu_unavailable", {**run, "reason": "warmup"}, 1
        elif first.mfu is not None:
            yield "mfud_mfu_ratio", run, first.mfu
        for rank in self.ranks:
            yield from ((name, {**run, "rank": rank.number, **labels}, value) for name, labels, value in rank.samples())


def change(nodes, **fields):
    """Sets these fields on every rank of `nodes`."""
    for node in nodes:
        for rank in node.ranks:
            vars(rank).update(fields)


def _dashboard(alert, labels):
    def choices(*names):
        return urlencode({f"var-{name}": labels.get(name, "") for name in names})

    if "device" in labels or "chip" in labels:
        node = choices("node") + "&" if "node" in labels else ""
        return f"/d/mfud-devices?{node}{choices('instance') if 'instance' in labels else ''}"
    if alert.endswith(("Down", "Full")):
        return "/d/mfud-fleet"
    return f"/d/mfud-run?{choices('namespace', 'run')}"


class History:
    def __init__(self):
        self.nodes = []
        self._minute = -1
        self._series = collections.defaultdict(dict)
        self._expressions, self._alerts = [], []
        self._expected_alerts = collections.Counter()

    def job(self, nodes=3, run="llama", prefix="node", **target):
        """Adds a job with two ranks on each of node-0, node-1 and so on."""
        ranks = ([Rank(2 * i), Rank(2 * i + 1)] for i in range(nodes))
        added = [Node(f"{prefix}-{i}", pair, 2 * nodes, run, **target) for i, pair in enumerate(ranks)]
        self.nodes += added
        return added

    def wait(self, minutes):
        for _ in range(minutes):
            self._minute += 1
            for node in self.nodes:
                for rank in node.ranks:
                    rank.spend_a_minute()
                for name, labels, value in node.samples():
                    self._series[selector(name, {**node.target, **labels})][self._minute] = value

    def expect(self, expression, *rows):
        """Now, `expression` gives exactly these pairs of labels and value, to three decimals."""
        samples = [{"labels": selector("", labels), "value": round(1000 * value)} for labels, value in rows]
        test = {"expr": f"round(1000 * ({expression}))", "eval_time": f"{self._minute}m", "exp_samples": samples}
        self._expressions.append(test)

    def expect_alert(self, name, severity, summary, **labels):
        """This alert fires now, and is the only one of its name."""
        annotations = {"summary": summary, "runbook": f"docs/runbook.md#{name.lower()}"}
        annotations["dashboard"] = _dashboard(name, labels)
        alert = {"exp_labels": {"severity": severity, **labels}, "exp_annotations": annotations}
        self._alerts.append({"eval_time": f"{self._minute}m", "alertname": name, "exp_alerts": [alert]})
        self._expected_alerts[name] = 1

    def check(self, folder, last_group=None):
        """Runs promtool. No alert may ever have fired but the expected ones.

        The other groups of rules see the results of `last_group` one evaluation late, as they can in Prometheus.
        """
        ever = f'count by (alertname) (max_over_time(ALERTS{{alertstate="firing"}}[{self._minute + 1}m]))'
        self.expect(ever, *(({"alertname": name}, count) for name, count in self._expected_alerts.items()))
        inputs = [{"series": series, "values": self._values(samples)} for series, samples in self._series.items()]
        case = {"interval": "1m", "input_series": inputs}
        suite = {
            "rule_files": [*map(str, RULE_FILES)],
            "evaluation_interval": "1m",
            "group_eval_order": sorted((group["name"] for group in rule_groups()), key=lambda name: name == last_group),
            "tests": [{**case, "promql_expr_test": self._expressions, "alert_rule_test": self._alerts}],
        }
        (folder / "test.yml").write_text(json.dumps(suite))
        done = subprocess.run([promtool(), "test", "rules", folder / "test.yml"], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def _values(self, samples):
        def value(minute):
            return f"{samples[minute]:f}" if minute in samples else "stale" if minute - 1 in samples else "_"

        return " ".join(map(value, range(self._minute + 1)))
