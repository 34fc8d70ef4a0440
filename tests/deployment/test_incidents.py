"""A fleet's incidents, all at once, through real daemons, Prometheus 3 and Alertmanager, on a faster clock.

Each job has a namespace of its own. Their ranks are simulated, and their GPUs are the NVML double.
"""

import contextlib
import http.server
import json
import math
import re
import threading
import time
import urllib.request

import pytest
import yaml

from support.hardware import SW_THERMAL, Nvml, gpu_uuid
from support.job import Job
from support.process import ROOT, background, eventually, free_port
from support.prometheus import prometheus
from support.rules import failing_rules, hurried, hurried_config
from support.tools import TOOLS, debian

pytestmark = pytest.mark.heavy

SPEED = 10
MINUTE = 60 / SPEED
NODES = {"slow": 2, "hang": 2, "dead": 2, "crash": 2, "moved": 2, "hot": 1, "ecc": 1, "done": 1, "stuck": 1}
NEIGHBOURS = ["tenant-a", "tenant-b"]  # Their sidecars share the machine of `ecc`.
UUID_SHIFTS = {"ecc": 0, "hot": 100}  # The machines that have GPUs.
PAGES = {
    "slow": r"MfudRegression: MFU of run llama has fallen from 40% to [\d.]+%\. Cause: data_wait, rank 3 on slow-1\.",
    "hang": r"MfudStalled: Run llama is stalled\. Silent ranks: 4 of 4\. The culprit is rank 2 on hang-1\.",
    "dead": r"MfudStalled: Run llama is stalled\. Silent ranks: 2 of 4\. Nothing is heard from dead-1\.",
    "crash": r"MfudRankLost: Run llama has lost .*: 4\. The first was rank 3 on crash-1, with ValueError\.",
    "moved": r"MfudRegression: MFU of run llama has fallen from 40% to 28%\. Cause: restart\.",
    "hot": r"MfudRegression: MFU of run llama has fallen from 40% .* Device 1 on hot-0 is throttled\.",
    "ecc": r"MfudUncorrectedEcc: Device 1 on ecc-0 \(run llama\) has uncorrected ECC errors\.",
}

# State, cause and culprit, at the top of the Run dashboard.
HEADLINES = {
    "slow": ["Slow", "Waiting for data", "Rank 3 on slow-1"],
    "hang": ["Lost", "Hang", "Rank 2 on hang-1"],
    "dead": ["Lost", "A node fell silent", "dead-1"],
    "crash": ["Lost", "ValueError", "Rank 3 on crash-1"],
    "moved": ["Slow", "Slower since a restart", "Not known"],
    "hot": ["Slow", "Throttling", "Rank 1 on hot-0"],
    "ecc": ["Device fault", "An ECC error", "Device 1 on ecc-0"],
    "done": ["Finished", "None", "None"],
}


def headline(server, namespace):
    shown = []
    for panel in json.loads((ROOT / "dashboards/json/run.json").read_text())["panels"][:3]:
        query = panel["targets"][0]["expr"].replace("$namespace", namespace).replace("$run", "llama")
        ((labels, value),) = server.query(hurried(query.replace("$__range", "1h"), SPEED))
        result = labels.get("text", f"{value:g}")
        shown.append(panel["fieldConfig"]["defaults"]["mappings"][0]["options"].get(result, {"text": result})["text"])
    return shown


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
    program = debian("prometheus-alertmanager", "prometheus-alertmanager", suite="sid")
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
    config = yaml.safe_load(hurried((ROOT / "deploy/prometheus/alertmanager.yaml").read_text(), SPEED))
    config["route"]["repeat_interval"] = "4h"
    for receiver in config["receivers"]:
        receiver["webhook_configs"][0]["url"] = f"http://127.0.0.1:{webhook.server_port}/"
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


class Mortal(Job):
    """A job of two ranks a node that can hang and die, and knows for how long it held its devices."""

    def __init__(self, daemons, waits_for_data=True, **options):
        super().__init__(daemons, 2, 0.1, **options)
        self.last_steps = {}
        self._waits_for_data, self._step = waits_for_data, 0
        self._fates, self._joined, self._left, self._reported = {}, {}, {}, {}

    def hang(self, culprit=None):
        last = self._step + 10
        self.last_steps = {rank: last - 4 * (rank == culprit) for rank in range(len(self._daemons))}

    def end(self, *ranks, how):
        """`how` is "bye", "killed", or the name of an exception. By default all ranks end."""
        ranks = ranks or range(len(self._daemons))
        self._fates = {**dict.fromkeys(ranks, how), **self._fates}
        eventually(lambda: self._left.keys() >= set(ranks))

    def device_seconds(self):
        """A node's two devices are held until its last rank has gone."""
        firsts = range(0, len(self._daemons), 2)
        return sum(2 * (max(self._left[rank], self._left[rank + 1]) - self._joined[rank]) for rank in firsts)

    def model_seconds(self):
        """The device-seconds that turned into model FLOPs, for a job that was never slowed."""
        return sum(0.4 * t for _, t in self._reported.values())

    def _report(self, rank, step, t):
        self._step = step
        if not self._waits_for_data:
            self._waited[rank] = 0.0
        if rank in self._left:
            return
        if how := self._fates.get(rank):
            with contextlib.suppress(OSError, KeyError), contextlib.closing(self._links.pop(rank)) as link:
                if how == "bye":
                    link.send({"type": "bye"})
                elif how != "killed":
                    link.report(*self._reported[rank], failure={"exception": how})  # the last again, as the client does
            self._left[rank] = time.monotonic()
        elif step <= self.last_steps.get(rank, math.inf):
            self._joined.setdefault(rank, time.monotonic())
            self._reported[rank] = step, t
            super()._report(rank, step, t)


