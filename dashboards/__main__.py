"""Writes the dashboards to json/, or to the folder given."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import devices, fleet, run

folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "json"
for name, build in [("fleet", fleet.build), ("run", run.build), ("devices", devices.build)]:
    dashboard = json.loads(JSONEncoder().encode(build().build()))
    # The SDK fills in these fields, and Grafana's schema has none of them.
    for variable in dashboard["templating"]["list"]:
        for field in ("auto", "auto_min", "auto_count"):
            variable.pop(field, None)
    for panel in dashboard["panels"]:
        panel.get("options", {}).pop("footer", None)
    # The SDK's default would hide the links in a menu.
    for link in dashboard["links"]:
        link.pop("placement", None)
    (folder / f"{name}.json").write_text(json.dumps(dashboard, indent=2, sort_keys=True) + "\n")
