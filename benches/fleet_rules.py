"""What the rules cost a real Prometheus that scrapes one job of 1,024 synthetic nodes.

    PYTHONPATH=tests "$(scripts/venv)"/bin/python benches/fleet_rules.py

Each node repeats what a real daemon with 8 ranks and 8 GPUs exported, with its own ranks and growing counters.
"""

# The harness of the tests has no types.
# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import argparse
import contextlib
import http.server
import os
import re
import signal
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.daemon import Daemon, Scrape
from support.hardware import Nvml, gpu_uuid
from support.prometheus import prometheus
from support.rules import failing_rules, hurried_config, rule_groups

RANKS_PER_NODE = 8
STEPS = 200
REPEATS = 3


def real_scrape(folder: Path) -> str:
    with contextlib.closing(Daemon(env=Nvml(folder, gpus=RANKS_PER_NODE).env)) as daemon:
        daemon.start().until("mfud_device_ofu_ratio")
        devices = ({"peak_tflops": 1000, "uuid": gpu_uuid(rank)} for rank in range(RANKS_PER_NODE))
        ranks = [daemon.rank(rank=i, world_size=RANKS_PER_NODE, device=device) for i, device in enumerate(devices)]
        for step in range(STEPS + 1):
            for rank in ranks:
                rank.report(step, step, 8000 * step, forward=0.3 * step, data_wait=0.01 * step)
        return str(daemon.until("mfud_step", STEPS).text)


def node_samples(scrape: str, node: int, nodes: int) -> Iterator[tuple[str, float, float]]:
    """Each series of one node, with its value and how much that grows in a second."""
    own = re.sub(r'rank="(\d+)"', lambda rank: f'rank="{int(rank[1]) + node * RANKS_PER_NODE}"', scrape)
    for series, value in re.findall(r"^(mfud_.*) (\S+)$", own, re.MULTILINE):
        if series.startswith("mfud_world_size"):
            yield series, nodes * RANKS_PER_NODE, 0
        else:
            yield series, float(value), float(value) / STEPS if re.match(r"\w+_total\b", series) else 0


@contextlib.contextmanager
def synthetic_nodes(scrape: str, nodes: int) -> Iterator[list[dict[str, Any]]]:
    """Serves them all on one port, and gives their targets."""
    samples, began = [list(node_samples(scrape, node, nodes)) for node in range(nodes)], time.monotonic()
    fixed = ["".join(f"{series} {value}\n" for series, value, growth in own if not growth) for own in samples]
    growing = [[sample for sample in own if sample[2]] for own in samples]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            age, node = time.monotonic() - began, int(self.path.strip("/"))
            counters = "".join(f"{series} {value + age * growth}\n" for series, value, growth in growing[node])
            with contextlib.suppress(ConnectionError):  # the scrape timed out, which `up` will show
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.end_headers()
                self.wfile.write((fixed[node] + counters).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(nodes)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = [f"127.0.0.1:{server.server_port}"]
        labels = ({"__metrics_path__": f"/{node}", "instance": f"node-{node}"} for node in range(nodes))
        yield [{"targets": address, "labels": own} for own in labels]
        server.shutdown()


def own_metrics(server: Any) -> Any:
    with urllib.request.urlopen(f"{server.url}/metrics") as response:
        return Scrape(response.read().decode())


def cpu_seconds(server: Any) -> float:
    return float(own_metrics(server).get("process_cpu_seconds_total"))


def ingest(server: Any, minutes: float) -> None:
    time.sleep(60 * minutes - 120)
    before = cpu_seconds(server)
    time.sleep(120)
    metrics, cores = own_metrics(server), (cpu_seconds(server) - before) / 120
    series, memory = metrics.get("prometheus_tsdb_head_series"), metrics.get("process_resident_memory_bytes")
    print(f"Prometheus: {series:,.0f} series, {memory / 2**30:.2f} GiB, {cores:.2f} cores for scrapes and rules")
    recorded = server.value('count({__name__=~"instance_.*"})')
    print(f"Recorded for nodes: {recorded:,.0f} series; rules that fail: {failing_rules(server) or 'none'}")
    for name in ("run:mfud_mfu:ratio_rate5m", "run:mfud_coverage:ratio", "avg(avg_over_time(up[5m]))"):
        print(f"{name}: {server.value(name)}")


def make_idle(server: Any, folder: Path) -> None:
    """Takes the targets and rules from Prometheus, our only child, and lets its last work end."""
    (folder / "prometheus.yml").write_text("{}")
    os.kill(int(Path("/proc/thread-self/children").read_text()), signal.SIGHUP)
    time.sleep(70)  # it marks the rules' series stale after two intervals


def time_rules(server: Any, when: float) -> None:
    """Asks each rule's query of a server that does nothing else. `count` keeps the answer's encoding out of it."""
    for group in rule_groups():
        queries = [urllib.parse.urlencode({"query": f"count({rule['expr']})", "time": when}) for rule in group["rules"]]
        before = cpu_seconds(server)
        for query in REPEATS * queries:
            urllib.request.urlopen(f"{server.url}/api/v1/query?{query}").close()
        print(f"{group['name']}: {(cpu_seconds(server) - before) / REPEATS:.2f} CPU-seconds an evaluation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1024)
    parser.add_argument("--minutes", type=float, default=7, help="how long to scrape before the rules are timed")
    args = parser.parse_args()
    if args.minutes < 2:
        parser.error("--minutes must be at least 2, the time over which CPU is measured")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with synthetic_nodes(real_scrape(folder), args.nodes) as targets:
            scrapes = [{"job_name": "mfud", "static_configs": targets}]
            with prometheus(folder, scrape_configs=scrapes, **hurried_config(folder, 1)) as server:
                ingest(server, args.minutes)
                when = time.time()
                make_idle(server, folder)
                time_rules(server, when)


if __name__ == "__main__":
    main()
