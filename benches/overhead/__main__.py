"""Measures mfud beside its peers. The table goes to standard output, and progress to standard error."""

from __future__ import annotations

import argparse
import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from overhead import client, footprint, ingest, table, training

PARTS = {
    "client": client.measure,
    "training": training.measure,
    "ingest": ingest.beside_peers,
    "scrape": footprint.scraped,
    "idle": footprint.idle,
    "ranks": ingest.by_ranks,
    "growth": footprint.growth,
}
MOST_SECONDS_A_PART = 900


def give_up(*_: object) -> NoReturn:
    raise RuntimeError(f"this part has taken {MOST_SECONDS_A_PART} s")


def prepare() -> None:
    # No destination, key or rank of the shell's may reach what is measured.
    for name in list(os.environ):
        if name.startswith(("MFUD_", "OTEL_", "WANDB_", "SLURM_")) and not name.startswith("MFUD_TEST_"):
            del os.environ[name]
    os.environ.update(OMP_NUM_THREADS="1", no_proxy="127.0.0.1")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most_files), most_files))
    signal.signal(signal.SIGALRM, give_up)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work; default: 1")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}; there are {', '.join(PARTS)}")
    prepare()
    print(table.heading(), flush=True)
    for name in args.parts or PARTS:
        began = time.monotonic()
        signal.alarm(round(MOST_SECONDS_A_PART * max(1, args.scale)))
        with tempfile.TemporaryDirectory(prefix="mfud-") as folder:
            for row in PARTS[name](Path(folder), lambda count, least=1: max(least, round(count * args.scale))):
                print(row, flush=True)
        print(f"({name} took {time.monotonic() - began:.0f} s)", file=sys.stderr)


main()