def test_each_incident_is_one_page_and_device_hours_add_up(serve, alertmanager, webhook, tmp_path):
    gpus, daemons, targets = {}, {}, []
    for machine in UUID_SHIFTS:
        (tmp_path / machine).mkdir()
        gpus[machine] = Nvml(tmp_path / machine, gpus=4)
        gpus[machine].set(ecc_uncorrected=0, uuid_shift=UUID_SHIFTS[machine])
    for namespace, nodes in {**NODES, **dict.fromkeys(NEIGHBOURS, 1)}.items():
        machine = "ecc" if namespace in NEIGHBOURS else namespace
        patience = 3600 if namespace == "stuck" else MINUTE
        flags = f"--stall-after {patience:.0f}s --linger {5 * MINUTE:.0f}s --sample-every 500ms".split()
        daemons[namespace] = [serve(*flags, env=gpus[machine].env if machine in gpus else {}) for _ in range(nodes)]
        for number, daemon in enumerate(daemons[namespace]):
            labels = {"namespace": namespace, "node": f"{machine}-{number}", "team": "ab"[nodes - 1]}
            targets.append({"targets": [daemon.address], "labels": labels})
    config = hurried_config(tmp_path, SPEED)
    config["scrape_configs"] = [{"job_name": "mfud", "static_configs": targets}]
    config["alerting"] = {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]}

    def on_gpus(machine):
        return lambda rank: {"device": {"peak_tflops": 1000, "uuid": gpu_uuid(UUID_SHIFTS[machine] + rank)}}

    def pages():
        """Alertmanager repeats a group's alerts when one changes, so a page is the first word of an alert."""
        found = {}
        for alert in webhook.alerts:
            found.setdefault((json.dumps(alert["labels"]), alert["startsAt"]), alert)
        return [
            (it["labels"].get("namespace"), "{labels[alertname]}: {annotations[summary]}".format(**it))
            for it in found.values()
        ]

    def until_paged(*namespaces):
        eventually(lambda: dict(pages()).keys() >= set(namespaces), 120, pages)

    def exit_pods(namespace, pods):
        """As sidecars do, they wait until their ranks' end has been seen."""
        seen = f'count(instance_run:mfud_connected_ranks:count{{namespace="{namespace}"}} == 0)'
        eventually(lambda: server.value(seen) == len(pods), 60)
        for daemon in pods:
            daemon.kill()

    jobs = {name: Mortal(daemons[name]) for name in ("slow", "hang", "dead", "crash", "done", "stuck")}
    jobs["moved"] = Mortal(daemons["moved"][:1])
    jobs["hot"] = Mortal(daemons["hot"], waits_for_data=False, hello=on_gpus("hot"))
    jobs["ecc"] = Mortal(daemons["ecc"], hello=on_gpus("ecc"))
    jobs["stuck"].last_steps = {0: 0, 1: 0}
    with prometheus(tmp_path, suite="sid", **config) as server, contextlib.ExitStack() as stack:
        for job in jobs.values():
            stack.enter_context(job)
        eventually(lambda: server.value("count(run:mfud_mfu_baseline:avg and run:mfud_mfu:ratio_rate5m)") == 8, 120)
        time.sleep(MINUTE)

        jobs["slow"].data_wait[3] = 0.05
        gpus["hot"].set(1, reasons=SW_THERMAL, clock=1000)
        jobs["hot"].data_wait[1] = 0.05
        gpus["ecc"].set(1, ecc_uncorrected=1)
        jobs["hang"].hang(culprit=2)
        jobs["dead"].hang()
        daemons["dead"][1].kill()
        jobs["crash"].end(3, how="ValueError")
        time.sleep(0.2 * MINUTE)
        jobs["crash"].end(how="DistBackendError")
        jobs["moved"].end(how="killed")
        exit_pods("crash", daemons["crash"])
        exit_pods("moved", daemons["moved"][:1])
        time.sleep(2 * MINUTE)
        stack.enter_context(Mortal(daemons["moved"][1:], mfu=lambda rank: 0.28))

        until_paged("hang", "dead")
        for namespace in ("hang", "dead"):
            jobs[namespace].end(how="DistBackendError")
        timed_out = time.monotonic()
        exit_pods("hang", daemons["hang"])
        exit_pods("dead", daemons["dead"][:1])
        until_paged(*PAGES)
        jobs["done"].end(how="bye")
        exit_pods("done", daemons["done"])
        time.sleep(max(0, timed_out + 3 * MINUTE - time.monotonic()))
        jobs["stuck"].end(how="killed")
        exit_pods("stuck", daemons["stuck"])

        assert sorted(namespace for namespace, _ in pages()) == sorted(PAGES), pages()
        assert [page for page in pages() if not re.fullmatch(PAGES[page[0]], page[1])] == []
        assert all(alert["status"] == "firing" for alert in webhook.alerts)
        # Nor is a second page on its way.
        active = {(labels["namespace"], labels["alertname"]) for labels, _ in server.query("ALERTS{severity!='info'}")}
        assert active <= {(namespace, page.partition(":")[0]) for namespace, page in PAGES.items()}
        assert failing_rules(server) == {}

        time.sleep(MINUTE / 2)
        assert {namespace: headline(server, namespace) for namespace in HEADLINES} == HEADLINES
        for namespace in ("done", "crash", "hang", "stuck"):
            shares = f'sum_over_time(run_share:mfud_device_seconds:growth{{namespace="{namespace}"}}[1h])'
            shown = {labels["share"]: seconds for labels, seconds in server.query(shares)}
            assert sum(shown.values()) == pytest.approx(jobs[namespace].device_seconds(), rel=0.02), namespace
            assert shown.get("model", 0) == pytest.approx(jobs[namespace].model_seconds(), rel=0.05), namespace
