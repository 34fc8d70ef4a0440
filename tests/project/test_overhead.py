"""The benchmark's harness, at a sliver of its work. Nothing here is about speed."""

import os
import re
import subprocess
import sys

import pytest

from support.process import BINARY, ROOT


def titles(table):
    """What each row measures, without the amounts that `--scale` changes."""
    rows = [line.split("|") for line in table.splitlines() if line.startswith("| ") and "| What |" not in line]
    return [re.sub(r"after [\d,]+", "after", row[1]).strip() for row in rows]


@pytest.mark.heavy
def test_the_benchmark_prints_the_manuals_rows_with_a_ratio_in_each():
    subprocess.run(["cargo", "build", "--locked", "--example", "bare_reader"], cwd=ROOT, check=True)
    reader = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/examples/bare_reader"
    env = {"PYTHONPATH": "benches:tests:python", "MFUD_TEST_BINARY": str(BINARY), "MFUD_TEST_BARE_READER": str(reader)}
    # `client` is left out: it spends its time importing its peers.
    parts = ["training", "ingest", "scrape", "idle", "ranks", "growth"]
    command = [sys.executable, "-m", "overhead", "--scale", "0.01", *parts]
    done = subprocess.run(command, cwd=ROOT, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][1:]
    for row in rows:
        is_slowdown = re.fullmatch(r"[+-][\d.]+% \(95%: .+ to .+\)", row[3])
        is_count = "operators" in row[1] or "own measure" in row[1]
        assert is_slowdown or is_count or float(row[3].rstrip("x%").replace(",", "")) > 0, done.stdout
    manual = (ROOT / "docs/benchmarks.md").read_text().partition("## Results")[2].partition("\n## ")[0]
    assert titles(done.stdout) == titles(manual[manual.index("| Training") :])
