"""CPU time and peak memory of `mfud profile` beside Holistic Trace Analysis, and of mfud on ten times the trace.

    python benches/profile_speed.py target/release/mfud TRACE.json.gz

It installs the peer into a virtual environment of its own, under .tools/. Both must find the same idle time.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

PEER = ["HolisticTraceAnalysis==0.5.0", "pandas<3"]
# What the peer has of mfud's answer. It leaves out the last step unless told otherwise.
ANALYSIS = """
import sys, time
from hta.trace_analysis import TraceAnalysis
start = time.process_time()
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
breakdown = analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
analysis.get_idle_time_breakdown(ranks=[int(breakdown["rank"][0])], visualize=False)
print(breakdown["idle_time(us)"][0] / 1e6, start)
"""
COPIES = 10
# Idle threads would add to the peer's time, and so would compiling its modules in each round.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


class Usage(NamedTuple):
    seconds: float
    mebibytes: float
    output: str


def usage_of(*command: str | Path) -> Usage:
    """GNU time starts the command, since a child of this process would count this one's memory as its peak."""
    with tempfile.NamedTemporaryFile("r") as report:
        timed = ["/usr/bin/time", "--format", "%U %S %M", "--output", report.name, *command]
        done = subprocess.run(timed, capture_output=True, text=True, env={**os.environ, **ENVIRONMENT})
        assert done.returncode == 0, done.stderr
        user, system, kibibytes = map(float, report.read().split())
    return Usage(user + system, kibibytes / 1024, done.stdout)


def peer_python(folder: Path) -> Path:
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "uv"], check=True)
        install: list[str | Path] = [folder / "bin/uv", "pip", "install", "--quiet", "--python", folder / "bin/python"]
        subprocess.run([*install, *PEER], check=True, env={**os.environ, "UV_SYSTEM_CERTS": "1"})
        (folder / "installed").touch()
    return folder / "bin/python"


def write_repeated(source: Path, target: Path, copies: int) -> None:
    """The events again and again, each time later and with new numbers for steps, launches and autograd's nodes."""
    with gzip.open(source) as packed:
        trace = json.load(packed)
    events = trace.pop("traceEvents")
    timed = [event for event in events if event["ph"] == "X"]
    period = max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed)
    with gzip.open(target, "wt", compresslevel=1) as out:
        out.write(json.dumps(trace)[:-1] + ', "traceEvents": [')
        for copy in range(copies):
            out.write("," * bool(copy) + json.dumps(events)[1:-1])
            for event in timed:
                event["ts"] += period
                if event["name"].startswith("ProfilerStep#"):
                    event["name"] = f"ProfilerStep#{int(event['name'].split('#')[1]) + 1000}"
                for key in event.get("args", {}).keys() & {"correlation", "Sequence number"}:
                    event["args"][key] += 10_000_000
        out.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("trace", type=Path, help="gzipped, with kernels")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    python = peer_python(Path(os.environ.get("MFUD_TEST_TOOLS") or Path(__file__).parents[1] / ".tools") / "venv-hta")
    with tempfile.TemporaryDirectory(prefix="mfud-") as name:
        folder = Path(name)
        (folder / "peer").mkdir()
        (folder / "peer/trace.json.gz").symlink_to(args.trace.resolve())
        for copies in (1, COPIES):
            write_repeated(args.trace, folder / f"{copies}.json.gz", copies)
        commands: dict[str, list[str | Path]] = {
            "Holistic Trace Analysis": [python, "-c", ANALYSIS, folder / "peer"],
            "mfud": [args.binary, "profile", "--json", args.trace],
            "mfud, the trace written anew": [args.binary, "profile", "--json", folder / "1.json.gz"],
            f"mfud, {COPIES} times that": [args.binary, "profile", "--json", folder / f"{COPIES}.json.gz"],
        }
        rounds = [[usage_of(*command) for command in commands.values()] for _ in range(args.rounds)]
    medians = [
        Usage(statistics.median(u.seconds for u in own), statistics.median(u.mebibytes for u in own), own[0].output)
        for own in zip(*rounds)
    ]
    peer, ours, once, repeated = medians
    idle, importing = map(float, peer.output.splitlines()[-1].split())
    whole, whole_repeated = (json.loads(usage.output)["ranks"][0]["traced"] for usage in (ours, repeated))
    assert abs(whole["idle"] - idle) < 0.02 * sum(whole.values()), (whole, idle)
    assert abs(whole_repeated["compute"] / whole["compute"] - COPIES) < 1e-3, whole_repeated
    print("| Reader | CPU s | Peak MiB |\n|---|---|---|")
    for title, usage in zip(commands, medians):
        print(f"| {title} | {usage.seconds:.2f} | {usage.mebibytes:.0f} |")
    speed, memory = peer.seconds / ours.seconds, ours.mebibytes / peer.mebibytes
    print(f"\nmfud is {speed:.1f} times as fast, in {memory:.1%} of the memory.")
    print(f"The peer's imports take {importing:.2f} s of its time.")
    print(f"{COPIES} times the trace takes {repeated.seconds / once.seconds:.1f} times as long.")


if __name__ == "__main__":
    main()
