"""A real Prometheus on loopback."""

import contextlib
import json
import urllib.parse
import urllib.request

from support.process import background, eventually, free_port
from support.tools import debian


def promtool():
    bundled = debian("promtool", "prometheus")
    return bundled if bundled.exists() else debian("promtool", "promtool")  # a package of its own since Debian 13


class Prometheus:
    def __init__(self, url):
        self.url = url

    def query(self, expression):
        """An instant query's result, as (labels, value) pairs."""
        address = f"{self.url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.urlopen(address, timeout=30) as response:
            return [(row["metric"], float(row["value"][1])) for row in json.load(response)["data"]["result"]]

    def value(self, expression):
        """The value of a query with one result, or None where it has none."""
        rows = self.query(expression)
        assert len(rows) <= 1, rows
        return rows[0][1] if rows else None


@contextlib.contextmanager
def prometheus(folder, daemons=(), suite=None, **config):
    """Scrapes `daemons` every second. Other keywords than Debian's `suite` replace keys of its configuration."""
    targets = [{"job_name": "mfud", "static_configs": [{"targets": [daemon.address for daemon in daemons]}]}]
    defaults = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": targets}
    (folder / "prometheus.yml").write_text(json.dumps({**defaults, **config}))
    address = f"127.0.0.1:{free_port()}"
    command = [
        debian("prometheus", "prometheus", suite=suite),
        f"--config.file={folder}/prometheus.yml",
        f"--web.listen-address={address}",
        f"--storage.tsdb.path={folder}/tsdb",
    ]
    with background(command, folder / "prometheus.log"):
        server = Prometheus(f"http://{address}")
        eventually(lambda: server.query("vector(1)"), 60, (folder / "prometheus.log").read_text)
        yield server
