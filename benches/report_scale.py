"""Time and memory of `mfud report` as a journal grows, and what writing the journal costs the daemon.

    python benches/report_scale.py target/release/mfud [--reports 1000000]

A real daemon writes each journal. Every report's tokens are checked against what was sent.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

TOKENS_PER_STEP = 8000
# Ranks and steps per window: a usual node, and the worst case, in which every report closes a window.
LAYOUTS = [(8, 10), (1, 1)]


def usage_of(process: subprocess.Popen[bytes]) -> tuple[float, float]:
    """CPU seconds and peak MiB of a process, once it has ended."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, process.args
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def connect(path: Path) -> socket.socket:
    deadline = time.monotonic() + 30
    while True:
        link = socket.socket(socket.AF_UNIX)
        if link.connect_ex(str(path)) == 0:
            return link
        link.close()
        assert time.monotonic() < deadline, "the daemon did not start"
        time.sleep(0.02)


def report_line(step: int) -> str:
    tokens = TOKENS_PER_STEP * step
    totals = f'"tokens":{tokens},"slots":{8192 * step},"length_squares":{4096 * tokens},"data_wait":{step * 0.0123}'
    return f'{{"type":"step","step":{step},"t":{step * 1.2345},{totals},"forward":{step * 0.3456}}}\n'


def record(binary: str, folder: Path, ranks: int, log_every: int, steps: int, *flags: str | Path) -> float:
    """Feeds a daemon, and returns its CPU seconds."""
    path = folder / "socket"
    command: list[str | Path]
    command = [binary, "serve", "--socket", path, "--listen", "127.0.0.1:0", "--log-level", "warn", *flags]
    daemon = subprocess.Popen(command)
    try:
        links = [connect(path) for _ in range(ranks)]
        hello = {"type": "hello", "v": 1, "run": "bench", "world_size": ranks, "log_every": log_every}
        hello |= {"model": "llama-3.1-8b", "seq_len": 8192, "device": {"name": "h100-sxm"}}
        for rank, link in enumerate(links):
            link.sendall(json.dumps({**hello, "rank": rank}).encode() + b"\n")
        for first in range(0, steps, 100):
            lines = "".join(map(report_line, range(first, min(first + 100, steps)))).encode()
            for link in links:
                link.sendall(lines)
        for link in links:
            link.sendall(b'{"type":"bye"}\n')
        for link in links:
            link.shutdown(socket.SHUT_WR)
            link.recv(1)
            link.close()
    finally:
        os.kill(daemon.pid, signal.SIGTERM)
    return usage_of(daemon)[0]


def measure(binary: str, ranks: int, log_every: int, reports: int) -> list[int | str]:
    with tempfile.TemporaryDirectory(prefix="mfud-") as name:
        folder, steps = Path(name), reports // ranks
        journal, answer = folder / "journal", folder / "answer.json"
        without = record(binary, folder, ranks, log_every, steps)
        with_journal = record(binary, folder, ranks, log_every, steps, "--journal", journal, "--journal-size", "1TB")
        with answer.open("w") as output:
            seconds, mebibytes = usage_of(subprocess.Popen([binary, "report", "--json", journal], stdout=output))
        with answer.open() as lines:
            tokens = next(float(line.split(":")[1].strip(" ,\n")) for line in lines if '"tokens":' in line)
        assert tokens == ranks * (steps - 1) * TOKENS_PER_STEP, tokens
        megabytes = sum(path.stat().st_size for path in journal.iterdir()) / 1e6
    rates = [f"{reports / cpu:,.0f}" for cpu in (without, with_journal)]
    return [ranks, log_every, f"{reports:,}", f"{megabytes:.0f}", f"{seconds:.2f}", f"{mebibytes:.0f}", *rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--reports", type=int, default=1_000_000, help="the largest journal; a quarter and half too")
    args = parser.parse_args()
    columns = ["Ranks", "`log_every`", "Reports", "Journal, MB", "`report`, CPU s", "`report`, peak MiB"]
    columns += ["Ingest, reports per CPU s", "with the journal"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for ranks, log_every in LAYOUTS:
        for part in (4, 2, 1):
            row = measure(args.binary, ranks, log_every, args.reports // part)
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
