"""Runs the cases, or those named, each as a run of its own, and writes their losses to a file.

With `--count` it also counts their FLOPs independently.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import torch

from workloads import cases, libraries, own_models, several_models, truth, unseen  # noqa: F401


def seeded(action, *arguments):
    torch.manual_seed(0)
    try:
        return action(*arguments)
    except Exception:
        return traceback.format_exc()


def main(output, *options):
    chosen = {name: case for name, case in cases.items() if name in options} or cases
    results = {}
    for name, case in chosen.items():
        os.environ.update(MFUD_RUN=name, MFUD_RECORD="1")
        results[name] = {"losses": seeded(case), "varies": case.varies}
    for name, case in chosen.items() if "--count" in options else ():
        results[name]["flops"] = seeded(truth.count, case)
    Path(output).write_text(json.dumps(results))


main(*sys.argv[1:])
