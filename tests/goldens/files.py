"""Brings an answer into a form that is the same on every machine, and compares it with its golden file."""

import difflib
import json
import os
import shutil
from pathlib import Path

EXPECTED = Path(__file__).parent / "expected"
MASK = "<varies>"
WIDTH = 120


def stable(value, varying=(), key=""):
    """Sorts keys, rounds floats, and masks the values of the `varying` keys. `parent.*` names all keys of a parent."""
    if isinstance(value, dict):
        if f"{key}.*" in varying:
            return dict.fromkeys(sorted(value), MASK)
        return {name: stable(value[name], varying, name) for name in sorted(value)}
    if isinstance(value, list):
        return [stable(item, varying, key) for item in value]
    if key in varying and value is not None:
        return MASK
    if isinstance(value, float):
        return float(f"{value:.9g}") if abs(value) > 1e-12 else 0.0
    return value


def as_json(value, varying=()):
    return _laid_out(stable(value, varying), "", 0) + "\n"


def as_lines(values, varying=()):
    return "".join(json.dumps(stable(value, varying), ensure_ascii=False) + "\n" for value in values)


def as_metrics(text, varying=()):
    """Prometheus' text format, with values rounded, and those of the `varying` metrics masked."""
    lines = []
    for line in text.splitlines():
        if not line.startswith("#"):
            series, value = line.rsplit(" ", 1)
            varies = series.split("{")[0] in varying or 'share="silent"' in series  # which goes by the wall clock
            line = f"{series} {MASK if varies else format(stable(float(value)), '.9g')}"
        lines.append(line + "\n")
    return "".join(lines)


def _laid_out(value, indent, taken):
    """JSON in which whatever fits on a line stays on one."""
    flat = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, (dict, list)) or not value or taken + len(flat) < WIDTH:
        return flat
    inner = indent + "  "
    items = [(f'"{k}": ', v) for k, v in value.items()] if isinstance(value, dict) else [("", v) for v in value]
    lines = [inner + label + _laid_out(item, inner, len(inner + label)) for label, item in items]
    return f"{flat[0]}\n" + ",\n".join(lines) + f"\n{indent}{flat[-1]}"


def check(subject, answers, replace=None):
    """Compares `answers`, by file name, with the files of `subject`. `replace` maps text that varies to a stand-in."""
    for old, new in (replace or {}).items():
        answers = {name: text.replace(str(old), new) for name, text in answers.items()}
    folder = EXPECTED / subject
    if os.environ.get("MFUD_TEST_UPDATE"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for name, text in answers.items():
            (folder / name).write_text(text, encoding="utf-8")
    goldens = {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}
    differences = []
    for name in sorted(goldens.keys() | answers.keys()):
        before, after = (texts.get(name, "").splitlines(keepends=True) for texts in (goldens, answers))
        differences += difflib.unified_diff(before, after, f"{subject}/{name}", "the binary's answer")
    if differences:
        raise AssertionError("If this change is meant, run scripts/goldens.\n" + "".join(differences))
