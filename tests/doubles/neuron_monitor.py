"""A stand-in for neuron-monitor, for tests only: it replays a file of reports, and misbehaves on request.

The folder that NEURON_DOUBLE names holds its orders, which it reads again before each round:
    reports   the lines to print
    mode      `repeat` them, print them `once` and then hang, `hang`, or `die`
It appends its pid and its config to `starts` there.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-c", "--config-file", type=Path, required=True)
    config = json.loads(parser.parse_args().config_file.read_text())
    folder = Path(os.environ["NEURON_DOUBLE"])
    with (folder / "starts").open("a") as starts:
        print(json.dumps({"pid": os.getpid(), "config": config, "time": time.monotonic()}), file=starts)

    printed = False
    while (mode := (folder / "mode").read_text()) != "die":
        if mode == "repeat" or (mode == "once" and not printed):
            sys.stdout.buffer.write((folder / "reports").read_bytes())
            sys.stdout.flush()
            printed = True
        time.sleep(0.2)
    print("cannot open /dev/neuron0: \x1b[31mpermission denied", file=sys.stderr)
    sys.exit(3)


if __name__ == "__main__":
    main()
