"""The folders of `src` import one way, by the table of layers in docs/architecture.md."""

import re

from support.process import ROOT

ALSO_ALLOWED = {("protocol", "model")}


def rows():
    table = re.search(r"## Layers.*?```\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    return {name: row for row, line in enumerate(table.splitlines()) for name in line.split("#")[0].split()}


def imported(source):
    """The first name of each path that starts with `crate::`, also of those in braces."""
    names = set(re.findall(r"\bcrate::(\w+)", source))
    for group in re.findall(r"\bcrate::\{(.*?)\};", source, re.DOTALL):
        names |= set(re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\{.*?\}", "", group, flags=re.DOTALL)))
    return names


def test_a_folder_imports_only_from_rows_above_its_own():
    row = rows()
    assert set(row) == set(re.findall(r"mod (\w+);", (ROOT / "src/lib.rs").read_text()))
    wrong = []
    for path in (ROOT / "src").rglob("*.rs"):
        own = path.relative_to(ROOT / "src").parts[0].removesuffix(".rs")
        for other in imported(path.read_text()) - {own}:
            if row[other] >= row[own] and (own, other) not in ALSO_ALLOWED:
                wrong.append(f"{path.relative_to(ROOT)} imports {other}")
    assert wrong == []
