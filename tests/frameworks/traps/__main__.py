"""Runs the traps, or those named, and writes what each returned to results.json."""

import json
import logging
import os
import sys
import traceback
import warnings
from pathlib import Path

from frameworks.traps import compiled, loops, trainers, traps


class Said(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())
        print(self.lines[-1])


def main(chosen):
    results, said = {}, Said()
    logging.getLogger("mfud").addHandler(said)
    for function in chosen:
        os.environ.update(MFUD_RUN=function.__name__, MFUD_DECLARE="")
        said.lines = []
        if guard := sys.modules.get("mfud._guard"):
            guard._warned.clear()
        with warnings.catch_warnings(record=True) as caught:
            try:
                outcome = {"result": function()}
            except Exception:
                outcome = {"crash": traceback.format_exc()}
        results[function.__name__] = {**outcome, "said": said.lines, "warned": [str(each.message) for each in caught]}
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    # `compiled` is last, since its last warning comes late.
    ordered = [each for module in (loops, trainers, compiled) for each in traps if each.__module__ == module.__name__]
    main([each for each in ordered if each.__name__ in sys.argv[1:] or not sys.argv[1:]])
